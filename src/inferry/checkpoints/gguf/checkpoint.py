"""A GGUF model under the file and tensor names of Hugging Face's layout."""

import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from inferry.checkpoints.coding import Coded
from inferry.checkpoints.folder import CONFIG, TOKENIZER, Checkpoint
from inferry.checkpoints.gguf.header import Header, Stored
from inferry.checkpoints.gguf.vocabulary import Json, Vocabulary
from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError, UnsupportedModelError

ARCHITECTURES = ("llama", "qwen2", "qwen3")
MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
FIELDS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}
ROPE_FIELDS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
    "repetition_context_size": "penalty_last_n",
}
USUAL = {
    "attention.causal": True,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
}  # We run no others.
DIVISORS = "rope_freqs.weight"  # Llama 3's rope scaling, worked out.


class GgufCheckpoint(Checkpoint):
    """Its small files are made from the metadata. None that lie beside it are read."""

    def __init__(self, found: Checkpoint, names: list[str]) -> None:
        super().__init__(found.source, found.folder, found.revision, names[0])
        self._path = found.folder / names[0]
        self._stored: dict[str, Stored] = {}
        for index, name in enumerate(names):
            if not found.has(name):
                raise CheckpointError(f"{found.folder / name} is missing")
            header = Header(found.folder / name)
            if index == 0:
                self._metadata = header.metadata
            split = (header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1)
            if split != (index, len(names)) or self._stored.keys() & header.tensors.keys():
                raise CheckpointError(
                    f"{header.path} is not part {index + 1} of {len(names)}; "
                    "the parts of a split file must keep their names"
                )
            self._stored |= header.tensors
        self._architecture = str(self._metadata.get("general.architecture"))[:100]
        self._refuse_unsupported()
        self._files: dict[str, Callable[[], Json]] = {
            CONFIG: self._config,
            TOKENIZER: lambda: self._vocabulary.definition(self.source),
            "tokenizer_config.json": self._tokenizer_config,
            "generation_config.json": self._generation_config,
        }

    def _refuse_unsupported(self) -> None:
        if any(key.startswith("prism.hadamard.") for key in self._metadata):
            raise UnsupportedModelError(
                f"{self._path} has rotated weights (prism.hadamard), which are not supported"
            )
        if self._architecture not in ARCHITECTURES:
            raise UnsupportedModelError(
                f"{self._path} has the architecture {self._architecture!r}; GGUF files of "
                f"{', '.join(ARCHITECTURES)} are supported, and others as safetensors"
            )
        for key, usual in USUAL.items():
            if (value := self._setting(key)) not in (None, usual):
                raise UnsupportedModelError(
                    f"{self._path} has {key} = {value!s:.50}, which is not supported"
                )
        if unknown := [name for name in self._stored if name != DIVISORS and not _rename(name)]:
            raise UnsupportedModelError(
                f"{self._path} has the tensor {unknown[0]!r}, which is not supported"
            )

    def has(self, name: str) -> bool:
        return name in self._files

    def path_of(self, name: str) -> Path:
        return self._path

    def read_text(self, name: str) -> str:
        return msgspec.json.encode(self._files[name]()).decode()

    def _setting(self, key: str) -> Any:
        return self._metadata.get(f"{self._architecture}.{key}")

    def _config(self) -> Json:
        config = _given({field: self._setting(key) for field, key in FIELDS.items()})
        embedding = self._stored.get("token_embd.weight")
        config |= {
            "model_type": self._architecture,
            "_name_or_path": str(self._metadata.get("general.name", "")),
            "vocab_size": embedding.shape[0] if embedding else 1,
            "head_dim": self._head_size,
            "tie_word_embeddings": "output.weight" not in self._stored,
            "attention_bias": "blk.0.attn_q.bias" in self._stored,
            "mlp_bias": "blk.0.ffn_up.bias" in self._stored,
            "rope_scaling": self._rope_scaling(),
        }
        if (window := self._setting("attention.sliding_window")) and self._architecture == "llama":
            config |= {"model_type": "mistral", "sliding_window": window}
        if self._setting("rope.dimension_count") not in (None, self._head_size):
            config["partial_rotary_factor"] = 0.5  # Whichever share it is, it is refused.
        return config

    @cached_property
    def _head_size(self) -> int:
        keys = ("attention.key_length", "embedding_length", "attention.head_count")
        size, width, heads = map(self._setting, keys)
        if size is None and type(width) is type(heads) is int and heads:
            size = width // heads
        if type(size) is not int or size <= 0 or size % 2:
            raise CheckpointError(f"{self._path} is damaged: it gives no valid size for a head")
        return size

    def _rope_scaling(self) -> Json | None:
        if (divisors := self._stored.get(DIVISORS)) is not None:
            if divisors.shape != (self._head_size // 2,) or divisors.type.decode:
                raise CheckpointError(
                    f"{self._path} is damaged: {DIVISORS} has a wrong shape or type"
                )
            stored = np.asarray(_read(divisors, None, 0, divisors.shape[0]))
            return {"rope_type": "divisors", "divisors": stored.tolist()}
        values = _given(
            {field: self._setting(f"rope.scaling.{key}") for field, key in ROPE_FIELDS.items()}
        )
        values = _given({"factor": self._setting("rope.scale_linear")}) | values
        kind = self._setting("rope.scaling.type") or "linear"
        return {"rope_type": kind} | values if kind != "none" and values.get("factor") else None

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        prefix = "tokenizer.ggml."
        fields = {
            key.removeprefix(prefix): value
            for key, value in self._metadata.items()
            if key.startswith(prefix)
        }
        try:
            return msgspec.convert(fields, Vocabulary)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{self._path} has a damaged tokenizer: {error}") from None

    def _tokenizer_config(self) -> Json:
        keys = {
            "default": "tokenizer.chat_template",
            "tool_use": "tokenizer.chat_template.tool_use",
        }
        templates = [
            {"name": name, "template": self._metadata.get(key)} for name, key in keys.items()
        ]
        return self._vocabulary.roles() | {"chat_template": templates}

    def _generation_config(self) -> Json:
        declared = _given(
            {name: self._metadata.get(f"general.sampling.{key}") for name, key in SAMPLING.items()}
        )
        # A float32 of 0.7 reads as 0.699999988.
        short = {
            name: round(value, 6) if type(value) is float else value
            for name, value in declared.items()
        }
        return short | {"eos_token_id": self._vocabulary.end_tokens()}

    def tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for name, stored in self._stored.items():
            paired = self._architecture == "llama" and re.search(r"attn_[qk]\.", name)
            read = partial(_read, stored, self._head_size if paired else None)
            tensors[_rename(name) or name] = Tensor(
                stored.path, stored.shape, stored.type.name, stored.type.format, read
            )
        return tensors


def _given(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def _rename(name: str) -> str | None:
    match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
    module = match and (LAYER_MODULES if match[1] else MODULES).get(match[2])
    if not (match and module):
        return None
    return f"model.layers.{match[1]}.{module}.{match[3]}" if match[1] else f"{module}.{match[3]}"


def _read(stored: Stored, head_size: int | None, start: int, stop: int) -> NDArray[Any] | Coded:
    """With a head's size: the file pairs neighbouring rows for rotation, and we pair its halves."""
    rows = np.arange(start, stop)
    if head_size:
        half, place = np.divmod(rows % head_size, head_size // 2)
        rows = rows - rows % head_size + 2 * place + half
    first = int(rows.min())
    values = stored.type.read(stored.row_bytes(first, int(rows.max()) + 1)[rows - first])
    return values if len(stored.shape) > 1 or isinstance(values, Coded) else values.reshape(-1)
