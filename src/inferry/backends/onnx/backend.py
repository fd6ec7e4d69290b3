"""The ONNX backend: padded batches, in the shapes that the file and its provider allow."""

import functools
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from inferry.backends.encoder import ENDS, MASK, POSITIONS, STARTS, TOKENS, Item
from inferry.backends.onnx.sessions import CPU, Sessions, choose_providers
from inferry.backends.padding import collate, split
from inferry.checkpoints import kinds
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.onnx_file import OnnxFile
from inferry.core.errors import CheckpointError, InvalidRequestError
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import AS_STORED, ModelOptions
from inferry.core.results import Cost, TensorInfo

if TYPE_CHECKING:
    from PIL.Image import Image

    from inferry.media.preprocessing import Preprocessor

TYPES = {"float": "float32", "double": "float64"}


class OnnxBackend:
    """An `EncoderBackend` that runs one ONNX file."""

    instruction_set = ""
    working_bytes = 256 * 2**20
    pads = True
    batch_size = 1024

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions, limits: Limits) -> None:
        self._checkpoint = checkpoint
        self._buckets = options.onnx_buckets
        self._file = OnnxFile(checkpoint, options)
        self._providers = choose_providers(options)
        size = self._file.size
        for name in self._file.external_files:
            if not checkpoint.has(name):
                raise CheckpointError(f"{self._file.label} needs {name}, which is missing")
            size += (checkpoint.folder / name).stat().st_size
        self._most_sessions = self._buckets.cached_shapes if self._buckets else 1
        self.weight_bytes = size * self._most_sessions  # Each session has its own copy.
        self.architecture = str(checkpoint.config.get("model_type", "onnx"))
        self.precision = AS_STORED
        first_provider = next(iter(self._providers))
        self.device = "cpu" if first_provider == CPU else first_provider
        self.labels = self._file.classes
        self._pad_token = kinds.pad_token_of(checkpoint)

    def load(self, threads: int, on_progress: Callable[[Progress], None]) -> None:
        self._sessions = Sessions(self._file, self._providers, threads, self._most_sessions)
        session = self._sessions.get({})
        self._declared = {each.name: each.shape for each in session.get_inputs()}
        self.inputs = [self._describe(each) for each in session.get_inputs()]
        self.outputs = [self._describe(each) for each in session.get_outputs()]
        if not self.inputs or not all(each.shape for each in self.inputs):
            raise CheckpointError(f"{self._file.label} has no inputs with a batch dimension")
        # The sizes that batches are padded to. An empty list allows any.
        buckets = self._buckets
        shape = self._declared.get(TOKENS, self.inputs[0].shape)
        self._batches = _sizes(shape[0], buckets.batches if buckets else [])
        self._lengths: list[int] = []
        if TOKENS in self._declared and MASK in self._declared and len(shape) == 2:
            self._lengths = _sizes(shape[1], buckets.lengths if buckets else [])
        self.max_length = max(self._lengths) if self._lengths else None

    def _describe(self, tensor: Any) -> TensorInfo:
        kind = tensor.type.removeprefix("tensor(").removesuffix(")")
        shape = [size if isinstance(size, int) else size or "any" for size in tensor.shape]
        by_token = len(shape) == 3 or tensor.name in (STARTS, ENDS, *self._declared)
        if TOKENS in self._declared and by_token and len(shape) > 1:
            shape[1] = "tokens"
        return TensorInfo(tensor.name, TYPES.get(kind, kind), shape)

    @functools.cached_property
    def _preprocessor(self) -> "Preprocessor":
        from inferry.media.preprocessing import Preprocessor  # Slow to import.

        return Preprocessor.of(self._checkpoint.read_json(kinds.PREPROCESSOR, dict[str, Any]))

    def picture(self, image: "Image") -> Item:
        pixels = self._preprocessor.apply(image)
        item: Item = {}
        for name, shape in self._declared.items():
            if len(shape) == 4:
                item[name] = pixels
            else:  # DETR's mask, in whichever size the export fixed.
                sides = zip(shape[1:], pixels.shape[1:], strict=False)
                mask_shape = [size if isinstance(size, int) else side for size, side in sides]
                item[name] = np.ones(mask_shape, np.int64)
        return item

    def run(self, items: Sequence[Item], outputs: Sequence[str]) -> list[Item]:
        groups = [items]
        if TOKENS in self._declared and MASK not in self._declared:
            # The model would see padding, so only texts of one length run together.
            groups = [list(alike) for _, alike in groupby(items, lambda item: len(item[TOKENS]))]
        most = max(self._batches) if self._batches else len(items)
        results = []
        for group in groups:
            for start in range(0, len(group), most):
                results += self._run(group[start : start + most], outputs)
        return results

    def _run(self, items: Sequence[Item], outputs: Sequence[str]) -> list[Item]:
        rows = _bucket(self._batches, len(items))
        length = _bucket(self._lengths, max(len(item.get(TOKENS, ())) for item in items))
        batch = collate(items, self._pad_token, rows, length)
        if POSITIONS in self._declared and TOKENS in batch:
            batch[POSITIONS] = np.indices(batch[TOKENS].shape)[1]
        feed = {}
        for tensor in self.inputs:
            dtype = object if tensor.type == "string" else tensor.type
            feed[tensor.name] = batch[tensor.name].astype(dtype, copy=False)
        session = self._sessions.get(self._named_sizes(feed) if self._buckets else {})
        try:
            values = session.run(list(outputs), feed)
        except MemoryError:
            raise
        except Exception as error:  # Its errors share no base class.
            raise InvalidRequestError(f"ONNX Runtime refused the input: {error}") from None
        arrays = {name: self._as_array(value) for name, value in zip(outputs, values, strict=True)}
        return split(arrays, items, self.outputs)

    def _named_sizes(self, feed: Item) -> dict[str, int]:
        """This batch's size in each dimension that the file names and leaves open."""
        sizes = {}
        for name, shape in self._declared.items():
            for dimension, size in zip(shape, feed[name].shape, strict=False):
                if isinstance(dimension, str):
                    sizes[dimension] = size
        return sizes

    def _as_array(self, value: Any) -> NDArray[Any]:
        if isinstance(value, list):  # scikit-learn's probabilities, as a map for each row.
            return np.array([[row[label] for label in self.labels or row] for row in value])
        array: NDArray[Any] = value.astype(np.float32) if value.dtype == np.float16 else value
        return array

    def use_threads(self, threads: int) -> None:
        """A session keeps the threads that it was made with. They sleep between runs."""

    def trim(self) -> None:
        """Its arena stays until the worker exits."""

    def take_profile(self) -> dict[str, Cost]:
        return {}


def _sizes(declared: int | str | None, buckets: list[int]) -> list[int]:
    """A size that the file fixes is the only bucket."""
    return [declared] if isinstance(declared, int) else buckets


def _bucket(sizes: Sequence[int], size: int) -> int:
    """The least of the sizes that holds `size`."""
    return min(each for each in sizes if each >= size) if sizes else size
