"""Labels for a text, a pair of texts, or a picture."""

from typing import Generic, TypeVar

from inferry.backends.encoder import LOGITS, Item
from inferry.core import tasks
from inferry.pipelines.pictures import PicturePreprocessor
from inferry.pipelines.task import (
    LoadedEncoder,
    PreparedInput,
    Task,
    TaskOutput,
    best_first,
    finite,
    sigmoid,
    softmax,
)

P = TypeVar("P", tasks.TextClassification, tasks.ImageClassification)
VALUES_PER_LABEL = 32  # A label with its score takes about as much memory as so many floats.
SCORINGS = {"softmax": softmax, "sigmoid": sigmoid, "none": finite}


class _Classification(Task[P], Generic[P]):
    """Scores the model's labels for one item, whether it came from a text or from a picture."""

    def __init__(self, encoder: LoadedEncoder) -> None:
        super().__init__(encoder)
        output = self.require_output(LOGITS, 2, "logits for the whole input")
        self.outputs = (output.name,)
        self.labels = self.require_labels(output)
        problem = encoder.checkpoint.config.get("problem_type")
        if problem == "regression":
            self._scoring = "none"
        elif problem == "multi_label_classification" or len(self.labels) == 1:
            self._scoring = "sigmoid"
        else:
            self._scoring = "softmax"

    def _prepared(self, item: Item, parameters: P) -> PreparedInput:
        def finish(outputs: list[Item]) -> TaskOutput:
            scoring = SCORINGS[parameters.function_to_apply or self._scoring]
            scores = scoring(outputs[0][self.outputs[0]])
            kept = best_first(scores)[: parameters.top_k]
            labels = [
                {"label": self.labels[index], "score": float(scores[index])} for index in kept
            ]
            return TaskOutput(labels, len(scores) - len(kept))

        count = min(len(self.labels), parameters.top_k or len(self.labels))
        return PreparedInput([item], finish, values=VALUES_PER_LABEL * count)


class TextClassification(_Classification[tasks.TextClassification]):
    name = "text-classification"

    def __init__(self, encoder: LoadedEncoder) -> None:
        super().__init__(encoder)
        self._texts = self.require_texts()

    def prepare(
        self, given: str | tasks.Pair, parameters: tasks.TextClassification, name: str
    ) -> PreparedInput:
        parts = given if isinstance(given, str) else (given.first, given.second)
        return self._prepared(self._texts.item(parts, name, parameters.truncate), parameters)


class ImageClassification(_Classification[tasks.ImageClassification]):
    name = "image-classification"

    def __init__(self, encoder: LoadedEncoder) -> None:
        super().__init__(encoder)
        self._pictures = PicturePreprocessor(self)

    def prepare(
        self, given: tasks.Picture, parameters: tasks.ImageClassification, name: str
    ) -> PreparedInput:
        item, _ = self._pictures.item(given.image)
        return self._prepared(item, parameters)
