"""Choosing an ONNX file, and the two things in it that ONNX Runtime does not tell."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from inferry.checkpoints import file_kinds
from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import CheckpointError, InvalidRequestError, UnsupportedModelError
from inferry.core.options import ModelOptions
from inferry.system import memory

USUAL_FILES = ("model.onnx", "onnx/model.onnx")
# Field numbers in onnx.proto, by the message that has them.
GRAPH = 7  # ModelProto
NODE, INITIALIZER, GRAPH_OUTPUT = 1, 5, 12  # GraphProto
NODE_INPUT, NODE_OUTPUT, OP_TYPE, ATTRIBUTE = 1, 2, 4, 5  # NodeProto
NAME, TENSOR, SUBGRAPH, INTS, STRINGS = 1, 5, 6, 8, 9  # AttributeProto
TENSOR_INTS, TENSOR_STRINGS, TENSOR_NAME, EXTERNAL_DATA = (5, 7), 6, 8, 13  # TensorProto
KEY, VALUE = 1, 2  # StringStringEntryProto
# The wire types of protocol buffers.
VARINT, LENGTH_DELIMITED = 0, 2
FIXED_SIZES = {1: 8, 5: 4}


def onnx_files(checkpoint: Checkpoint) -> list[str]:
    return sorted(name for name in checkpoint.listing if name.lower().endswith(".onnx"))


def choose_file(checkpoint: Checkpoint, named: str | None) -> str:
    """A name needs its folder only where several files share it."""
    if checkpoint.file and not named:
        return checkpoint.file
    files = onnx_files(checkpoint)
    if not files:
        raise UnsupportedModelError(f"{checkpoint.source} has no .onnx file")
    if named:
        found = [name for name in files if name == named]
        if not found:
            found = [name for name in files if PurePosixPath(name).name == named]
    else:
        found = [name for name in USUAL_FILES if name in files][:1] or files
    if len(found) != 1:
        problem = "several ONNX files" if found else f"no ONNX file named {named!r}"
        raise InvalidRequestError(
            f"{checkpoint.source} has {problem}; choose one with --onnx-file: {', '.join(files)}",
            param="onnx_file",
        )
    return found[0]


class OnnxFile:
    """An ONNX model's external data files, and its classes if it is a classifier.

    It reads the protocol buffer in place, and skips the weights.
    """

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        self.data = options.onnx_data
        self.name = "" if self.data else choose_file(checkpoint, options.onnx_file)
        self.path = checkpoint.folder / self.name
        self.label = "the ONNX data" if self.data else str(self.path)
        self.external_files: list[str] = []  # From the checkpoint's folder.
        self.classes: list[str | int] = []  # Of a scikit-learn classifier.
        try:
            content = memoryview(self.data or memory.map_file(self.path))
            self.size = len(content)
            start = bytes(content[: file_kinds.START_BYTES])
            file_kinds.refuse_other_kinds(self.label, start, file_kinds.ONNX)
            for graph in _messages(content, GRAPH):
                self._read_graph(graph)
                self.classes = _classes(graph)
        except OSError as error:
            raise CheckpointError(f"cannot read {self.label}: {error.strerror}") from None
        except (ValueError, IndexError, RecursionError):
            raise CheckpointError(f"{self.label} is truncated, or is no ONNX model") from None

    def _read_graph(self, graph: memoryview) -> None:
        for tensor in _messages(graph, INITIALIZER):
            self._read_tensor(tensor)
        for node in _messages(graph, NODE):
            for attribute in _messages(node, ATTRIBUTE):
                name = _first(attribute, NAME)
                if name == b"value":
                    for tensor in _messages(attribute, TENSOR):
                        self._read_tensor(tensor)
                elif name in (b"body", b"then_branch", b"else_branch"):
                    for inner in _messages(attribute, SUBGRAPH):
                        self._read_graph(inner)

    def _read_tensor(self, tensor: memoryview) -> None:
        for entry in _messages(tensor, EXTERNAL_DATA):
            if _first(entry, KEY) == b"location":
                location = PurePosixPath(_first(entry, VALUE).decode())
                if location.is_absolute() or ".." in location.parts or "\\" in str(location):
                    raise CheckpointError(
                        f"{self.label} names {location}, which is outside its folder"
                    )
                name = str(PurePosixPath(self.name).parent / location)
                if name not in self.external_files:
                    self.external_files.append(name)


def _classes(graph: memoryview) -> list[str | int]:
    """The classes that the first output is picked from. An ensemble's members have others."""
    producers = {_first(node, NODE_OUTPUT): node for node in _messages(graph, NODE)}
    first_output = next(_messages(graph, GRAPH_OUTPUT), memoryview(b""))
    value = _first(first_output, NAME)
    while value in producers:  # Walk back from the output, through nodes that only convert it.
        node = producers.pop(value)
        for attribute in _messages(node, ATTRIBUTE):
            if _first(attribute, NAME).startswith(b"classlabels_"):
                classes = list(_values(attribute, STRINGS, (INTS,)))
                if classes:
                    return classes
        value = _first(node, NODE_INPUT)
        kind = _first(node, OP_TYPE)
        if kind == b"ArrayFeatureExtractor":
            for tensor in _messages(graph, INITIALIZER):
                if _first(tensor, TENSOR_NAME) == value:
                    return list(_values(tensor, TENSOR_STRINGS, TENSOR_INTS))
        if kind not in (b"Cast", b"Identity", b"Reshape"):
            break
    return []


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The integer that starts here, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise ValueError


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Each field's number and value."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        number, wire_type = divmod(key, 8)
        if wire_type == VARINT:
            value, at = _varint(message, at)
            yield number, value
            continue
        if wire_type == LENGTH_DELIMITED:
            size, at = _varint(message, at)
        elif wire_type in FIXED_SIZES:
            size = FIXED_SIZES[wire_type]
        else:
            raise ValueError
        if size > len(message) - at:
            raise ValueError
        yield number, message[at : at + size]
        at += size


def _messages(message: memoryview, number: int) -> Iterator[memoryview]:
    fields = _fields(message)
    return (value for field, value in fields if field == number and not isinstance(value, int))


def _first(message: memoryview, number: int) -> bytes:
    return bytes(next(_messages(message, number), b""))


def _values(message: memoryview, strings: int, integers: tuple[int, ...]) -> Iterator[str | int]:
    for field, value in _fields(message):
        if field == strings and not isinstance(value, int):
            yield str(value, "utf-8")
        elif field in integers:
            numbers = [value] if isinstance(value, int) else _packed(value)
            for number in numbers:
                yield number - (number >> 63 << 64)  # From two's complement.


def _packed(data: memoryview) -> Iterator[int]:
    at = 0
    while at < len(data):
        number, at = _varint(data, at)
        yield number
