"""What a task is written against."""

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
from inferry.pipelines.texts import Texts

P = TypeVar("P", bound=Parameters)
Floats = NDArray[np.floating[Any]]
TEXT_INPUTS = {TOKENS, MASK, TOKEN_TYPES, POSITIONS}


class Encoder(NamedTuple):
    """A loaded model, which all of its tasks share."""

    checkpoint: Checkpoint
    options: ModelOptions
    limits: Limits
    backend: EncoderBackend
    texts: Texts | None  # None for a model that reads no text.


class Output(NamedTuple):
    value: Any
    filtered: int = 0  # Results that the parameters left out.


class Query(NamedTuple):
    """One input: the items that the model must see, and what to make of their outputs."""

    items: list[Item]
    finish: Callable[[list[Item]], Output]
    documents: int = 1
    values: int = 0  # In its output, where they may be many.


class Task(Generic[P]):
    """Making one refuses a model that does not fit. Any thread may then use it."""

    name: ClassVar[str]
    outputs: tuple[str, ...]  # Those of the model that it reads.
    labels: Sequence[str | int] = ()

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def check(self, parameters: P) -> None:
        """Refuses parameters that do not fit the model."""

    def dimensions(self, parameters: P) -> int:
        """Of the vectors that it gives, if it gives any."""
        return 0

    def query(self, given: Any, parameters: P, name: str) -> Query:
        """`name` is what errors call the input."""
        raise NotImplementedError

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedModelError(
            f"{self.encoder.checkpoint.source} cannot do {self.name}: {reason}", param="model"
        )

    def need_texts(self) -> Texts:
        names = [each.name for each in self.encoder.backend.inputs]
        if self.encoder.texts is None or set(names) - TEXT_INPUTS:
            self.refuse(f"its inputs are {', '.join(names)}, and not those of a text")
        return self.encoder.texts

    def need_output(self, name: str, rank: int, meaning: str) -> TensorInfo:
        """The output of that name; or, in an export with other names, the first of that rank."""
        outputs = self.encoder.backend.outputs
        known = any(each.name in USUAL_OUTPUTS for each in outputs)
        fit = [
            each for each in outputs if len(each.shape) == rank and (each.name == name or not known)
        ]
        if not fit:
            found = ", ".join(f"{each.name} {each.shape}".replace("'", "") for each in outputs)
            self.refuse(f"it needs {meaning}, and the model gives {found}")
        return fit[0]

    def need_labels(self, output: TensorInfo, spare: tuple[int, ...] = (0,)) -> list[str]:
        """The output may be wider than the labels by one of `spare`."""
        labels, width = kinds.labels_of(self.encoder.checkpoint), output.shape[-1]
        if not isinstance(width, int) or width - len(labels) in spare:
            return labels
        if self.encoder.checkpoint.config.get("id2label"):
            self.refuse(f"config.json names {len(labels)} labels, and {output.name} has {width}")
        return [f"LABEL_{index}" for index in range(width - spare[0])]


USUAL_OUTPUTS = {
    "logits",
    "last_hidden_state",
    "start_logits",
    "token_embeddings",
    "sentence_embedding",
}


def finite(values: NDArray[Any]) -> NDArray[np.float64]:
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
    """Equal scores keep their order."""
    order: list[int] = np.argsort(-scores, kind="stable").tolist()
    return order
