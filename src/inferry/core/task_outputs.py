"""The outputs of pipeline tasks, as Python programs get them."""

from typing import TYPE_CHECKING, Any

import yaml

from inferry.core import tasks


class _Output(dict[str, Any]):
    """A dict whose keys can also be read as attributes. A subclass declares their types."""

    if not TYPE_CHECKING:  # A type checker would otherwise accept any name.

        def __getattr__(self, name: str) -> Any:
            if name in self:
                return self[name]
            raise AttributeError(f"this {type(self).__name__} has {', '.join(self)}, and no {name}")

        def __setattr__(self, name: str, value: Any) -> None:
            self[name] = value

        def __dir__(self) -> list[str]:
            return [*super().__dir__(), *self]


# PyYAML takes only exact dicts as mappings, unless it is told of others.
for _representer in (yaml.representer.SafeRepresenter, yaml.representer.Representer):
    _representer.add_multi_representer(_Output, _representer.represent_dict)


class Label(_Output):
    """A class of a text, an image or a row.

    A tabular model's label may be a number, and its score is None if it gives no probabilities.
    """

    label: str
    score: float


class LabelScores(_Output):
    """The candidate labels of a text, best first, and their scores."""

    sequence: str
    labels: list[str]
    scores: list[float]


class Entity(_Output):
    """A labelled span of a text.

    With `aggregation_strategy="none"` it is one token, and has `entity` and `index` in place of
    `entity_group`.
    """

    entity_group: str
    entity: str
    index: int
    word: str
    score: float
    start: int
    end: int


class RankedDocument(_Output):
    """A document's place in the input, and its relevance. `text` needs `return_documents`."""

    index: int
    score: float
    text: str

    @property
    def truncated(self) -> bool:
        return bool(self.get("truncated"))


class Answer(_Output):
    """A span of the context that answers the question."""

    answer: str
    score: float
    start: int
    end: int


class Box(_Output):
    """A rectangle, in pixels of the upright image."""

    xmin: int
    ymin: int
    xmax: int
    ymax: int


class Detection(_Output):
    """An object in an image."""

    label: str
    score: float
    box: Box


def typed(output: Any, parameters: tasks.TaskParameters) -> Any:
    """One input's output, with each of its dicts as the task's own class."""
    match parameters:
        case (
            tasks.TextClassification() | tasks.ImageClassification() | tasks.TabularClassification()
        ):
            return [Label(each) for each in output]
        case tasks.ZeroShotClassification():
            return LabelScores(output)
        case tasks.TokenClassification():
            return [Entity(each) for each in output]
        case tasks.TextRanking():
            return [RankedDocument(each) for each in output]
        case tasks.QuestionAnswering():
            return [Answer(each) for each in output]
        case tasks.ObjectDetection():
            return [Detection(each, box=Box(each["box"])) for each in output]
    return output
