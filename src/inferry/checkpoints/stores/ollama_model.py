"""A model of Ollama's: its GGUF file, with what its Modelfile adds."""

import contextlib
import logging
from collections.abc import Collection
from typing import Any, Literal, TypeVar

import msgspec

from inferry.checkpoints.gguf.checkpoint import TEMPLATE_KEYS, GgufCheckpoint
from inferry.checkpoints.gguf.vocabulary import Vocabulary
from inferry.checkpoints.stores import go_template, ollama_dialect
from inferry.checkpoints.stores.ollama import OllamaFiles
from inferry.core.chat import Message
from inferry.core.errors import CheckpointError, InvalidRequestError
from inferry.core.sampling import OLLAMA_NAMES, Sampling
from inferry.system.files import read_text

T = TypeVar("T")

log = logging.getLogger("inferry")


class _Example(msgspec.Struct):
    """A Modelfile's MESSAGE."""

    role: Literal["system", "user", "assistant"]
    content: str = ""


class OllamaCheckpoint(GgufCheckpoint):
    """It follows the Modelfile's PARAMETER, SYSTEM and MESSAGE lines.

    The Modelfile's TEMPLATE counts only where the GGUF file has none. The file's own is the
    makers', and shows how the model calls tools.
    """

    def __init__(self, files: OllamaFiles) -> None:
        super().__init__(files, files.parts)
        ollama_dialect.translate(self._metadata, self.tensors)
        self.architecture = str(self._metadata.get(ollama_dialect.ARCHITECTURE))[:100]
        self._blobs = files
        self.projectors = files.layers.get("projector", [])
        self.own_defaults = self._read_parameters()
        self.system_message = self._read_layer("system")
        examples = self._read_json_layer("messages", list[_Example]) or []
        self.example_messages = [Message(each.role, each.content) for each in examples]
        if not self._metadata.get(TEMPLATE_KEYS["default"]):
            self._metadata[TEMPLATE_KEYS["default"]] = self._translated_template()

    def read_vocabulary(self, without: Collection[str] = ()) -> Vocabulary:
        return ollama_dialect.mend_vocabulary(super().read_vocabulary(without), self.tensors)

    def why_it_has_no_tower(self) -> str:
        return (
            "Ollama keeps no separate projector for it, and a tower inside the model's file is "
            "not read; use a GGUF file of this model with its mmproj file"
        )

    def _read_layer(self, kind: str) -> str:
        names = self._blobs.layers.get(kind)
        try:
            return read_text(self.folder / names[-1]) if names else ""
        except InvalidRequestError as error:
            raise CheckpointError(f"{self.source} has a damaged {kind} layer: {error}") from None

    def _read_json_layer(self, kind: str, shape: type[T]) -> T | None:
        text = self._read_layer(kind)
        try:
            return msgspec.json.decode(text, type=shape) if text.strip() else None
        except (msgspec.DecodeError, RecursionError) as error:
            raise CheckpointError(f"{self.source} has a damaged {kind} layer: {error}") from None

    def _read_parameters(self) -> Sampling:
        """Those for sampling. Some have values with a meaning of Ollama's, such as -1 for all."""
        given = self._read_json_layer("params", dict[str, Any]) or {}
        usable: dict[str, Any] = {}
        for name, option in OLLAMA_NAMES.items():
            with contextlib.suppress(InvalidRequestError):
                usable |= Sampling.of({option: given.get(name)}).given()
        if usable.get("max_tokens", 1) <= 0:
            del usable["max_tokens"]
        return Sampling(**usable)

    def _translated_template(self) -> str | None:
        source = self._read_layer("template") or self._read_layer("prompt")
        try:
            return go_template.to_jinja(source)
        except go_template.GoTemplateError as error:
            log.warning("the template of %s cannot be used: %s", self.source, error)
            return None
