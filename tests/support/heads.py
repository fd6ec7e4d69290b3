"""Qwen3.5 twins with a prediction head, which transformers neither saves nor runs."""

import copy

import numpy as np
import safetensors.torch
import torch
import transformers
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from inferry.backends.base import Chunk
from tests.support import gguf_files, twins
from tests.support.families import FAMILIES

SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_hidden_layers": 2}
SMALL |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
SMALL |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
GGUF_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
TOKENS = np.random.default_rng(0).integers(5, 600, 45).tolist()


class Head(torch.nn.Module):
    """The reference: transformers' own text model, with one attention layer and another input."""

    def __init__(self, twin):
        super().__init__()
        self.twin = twin
        config = copy.deepcopy(twins.reference(twin).config)
        config.num_hidden_layers = 1
        config.layer_types = ["full_attention"]
        torch.manual_seed(1)
        self.body = transformers.AutoModelForCausalLM.from_config(config).model.eval()
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.pre_fc_norm_embedding = Qwen3_5RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.pre_fc_norm_hidden = Qwen3_5RMSNorm(config.hidden_size, config.rms_norm_eps)
        twins.disturb(self)

    def tensors(self):
        """By their names under `mtp`."""
        named = {name.removeprefix("body."): each for name, each in self.state_dict().items()}
        del named["embed_tokens.weight"]
        return named

    def forward(self, tokens, states):
        embedded = twins.reference(self.twin).model.embed_tokens(torch.tensor(tokens))
        parts = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(states)]
        return self.body(inputs_embeds=self.fc(torch.cat(parts, -1))[None]).last_hidden_state[0]

    @torch.no_grad()
    def logits(self):
        """As `drafted_logits`."""
        main = twins.reference(self.twin)
        states = main.model(torch.tensor([TOKENS[:-2]])).last_hidden_state[0]
        own_state = self(TOKENS[1:-1], states)[-1:]
        return main.lm_head(self(TOKENS[1:], torch.cat([states, own_state]))).numpy()


def chunk_in(layout, tokens, start, **fields):
    """A chunk of the only sequence in a cache. A recurrent model's must be its first."""
    tables, page = [], 0
    for group in layout.groups:
        is_recurrent = group.kind == "recurrent"
        count = group.pages_per_block * (1 if is_recurrent else layout.blocks_for(len(TOKENS)))
        tables.append([-1] * count * is_recurrent + [*range(page, page + count)])
        page += count
    fields = {"logit_positions": range(start, start + len(tokens))} | fields
    return Chunk(tokens, start, page_tables=tables, state_ends=[start + len(tokens)], **fields)


def drafted_logits(backend):
    """The head's logits from the main model's states, and then for one step from its own."""
    backend.load(backend.cache_layout.pages_to_keep(len(TOKENS)), 1, id)
    head, count = backend.drafter, len(TOKENS) - 2
    states = np.zeros((count, head.hidden_size), np.float32)
    own_state = np.zeros_like(states[:1])
    main = chunk_in(backend.cache_layout, TOKENS[:-2], 0, logit_positions=[3], hidden_out=states)
    backend.forward([main])
    first = chunk_in(head.cache_layout, TOKENS[1:-1], 0, hidden_in=states, hidden_out=own_state)
    second = chunk_in(head.cache_layout, TOKENS[-1:], count, hidden_in=own_state)
    return np.concatenate([head.forward([first]), head.forward([second])])


def save(folder, family, edit=id, **fields):
    """A twin in safetensors, and its head. `edit` may change the head's tensors in the file."""
    head = Head(FAMILIES[family].save(folder, **fields))
    tensors = {f"mtp.{name}": each.contiguous().clone() for name, each in head.tensors().items()}
    edit(tensors)
    path = folder / "model.safetensors"
    main = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    path.unlink()  # The reference may have it mapped.
    safetensors.torch.save_file(main | tensors, path, {"format": "pt"})
    return head


def save_gguf(folder, family, parts, name="model.gguf", kind="F32", **fields):
    """A file with the "model", its "head" or both, and that head. The values are always alike."""
    made = []

    def change(writer):
        made.append(head := Head(folder / "twin"))
        if "model" not in parts:
            for stored in [each for each in writer.tensors[0] if each.startswith("blk.")]:
                del writer.tensors[0][stored]
        if "head" in parts:
            _add_head(writer, FAMILIES[family], head)

    path, _ = gguf_files.save(folder, family, kind, name=name, change=change, **SMALL | fields)
    return path, made[0]


def _add_head(writer, family, head):
    config = twins.reference(head.twin).config
    number = config.num_hidden_layers
    writer.add_block_count(number + 1)
    writer.add_nextn_predict_layers(1)
    for name, tensor in head.tensors().items():
        module = name.removesuffix(".weight")
        if module in GGUF_NAMES:
            values = tensor.numpy() + ("norm" in module)
            stored = {f"blk.{number}.nextn.{GGUF_NAMES[module]}.weight": values}
        else:
            key = name.replace("layers.0", f"model.layers.{number}")
            stored = family.gguf_tensors(key, tensor.numpy(), config)
        for stored_name, values in stored.items():
            writer.add_tensor(stored_name, np.array(values, np.float32, order="C"))
