"""A model in a GGUF file, or in the parts of a split one."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from numpy.typing import NDArray

from inferry.checkpoints.coding import Coded
from inferry.checkpoints.folder import CONFIG, TOKENIZER, Checkpoint
from inferry.checkpoints.gguf.encoders import EncoderHeader
from inferry.checkpoints.gguf.header import VOCABULARY_KEYS, Header, StoredArray, StoredTensor
from inferry.checkpoints.gguf.rotation import with_rotations
from inferry.checkpoints.gguf.tokenizer_json import Json, tokenizer_json
from inferry.checkpoints.gguf.vocabulary import Vocabulary
from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError, UnsupportedModelError

SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
    "repetition_context_size": "penalty_last_n",
}
TEMPLATE_KEYS = {
    "default": "tokenizer.chat_template",
    "tool_use": "tokenizer.chat_template.tool_use",
}

# By `general.file_type`. These name a mixture of types, which the tensors alone do not show.
FILE_TYPES = {
    2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S", 12: "Q3_K_M",
    13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K",
    19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S",
    25: "IQ4_NL", 26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M",
    36: "TQ1_0", 37: "TQ2_0", 38: "MXFP4_MOE", 39: "NVFP4", 40: "Q1_0", 41: "Q2_0",
}  # fmt: skip


class _SpecialTokens(NamedTuple):
    """The little that is kept of a vocabulary."""

    roles: dict[str, str | None]
    ends: list[int]
    first: str | None  # The BOS token, if every text begins with it.


class GgufCheckpoint(Checkpoint):
    """A GGUF model's metadata and tensors.

    It knows no architecture: each one reads its own settings, and renames the tensors. The
    tokenizer and the sampling defaults are the same for all, and are offered as the files that
    Hugging Face's layout has for them. No file that lies beside the model is read.
    """

    def __init__(self, found: Checkpoint, names: list[str]) -> None:
        super().__init__(found.source, found.folder, found.revision, names[0])
        self.path = found.folder / names[0]
        self.tensors: dict[str, Tensor] = {}  # Under GGUF's names.
        for index, name in enumerate(names):
            if not found.has(name):
                raise CheckpointError(f"{found.folder / name} is missing")
            header = Header(found.folder / name)
            if index == 0:
                self._metadata = header.metadata
            self._add_part(header, index, len(names))
        self.architecture = str(self._metadata.get("general.architecture"))[:100]
        self.tensors = with_rotations(self.path, self._metadata, self.tensors)
        self._files: dict[str, Callable[[], Json]] = {
            TOKENIZER: lambda: tokenizer_json(self.read_vocabulary(), self.source, self.own_name),
            "tokenizer_config.json": self._tokenizer_config,
            "generation_config.json": self._generation_config,
        }
        self.encoder = EncoderHeader(self._metadata, self.tensors, found.must_generate)
        if self.encoder.is_encoder:
            self._files[CONFIG] = self.encoder.config

    def setting(self, key: str) -> Any:
        """The value of a key under the architecture's name, or None."""
        return self._metadata.get(f"{self.architecture}.{key}")

    def settings(self, keys: Mapping[str, str]) -> Json:
        """For each name, the value of its key. Those that the file lacks are left out."""
        values = {name: self.setting(key) for name, key in keys.items()}
        return {name: value for name, value in values.items() if value is not None}

    def require_setting(self, key: str, supported: object) -> None:
        """Refuses a file that gives this key any other value."""
        value = self.setting(key)
        if value is not None and value != supported:
            raise UnsupportedModelError(
                f"{self.path} has {key} = {value!s:.50}, which is not supported"
            )

    @property
    def own_name(self) -> str:
        return str(self._metadata.get("general.name", ""))

    @property
    def file_type(self) -> str | None:
        """The quantization that the file says it has, such as Q4_K_M, if that is a known one."""
        number = self._metadata.get("general.file_type")
        return FILE_TYPES.get(number) if type(number) is int else None

    @property
    def chat_prefix(self) -> str:
        """llama.cpp begins a chat with the BOS token, so a file's template need not write it."""
        return self._special_tokens.first or ""

    def why_it_has_no_tower(self) -> str:
        """For a model that was made to see, with what to do."""
        remedy = "put that file beside it"
        if self.revision:
            remedy = f"if its repository has one, `inferry pull {self.source}` fetches it"
        return f"its vision tower is in an mmproj file, and none was found; {remedy}"

    def has(self, name: str) -> bool:
        return name in self._files

    def path_of(self, name: str) -> Path:
        return self.path

    def read_text(self, name: str) -> str:
        return msgspec.json.encode(self._files[name]()).decode()

    def _add_part(self, header: Header, index: int, count: int) -> None:
        declared = (header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1)
        if declared != (index, count) or self.tensors.keys() & header.tensors.keys():
            raise CheckpointError(
                f"{header.path} is not part {index + 1} of {count}; "
                "the parts of a split file must keep their names"
            )
        for name, stored in header.tensors.items():
            self.tensors[name] = _tensor(stored)

    @cached_property
    def _special_tokens(self) -> _SpecialTokens:
        vocabulary = self.read_vocabulary(without=("merges", "scores"))
        first = vocabulary.spelling(vocabulary.first_token)
        return _SpecialTokens(vocabulary.roles(), vocabulary.end_tokens(), first)

    def read_vocabulary(self, without: Collection[str] = ()) -> Vocabulary:
        fields = {}
        for key, value in self._metadata.items():
            name = key.removeprefix(VOCABULARY_KEYS)
            if key.startswith(VOCABULARY_KEYS) and name not in without:
                fields[name] = value.read() if isinstance(value, StoredArray) else value
        try:
            return self.encoder.with_pooled_token(msgspec.convert(fields, Vocabulary))
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{self.path} has a damaged tokenizer: {error}") from None

    def _tokenizer_config(self) -> Json:
        templates = [
            {"name": name, "template": self._metadata.get(key)}
            for name, key in TEMPLATE_KEYS.items()
        ]
        return self._special_tokens.roles | {"chat_template": templates}

    def _generation_config(self) -> Json:
        config: Json = {"eos_token_id": self._special_tokens.ends}
        suppressed = self._metadata.get("tokenizer.ggml.suppress_tokens")
        if isinstance(suppressed, StoredArray):
            config["suppress_tokens"] = suppressed.read()
        for name, key in SAMPLING_KEYS.items():
            value = self._metadata.get(f"general.sampling.{key}")
            if type(value) is float:
                value = round(value, 6)  # A float32 of 0.7 reads as 0.699999988.
            if value is not None:
                config[name] = value
        return config


def _tensor(stored: StoredTensor) -> Tensor:
    if len(stored.shape) == 3:
        experts, rows, columns = stored.shape
        return _tensor(stored._replace(shape=(experts * rows, columns))).as_stack(experts)
    kind = stored.type
    return Tensor(stored.path, stored.shape, kind.name, kind.format, partial(_read, stored))


def _read(stored: StoredTensor, start: int, stop: int) -> NDArray[Any] | Coded:
    values = stored.type.read(stored.row_bytes(start, stop))
    if len(stored.shape) == 1 and not isinstance(values, Coded):
        return values.reshape(-1)
    return values
