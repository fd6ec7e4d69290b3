"""Choosing an ONNX file, and the two things in it that ONNX Runtime does not tell."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from inferry.checkpoints.folder import LFS_ADVICE, LFS_POINTER, Checkpoint
from inferry.core.errors import CheckpointError, InvalidRequestError, UnsupportedModelError
from inferry.core.options import ModelOptions
from inferry.system import memory

USUAL_FILES = ("model.onnx", "onnx/model.onnx")
# Field numbers in onnx.proto.
GRAPH, NODE, INITIALIZER, ATTRIBUTE, EXTERNAL_DATA = 7, 1, 5, 5, 13
NAME, TENSOR, SUBGRAPH, INTS, STRINGS = 1, 5, 6, 8, 9
GRAPH_OUTPUT, NODE_INPUT, NODE_OUTPUT, OP_TYPE = 12, 1, 2, 4
TENSOR_INTS, TENSOR_STRINGS, TENSOR_NAME = (5, 7), 6, 8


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
        found = [name for name in files if name == named] or [
            name for name in files if PurePosixPath(name).name == named
        ]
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
    """Reads the protocol buffer in place, and skips the weights."""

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
            if content[: len(LFS_POINTER)] == LFS_POINTER.encode():
                raise CheckpointError(f"{self.label} {LFS_ADVICE}")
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
                if (name := _first(attribute, NAME)) == b"value":
                    for tensor in _messages(attribute, TENSOR):
                        self._read_tensor(tensor)
                elif name in (b"body", b"then_branch", b"else_branch"):
                    for inner in _messages(attribute, SUBGRAPH):
                        self._read_graph(inner)

    def _read_tensor(self, tensor: memoryview) -> None:
        for entry in _messages(tensor, EXTERNAL_DATA):
            if _first(entry, 1) == b"location":
                location = PurePosixPath(_first(entry, 2).decode())
                if location.is_absolute() or ".." in location.parts or "\\" in str(location):
                    raise CheckpointError(
                        f"{self.label} names {location}, which is outside its folder"
                    )
                name = str(PurePosixPath(self.name).parent / location)
                self.external_files += [name] * (name not in self.external_files)


def _classes(graph: memoryview) -> list[str | int]:
    """Those that the first output is picked from. An ensemble's members have others."""
    makers = {_first(node, NODE_OUTPUT): node for node in _messages(graph, NODE)}
    value = _first(next(_messages(graph, GRAPH_OUTPUT), memoryview(b"")), NAME)
    while (node := makers.pop(value, None)) is not None:
        for attribute in _messages(node, ATTRIBUTE):
            named = _first(attribute, NAME).startswith(b"classlabels_")
            if named and (classes := list(_values(attribute, STRINGS, (INTS,)))):
                return classes
        value, kind = _first(node, NODE_INPUT), _first(node, OP_TYPE)
        if kind == b"ArrayFeatureExtractor":
            for tensor in _messages(graph, INITIALIZER):
                if _first(tensor, TENSOR_NAME) == value:
                    return list(_values(tensor, TENSOR_STRINGS, TENSOR_INTS))
        if kind not in (b"Cast", b"Identity", b"Reshape"):
            break
    return []


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise ValueError


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if (kind := key & 7) == 0:
            value, at = _varint(message, at)
            yield key >> 3, value
            continue
        size, at = _varint(message, at) if kind == 2 else ({1: 8, 5: 4}.get(kind, -1), at)
        if not 0 <= size <= len(message) - at:
            raise ValueError
        yield key >> 3, message[at : at + size]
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
            for number in [value] if isinstance(value, int) else _packed(value):
                yield number - (number >> 63 << 64)


def _packed(data: memoryview) -> Iterator[int]:
    at = 0
    while at < len(data):
        number, at = _varint(data, at)
        yield number
