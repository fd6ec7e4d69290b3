"""The base class of the pipeline tasks, and the records and arithmetic that they share."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from inferry.backends.encoder import MASK, POSITIONS, TOKEN_TYPES, TOKENS, EncoderBackend, Item
from inferry.checkpoints import kinds
from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import InferryError, UnsupportedModelError
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.results import TensorInfo
from inferry.core.tasks import Parameters
from inferry.pipelines.texts import TextPreprocessor

P = TypeVar("P", bound=Parameters)
Floats = NDArray[np.floating[Any]]
TEXT_INPUTS = {TOKENS, MASK, TOKEN_TYPES, POSITIONS}
USUAL_OUTPUTS = {
    "logits",
    "last_hidden_state",
    "start_logits",
    "token_embeddings",
    "sentence_embedding",
}


class LoadedEncoder(NamedTuple):
    """A loaded model, which all of its tasks share."""

    checkpoint: Checkpoint
    options: ModelOptions
    limits: Limits
    backend: EncoderBackend
    texts: TextPreprocessor | None  # None for a model that reads no text.


class TaskOutput(NamedTuple):
    """What a task gives for one input."""

    value: Any
    filtered: int = 0  # Results that the parameters left out.


class PreparedInput(NamedTuple):
    """One input: the items that the model must see, and what to make of their outputs."""

    items: list[Item]
    finish: Callable[[list[Item]], TaskOutput]
    documents: int = 1
    values: int = 0  # In its output, where they may be many.


class Task(Generic[P]):
    """One task on one model: how an input becomes items, and their outputs become a result.

    Making one refuses a model that does not fit the task. Any thread may then use it.
    """

    name: ClassVar[str]
    outputs: tuple[str, ...]  # The names of the model's outputs that it reads.
    labels: Sequence[str | int] = ()
    keeps_encodings: ClassVar[bool] = False  # Whether it needs each token's offsets to finish.

    def __init__(self, encoder: LoadedEncoder) -> None:
        self.encoder = encoder

    def check(self, parameters: P) -> None:
        """Refuses parameters that do not fit the model."""

    def dimensions(self, parameters: P) -> int:
        """The size of the vectors that it gives, or 0 if it gives none."""
        return 0

    def prepare(self, given: Any, parameters: P, name: str) -> PreparedInput:
        """Checks one input, and turns it into items. `name` is what errors call the input."""
        raise NotImplementedError

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedModelError(
            f"{self.encoder.checkpoint.source} cannot do {self.name}: {reason}", param="model"
        )

    def require_texts(self) -> TextPreprocessor:
        names = [each.name for each in self.encoder.backend.inputs]
        if self.encoder.texts is None or set(names) - TEXT_INPUTS:
            self.refuse(f"its inputs are {', '.join(names)}, and not those of a text")
        return self.encoder.texts

    def require_output(self, name: str, rank: int, meaning: str) -> TensorInfo:
        """The output of that name; or, in an export with other names, the first of that rank."""
        outputs = self.encoder.backend.outputs
        fitting = [each for each in outputs if len(each.shape) == rank]
        has_usual_names = any(each.name in USUAL_OUTPUTS for each in outputs)
        if has_usual_names:
            fitting = [each for each in fitting if each.name == name]
        if not fitting:
            found = ", ".join(f"{each.name} {each.shape}".replace("'", "") for each in outputs)
            self.refuse(f"it needs {meaning}, and the model gives {found}")
        return fitting[0]

    def require_labels(self, output: TensorInfo, spare: tuple[int, ...] = (0,)) -> list[str]:
        """A label for each of the output's columns. One of `spare` is how many may have none."""
        labels = kinds.labels_of(self.encoder.checkpoint)
        width = output.shape[-1]
        if not isinstance(width, int) or width - len(labels) in spare:
            return labels
        if self.encoder.checkpoint.config.get("id2label"):
            self.refuse(f"config.json names {len(labels)} labels, and {output.name} has {width}")
        return [f"LABEL_{index}" for index in range(width - spare[0])]


def finite(values: NDArray[Any]) -> NDArray[np.float64]:
    """The model's values as float64, unless any is infinite or NaN."""
    if not np.isfinite(values).all():
        raise InferryError("the model gave values that are not finite; try --quant f32")
    return values.astype(np.float64)


def softmax(logits: Floats) -> NDArray[np.float64]:
    weights = np.exp(finite(logits) - logits.max(-1, keepdims=True))
    shares: NDArray[np.float64] = weights / weights.sum(-1, keepdims=True)
    return shares


def sigmoid(logits: Floats) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -finite(logits)))


def best_first(scores: Floats) -> list[int]:
    """The indices of the scores, highest first. Equal scores keep their order."""
    order: list[int] = np.argsort(-scores, kind="stable").tolist()
    return order
