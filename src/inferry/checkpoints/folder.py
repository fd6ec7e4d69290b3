"""A checkpoint in Hugging Face's layout."""

import json
import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from inferry.checkpoints import file_kinds
from inferry.core.chat import Message
from inferry.core.errors import CheckpointError, InvalidRequestError, UnsupportedModelError
from inferry.core.sampling import Sampling
from inferry.system.files import read_text

T = TypeVar("T")

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
WORD_PIECES = "vocab.txt"
MODEL_INDEX = "model_index.json"  # diffusers' list of a pipeline's parts.
PACKED_TRANSFORMER = "transformer-packed-mflux"  # Bonsai Image's, which may have no index.
DIFFUSION_FILES = (MODEL_INDEX, f"{PACKED_TRANSFORMER}/{CONFIG}")  # Either marks such a model.


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint:
    """A model's folder of files. `source` is the path or hub name that the user gave."""

    def __init__(
        self, source: str, folder: Path, revision: str | None = None, file: str | None = None
    ) -> None:
        """`file` is the one in the folder that the source names, if it names one."""
        self.source = source
        self.folder = folder
        self.revision = revision
        self.file = file
        self.file_kind: file_kinds.FileKind | None = None  # That file's, by its first bytes.
        self.variant = ""  # What a hub name has after its colon, as Q4_K_M.
        self.published: set[str] = set()  # The hub's GGUF files, which need not all be here.
        self.parts: list[str] = []  # Those of a split GGUF file, where their names do not tell.
        self.must_generate = False  # See `kinds.has_two_kinds`.
        # These are what an Ollama Modelfile adds.
        self.projectors: list[str] = []  # Files in the folder that have the model's towers.
        self.own_defaults = Sampling()
        self.system_message = ""  # For a conversation that begins with none.
        self.example_messages: list[Message] = []  # They come before the conversation's turns.

    @cached_property
    def listing(self) -> set[str]:
        """Its files; or, while it downloads, all those on the hub.

        A folder of the user's own is searched only one folder deep.
        """
        if self.file:  # The folder may hold anything, and may be huge.
            return {self.file}
        patterns = ("**/*",) if self.revision else ("*", "*/*")
        paths = [path for pattern in patterns for path in self.folder.glob(pattern)]
        return {path.relative_to(self.folder).as_posix() for path in paths if os.path.isfile(path)}  # noqa: PTH113 (pathlib's raises without permission)

    @property
    def is_onnx(self) -> bool:
        return self.file_kind == file_kinds.ONNX

    @property
    def has_safetensors(self) -> bool:
        return not self.listing.isdisjoint((WEIGHTS, WEIGHTS_INDEX))

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def path_of(self, name: str) -> Path:
        """What an error about this file should name."""
        return self.folder / name

    def within(self, folder: str) -> "Checkpoint":
        """One of its subfolders, as a checkpoint."""
        if Path(folder).is_absolute() or ".." in Path(folder).parts:
            raise CheckpointError(f"{self.source} names {folder}, which is outside its folder")
        return Checkpoint(f"{self.source}/{folder}", self.folder / folder, self.revision)

    def read_text(self, name: str) -> str:
        path = self.folder / name
        if not path.is_file():
            raise CheckpointError(f"{self.source} has no {name}")
        try:
            text = read_text(path)
        except InvalidRequestError as error:
            raise CheckpointError(str(error)) from None
        found = file_kinds.kind_of(text[: file_kinds.START_BYTES].encode())
        is_page = found == file_kinds.WEB_PAGE and name.endswith(".json")  # A template may be HTML.
        if found and (is_page or found == file_kinds.LFS_POINTER):
            raise CheckpointError(file_kinds.mismatch(path, found, "the file itself"))
        return text

    def read_json(self, name: str, kind: type[T]) -> T:
        try:
            return msgspec.convert(json.loads(self.read_text(name)), kind)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise CheckpointError(f"{self.path_of(name)} is damaged: {error}") from None

    def read_optional(self, name: str) -> dict[str, Any]:
        return self.read_json(name, dict[str, Any]) if self.has(name) else {}

    @cached_property
    def config(self) -> dict[str, Any]:
        """Empty where there is none, as beside a lone ONNX file."""
        return self.read_optional(CONFIG)

    @property
    def own_name(self) -> str:
        """What the model calls itself, which may be nothing."""
        return str(self.config.get("_name_or_path", ""))

    @property
    def chat_prefix(self) -> str:
        """What a chat must begin with. In transformers that is left to the template alone."""
        return ""

    def weight_files(self) -> list[str]:
        """The names of the files that should hold the weights."""
        if self.has(WEIGHTS) or not self.has(WEIGHTS_INDEX):
            return [WEIGHTS]
        return self.shards(WEIGHTS_INDEX)

    def shards(self, index: str) -> list[str]:
        names = sorted(set(self.read_json(index, _ShardIndex).weight_map.values()))
        for name in names:
            if Path(name).name != name:
                raise CheckpointError(
                    f"{self.folder / index} names {name}, which is outside its folder"
                )
        return names

    def weight_paths(self) -> list[Path]:
        names = self.weight_files()
        if names == [WEIGHTS] and not self.has(WEIGHTS) and any(self.folder.glob("pytorch_model*")):
            raise pickled_weights(self.source)
        for name in names:
            if not self.has(name):
                raise CheckpointError(f"{self.folder / name} is missing")
        return [self.folder / name for name in names]


# Refuses a model at once, or names its weights' files. Each is fetched before the next is named.
Select = Callable[[Checkpoint], Iterable[str]]
# Refuses a model whose small files or GGUF headers are here, and whose weights are yet to come.
Vet = Callable[[Checkpoint], None]


class NoFiles(Checkpoint):
    """The empty checkpoint of a model that is wholly in memory."""

    def __init__(self, source: str) -> None:
        super().__init__(source, Path(os.devnull), file="model.onnx")
        self.file_kind = file_kinds.ONNX

    def has(self, name: str) -> bool:
        return False


def pickled_weights(source: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{source} has no {WEIGHTS}, and pickles are never loaded; convert it to safetensors"
    )


def no_tokenizer(source: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{source} has no {TOKENIZER}; transformers writes one with "
        "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)"
    )
