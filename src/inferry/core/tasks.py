"""The pipeline tasks: each one's parameters, and the records that its inputs become."""

from typing import Annotated, Any, Literal

import msgspec

from inferry.core import checks
from inferry.core.chat import ImageInput

Count = Annotated[int, msgspec.Meta(ge=1, le=checks.LARGEST_INT32)]
Overlap = Annotated[int, msgspec.Meta(ge=0, le=checks.LARGEST_INT32)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Scoring = Literal["softmax", "sigmoid", "none"]
Pooling = Literal["mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", "none"]
Cell = bool | int | float | str | None


class Parameters(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A task's parameters, tagged with its name. Unless noted, None leaves one to the model."""


class FeatureExtraction(Parameters, frozen=True, tag="feature-extraction"):
    pooling: Pooling | None = None
    normalize: bool | None = None
    dimensions: Count | None = None
    prompt: str | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True
    truncate: bool | None = None


class TextClassification(Parameters, frozen=True, tag="text-classification"):
    top_k: Count | None = 1  # None gives every label.
    function_to_apply: Scoring | None = None
    truncate: bool | None = None


class TokenClassification(Parameters, frozen=True, tag="token-classification"):
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] = "simple"
    ignore_labels: tuple[str, ...] = ("O",)
    is_split_into_words: bool = False
    delimiter: Annotated[str, msgspec.Meta(max_length=16)] = " "
    stride: Overlap | None = None


class ZeroShotClassification(Parameters, frozen=True, tag="zero-shot-classification"):
    candidate_labels: list[str] | str = []
    hypothesis_template: str = "This example is {}."
    multi_label: bool = False
    truncate: bool | None = None


class TextRanking(Parameters, frozen=True, tag="text-ranking"):
    top_n: Count | None = None
    threshold: Share | None = None
    return_documents: bool = False
    max_tokens_per_doc: Count | None = None  # Each document is cut to this. It implies `truncate`.
    truncate: bool | None = None
    instruction: str | None = None  # What makes a document relevant, for a model that takes one.


class QuestionAnswering(Parameters, frozen=True, tag="question-answering"):
    top_k: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 1
    max_answer_len: Count = 15
    max_seq_len: Count | None = None
    doc_stride: Overlap | None = None
    handle_impossible_answer: bool = False
    align_to_words: bool = True


class ImageClassification(Parameters, frozen=True, tag="image-classification"):
    top_k: Count | None = 5
    function_to_apply: Scoring | None = None


class ObjectDetection(Parameters, frozen=True, tag="object-detection"):
    threshold: Share = 0.5


class TabularClassification(Parameters, frozen=True, tag="tabular-classification"):
    top_k: Count | None = None


class TabularRegression(Parameters, frozen=True, tag="tabular-regression"):
    pass


TaskParameters = (
    FeatureExtraction
    | TextClassification
    | TokenClassification
    | ZeroShotClassification
    | TextRanking
    | QuestionAnswering
    | ImageClassification
    | ObjectDetection
    | TabularClassification
    | TabularRegression
)
TASKS: dict[str, Any] = {kind.__struct_config__.tag: kind for kind in TaskParameters.__args__}


def task_of(parameters: Parameters) -> str:
    return str(parameters.__struct_config__.tag)


class _Input(msgspec.Struct, frozen=True, tag=True, array_like=True, gc=False):
    pass


class Pair(_Input, frozen=True):
    """Two texts; or a question and its context."""

    first: str
    second: str


class Words(_Input, frozen=True):
    """A text that the caller has split into words."""

    words: list[str]


class TokenIds(_Input, frozen=True):
    tokens: list[int]


class Ranking(_Input, frozen=True):
    """A query, and the documents to order by their relevance to it."""

    query: str
    documents: list[str]


class Picture(_Input, frozen=True):
    image: ImageInput


class Row(_Input, frozen=True):
    """One row of a table."""

    cells: list[Cell] | dict[str, Cell]  # In order, or by column.


Input = str | Pair | Words | TokenIds | Ranking | Picture | Row
