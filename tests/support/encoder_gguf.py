"""An encoder's twin as a GGUF file, under the `gguf` package's own names for its tensors.

tests/peer has the files that llama.cpp's converter makes.
"""

import json

import gguf
import transformers
from safetensors.numpy import load_file

from tests.support import embedders, gguf_files

ARCHITECTURES = {
    "bert": gguf.MODEL_ARCH.BERT,
    "nomic_bert": gguf.MODEL_ARCH.NOMIC_BERT,
    "modernbert": gguf.MODEL_ARCH.MODERN_BERT,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA_EMBEDDING,
}


def add_vocabulary(writer, tokenizer, family):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [1] * len(tokens)
    for token, entry in tokenizer.added_tokens_decoder.items():
        kinds[token] = 3 if entry.special else 4
    writer.add_token_types(kinds)
    if family in embedders.FRAMES:
        merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        writer.add_tokenizer_model("bert")
        writer.add_unk_token_id(tokenizer.unk_token_id)
        writer.add_sep_token_id(tokenizer.sep_token_id)
        for token, piece in enumerate(tokens):
            if kinds[token] == 1:
                tokens[token] = piece[2:] if piece.startswith("##") else f"▁{piece}"
    writer.add_token_list(tokens)
    if family != "qwen3":  # As in its early files, the pooled token is not added.
        first, last = tokenizer.encode("")
        writer.add_bos_token_id(first)
        writer.add_eos_token_id(last)
        writer.add_add_bos_token(True)
        writer.add_add_eos_token(True)


def add_settings(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    if hasattr(config, "rms_norm_eps"):
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
    else:
        writer.add_layer_norm_eps(getattr(config, "norm_eps", None) or config.layer_norm_eps)
    if rope := getattr(config, "rope_parameters", None):
        writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    if getattr(config, "sliding_window", None):  # transformers has halved it.
        writer.add_sliding_window(2 * config.sliding_window)


def convert(folder, pooling, name="A model", extra=None, architecture=None):
    config = transformers.AutoConfig.from_pretrained(folder)
    family, path = config.model_type, folder.with_name(f"{folder.name}.gguf")
    writer = gguf.GGUFWriter(path, architecture or gguf.MODEL_ARCH_NAMES[ARCHITECTURES[family]])
    writer.add_name(name)
    if pooling:
        writer.add_pooling_type(gguf.PoolingType[pooling])
    add_settings(writer, config)
    add_vocabulary(writer, transformers.AutoTokenizer.from_pretrained(folder), family)
    names = gguf.get_tensor_name_map(ARCHITECTURES[family], config.num_hidden_layers)
    is_decoder = hasattr(config, "rms_norm_eps")
    for stored, values in load_file(folder / "model.safetensors").items():
        bare = stored.removeprefix("model.").replace("classifier", "classifier.out_proj")
        if family == "gemma3_text" and bare.endswith("norm.weight"):
            values = values + 1
        if not bare.startswith("pooler"):
            key = f"model.{bare}" if is_decoder else bare
            writer.add_tensor(names.get_name(key, (".weight", ".bias")), values)
    for key, values in (extra or {}).items():
        writer.add_tensor(key, values)
    gguf_files.finish(writer)
    return path
