"""Labels for a text, a pair of texts, or a picture."""

from typing import Generic, TypeVar

from inferry.backends.encoder import LOGITS, Item
from inferry.core import tasks
from inferry.pipelines.pictures import Pictures
from inferry.pipelines.task import (
    Encoder,
    Output,
    Query,
    Task,
    best_first,
    finite,
    sigmoid,
    softmax,
)

P = TypeVar("P", tasks.TextClassification, tasks.ImageClassification)
SCORINGS = {"softmax": softmax, "sigmoid": sigmoid, "none": finite}


class _Classification(Task[P], Generic[P]):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        output = self.need_output(LOGITS, 2, "logits for the whole input")
        self.outputs, self.labels = (output.name,), self.need_labels(output)
        problem = encoder.checkpoint.config.get("problem_type")
        independent = problem == "multi_label_classification" or len(self.labels) == 1
        self._scoring = (
            "none" if problem == "regression" else "sigmoid" if independent else "softmax"
        )

    def _query(self, item: Item, parameters: P) -> Query:
        def finish(outputs: list[Item]) -> Output:
            scoring = SCORINGS[parameters.function_to_apply or self._scoring]
            scores = scoring(outputs[0][self.outputs[0]])
            kept = best_first(scores)[: parameters.top_k]
            labels = [{"label": self.labels[at], "score": float(scores[at])} for at in kept]
            return Output(labels, len(scores) - len(kept))

        return Query([item], finish, values=32 * min(len(self.labels), parameters.top_k or 2**31))


class TextClassification(_Classification[tasks.TextClassification]):
    name = "text-classification"

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self._texts = self.need_texts()

    def query(
        self, given: str | tasks.Pair, parameters: tasks.TextClassification, name: str
    ) -> Query:
        parts = given if isinstance(given, str) else (given.first, given.second)
        return self._query(self._texts.item(parts, name, parameters.truncate), parameters)


class ImageClassification(_Classification[tasks.ImageClassification]):
    name = "image-classification"

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self._pictures = Pictures(self)

    def query(
        self, given: tasks.Picture, parameters: tasks.ImageClassification, name: str
    ) -> Query:
        return self._query(self._pictures.item(given.image)[0], parameters)
