"""Objects in a picture, from DETR and its relatives."""

import numpy as np

from inferry.backends.encoder import BOXES, LOGITS, Item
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

CORNERS = ("xmin", "ymin", "xmax", "ymax")
MOST_OBJECTS = {"conditional_detr": 100, "deformable_detr": 100}  # Others give one for each query.


class ObjectDetection(Task[tasks.ObjectDetection]):
    name = "object-detection"
    outputs = (LOGITS, BOXES)

    def __init__(self, encoder: LoadedEncoder) -> None:
        super().__init__(encoder)
        self._pictures = PicturePreprocessor(self)
        outputs = {each.name: each for each in encoder.backend.outputs}
        if not outputs.keys() >= set(self.outputs):
            self.refuse(f"it needs {LOGITS} and {BOXES}, and the model gives {', '.join(outputs)}")
        self.labels = self.require_labels(outputs[LOGITS], spare=(1, 0))

    def prepare(
        self, given: tasks.Picture, parameters: tasks.ObjectDetection, name: str
    ) -> PreparedInput:
        item, (width, height) = self._pictures.item(given.image)

        def finish(outputs: list[Item]) -> TaskOutput:
            logits = outputs[0][LOGITS]
            boxes = finite(outputs[0][BOXES])  # Centre, width and height, as shares of the picture.
            if logits.shape[1] > len(self.labels):  # The last class is "no object".
                scores = softmax(logits)[:, :-1]
                found = list(enumerate(scores.argmax(1).tolist()))
            else:  # Each label has a score of its own, so one query may give several objects.
                scores = sigmoid(logits)
                most = MOST_OBJECTS.get(self.encoder.backend.architecture, len(scores))
                found = [
                    divmod(index, scores.shape[1]) for index in best_first(scores.ravel())[:most]
                ]
            centres, halves = boxes[:, :2], boxes[:, 2:] / 2
            shares = np.hstack([centres - halves, centres + halves])
            corners = (shares * (width, height, width, height)).astype(int)
            objects = [
                {
                    "score": float(scores[query, label]),
                    "label": self.labels[label],
                    "box": dict(zip(CORNERS, corners[query].tolist(), strict=True)),
                }
                for query, label in found
                if scores[query, label] > parameters.threshold
            ]
            return TaskOutput(objects, len(found) - len(objects))

        return PreparedInput([item], finish)
