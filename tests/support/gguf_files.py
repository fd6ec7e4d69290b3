"""GGUF files from the `gguf` package's writer, with random blocks of any type."""

import json

import gguf
import numpy as np
import torch

from tests.support import twins
from tests.support.families import FAMILIES
from tests.support.families.base import Family
from tests.support.families.llama import Llama
from tests.support.gguf_blocks import add_rows, decode, random_rows

SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
# Rounding to 8 bits leaves each of a twin's nine products about 0.6% off; attention magnifies that.
ROUNDED_ACTIVATIONS = 0.03


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def floats_of(entry):
    """The values of a float32 tensor that a writer has been given."""
    return entry.tensor.view(np.float32).reshape(entry.shape)


def add_tokenizer(writer, tokenizer):
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"]])
    writer.add_token_types(
        [3 if each in twins.SPECIAL else 4 if each in twins.ADDED else 1 for each in tokens]
    )
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(twins.END)
    writer.add_add_bos_token(True)
    writer.add_chat_template(tokenizer.chat_template)


def family_of(name):
    """One of `FAMILIES`, or a model type that is stored as Llama or Qwen is."""
    return FAMILIES.get(name) or (Llama if name == "llama" else Family)(name)


def add_weight(writer, family, config, key, weight, kinds, rng):
    """Its matrices get random blocks, and the weight gets their values."""
    places = family.gguf_tensors(
        key, np.arange(weight.numel(), dtype=float).reshape(weight.shape), config
    )
    for name, values in family.gguf_tensors(key, weight.numpy(), config).items():
        if family.stays_float(name, values):
            writer.add_tensor(name, np.array(values, np.float32, order="C"))
            continue
        kind = kinds(name) if callable(kinds) else kinds
        data = random_rows(kind, (values.size // values.shape[-1], values.shape[-1]), rng)
        add_rows(writer, name, kind, data, values.shape)
        weight.view(-1)[places[name].astype(int).ravel()] = torch.tensor(decode(kind, data)).ravel()


def save(folder, family, kinds, *, name="model.gguf", change=id, split=0, **fields):
    """Gives a lone GGUF file, and a float twin with the same values.

    `kinds` is a type; or gives the type for a tensor's name. `change` may add to the writer.
    """
    family, rng = family_of(family), np.random.default_rng(0)
    (folder / "lone").mkdir(parents=True)
    path = folder / "lone" / name
    writer = gguf.GGUFWriter(path, family.gguf_architecture, split_max_tensors=split)

    def store(model):
        for key, weight in model.state_dict().items():
            is_tied = key == "lm_head.weight" and model.config.tie_word_embeddings
            if not is_tied:
                add_weight(writer, family, model.config, key, weight, kinds, rng)
        family.write_settings(writer, model)

    twin = family.save(folder / "twin", edit=store, **SHAPE | family.wide_fields | fields)
    add_tokenizer(writer, twins.make_tokenizer())
    change(writer)
    finish(writer)
    return min(path.parent.iterdir()), twin
