"""A text model's configuration and tensors, and the precision in which it will run."""

from inferry.backends.native import architectures
from inferry.backends.native.architectures.idefics3 import Idefics3
from inferry.backends.native.graph import Graph
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.core.errors import UnsupportedModelError
from inferry.core.options import AS_STORED, DEFAULT_QUANT


class OpenedModel:
    """A checkpoint that is ready to be traced. None of its weights has been read."""

    def __init__(self, checkpoint: Checkpoint, quant: str | None, context: int | None) -> None:
        self.checkpoint = checkpoint
        self.model = model = architectures.read_decoder(checkpoint).for_context(context)
        self.decoder = model.decoder if isinstance(model, Idefics3) else model
        self.tensors = self.decoder.open_tensors(checkpoint)
        stored_types = self.tensors.quantized_types()
        self.quant = quant or (AS_STORED if stored_types else DEFAULT_QUANT)
        self.precision = _describe_precision(checkpoint, stored_types, self.quant)

    def trace(self, graph: Graph, *, gives_states: bool = False, deepstack: int = 0) -> None:
        """Traces its decoder."""
        root = "model.text_model" if isinstance(self.model, Idefics3) else "model"
        self.decoder.trace(graph, root, gives_states=gives_states, deepstack=deepstack)

    def refuse_unused_tensors(self) -> None:
        """A GGUF file holds nothing but its model, so a tensor that no trace named is missed."""
        if isinstance(self.checkpoint, GgufCheckpoint) and (unused := self.tensors.unexpected()):
            raise UnsupportedModelError(
                f"{self.tensors.source} has the tensor {unused[0]!r}, which is not supported"
            )


def _describe_precision(checkpoint: Checkpoint, stored_types: list[str], quant: str) -> str:
    """A quantized model goes by the name that its file gives, or else by its commonest type."""
    if not stored_types:
        return quant
    name = stored_types[0]
    if isinstance(checkpoint, GgufCheckpoint):
        name = checkpoint.file_type or name
    return name if quant == AS_STORED else f"{name}, floats {quant}"
