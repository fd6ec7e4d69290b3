"""Where the GGUF files of Ollama's own converter differ from llama.cpp's, which we read.

The differences are those that Ollama itself makes up for when it hands such a file to llama.cpp.
A plain file is left as it is.
"""

import base64
import contextlib
import re
from collections.abc import Callable
from typing import Any

from inferry.checkpoints.gguf.header import StoredArray
from inferry.checkpoints.gguf.vocabulary import Vocabulary
from inferry.checkpoints.tensors import Tensor

Metadata = dict[str, Any]
Tensors = dict[str, Tensor]

ARCHITECTURE = "general.architecture"
PRE_TOKENIZER = "tokenizer.ggml.pre"
CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"
# Ollama keeps these in the model's file: a vision tower, its projector, an audio tower, a head.
OTHER_PARTS = ("v.", "model.vision_tower.", "mm.", "a.", "mtp.")
GEMMA3_SCALED_CONTEXT = 131072
LLAMA3_END = 128009
# llama.cpp's keys under the architecture's name, by Ollama's.
GEMMA3_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
}
MISTRAL3_KEYS = {
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}


def translate(metadata: Metadata, tensors: Tensors) -> None:
    """The file of any other family stays as it is, so what we lack in it is refused by name."""
    family = FAMILIES.get(str(metadata.get(ARCHITECTURE)))
    if family:
        family(metadata, tensors)
        for name in [name for name in tensors if name.startswith(OTHER_PARTS)]:
            del tensors[name]


def mend_vocabulary(vocabulary: Vocabulary, tensors: Tensors) -> Vocabulary:
    """Gemma 3's lists image tokens that have no embedding, and Llama 3's first names no pattern."""
    embedding = tensors.get("token_embd.weight")
    if embedding and embedding.shape:
        for values in (vocabulary.tokens, vocabulary.token_type, vocabulary.scores):
            del values[embedding.shape[0] :]
    if vocabulary.pre in ("", "default") and vocabulary.spelling(LLAMA3_END) == "<|eot_id|>":
        vocabulary.pre = "llama-bpe"
    return vocabulary


def _bert(metadata: Metadata, tensors: Tensors) -> None:
    """XLM-RoBERTa's character map may be stored as base64, with a string for each letter."""
    stored = metadata.get(CHARACTER_MAP)
    if isinstance(stored, StoredArray):
        with contextlib.suppress(TypeError, ValueError):  # It is plain bytes, or damaged.
            metadata[CHARACTER_MAP] = list(base64.b64decode("".join(stored.read())))


def _gemma3(metadata: Metadata, tensors: Tensors) -> None:
    sees = any(name.startswith("v.") for name in tensors)
    is_ollamas = sees or "gemma3.rope.local.freq_base" in metadata
    _rename_settings(metadata, GEMMA3_KEYS)
    _rename(tensors, r"^norm\.", "output_norm.")  # In EmbeddingGemma.
    # The sizes with the long context have linear scaling, which Ollama does not record.
    if is_ollamas and metadata.get("gemma3.context_length") == GEMMA3_SCALED_CONTEXT:
        metadata.setdefault("gemma3.rope.scaling.type", "linear")
        metadata.setdefault("gemma3.rope.scaling.factor", 8.0)


def _gemma4(metadata: Metadata, tensors: Tensors) -> None:
    if metadata.get("tokenizer.ggml.model") == "llama":
        metadata["tokenizer.ggml.model"] = "gemma4"
    _rename(tensors, r"\.ffn_gate_inp\.per_expert_scale$", ".ffn_down_exps.scale")


def _gpt_oss(metadata: Metadata, tensors: Tensors) -> None:
    _rename_architecture(metadata, "gpt-oss")
    metadata[PRE_TOKENIZER] = "gpt-4o"
    metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")
    if experts := tensors.get("blk.0.ffn_gate_exps.weight"):
        metadata.setdefault("gpt-oss.expert_feed_forward_length", experts.shape[-2])
    _rename(tensors, r"\.attn_out\.", ".attn_output.")
    _rename(tensors, r"\.attn_sinks$", ".attn_sinks.weight")
    _rename(tensors, r"\.ffn_norm\.", ".post_attention_norm.")


def _lfm2(metadata: Metadata, tensors: Tensors) -> None:
    if "token_embd_norm.weight" in tensors:
        return
    _rename(tensors, r"^output_norm\.", "token_embd_norm.")
    metadata[PRE_TOKENIZER] = "lfm2"
    if gate := tensors.get("blk.0.ffn_gate.weight"):
        metadata["lfm2.feed_forward_length"] = gate.shape[0]


def _mistral3(metadata: Metadata, tensors: Tensors) -> None:
    _rename_settings(metadata, MISTRAL3_KEYS)
    if metadata.get(PRE_TOKENIZER) in (None, "", "default"):
        metadata[PRE_TOKENIZER] = "tekken"


def _qwen35(metadata: Metadata, tensors: Tensors) -> None:
    attention = f"{metadata[ARCHITECTURE]}.attention"
    counts = metadata.get(f"{attention}.head_count_kv")
    if isinstance(counts, list) and counts:  # One for each layer, with 0 for a recurrent one.
        metadata[f"{attention}.head_count_kv"] = max(counts)
        metadata.setdefault(f"{attention}.recurrent_layers", [count == 0 for count in counts])
    _rename(tensors, r"\.ssm_dt$", ".ssm_dt.bias")


def _rename_architecture(metadata: Metadata, name: str) -> None:
    prefix = f"{metadata[ARCHITECTURE]}."
    for key in [key for key in metadata if key.startswith(prefix)]:
        metadata[f"{name}.{key.removeprefix(prefix)}"] = metadata.pop(key)
    metadata[ARCHITECTURE] = name


def _rename_settings(metadata: Metadata, keys: dict[str, str]) -> None:
    prefix = f"{metadata[ARCHITECTURE]}."
    for own, usual in keys.items():
        if prefix + own in metadata:
            metadata.setdefault(prefix + usual, metadata.pop(prefix + own))


def _rename(tensors: Tensors, pattern: str, replacement: str) -> None:
    for name in list(tensors):
        tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)


FAMILIES: dict[str, Callable[[Metadata, Tensors], None]] = {
    "bert": _bert,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
    "mistral3": _mistral3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}
