"""Objects in a picture, from DETR and its relatives."""

import numpy as np

from inferry.backends.encoder import BOXES, LOGITS, Item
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

CORNERS = ("xmin", "ymin", "xmax", "ymax")
MOST_OBJECTS = {"conditional_detr": 100, "deformable_detr": 100}  # Others give one for each query.


class ObjectDetection(Task[tasks.ObjectDetection]):
    name = "object-detection"
    outputs = (LOGITS, BOXES)

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self._pictures = Pictures(self)
        outputs = {each.name: each for each in encoder.backend.outputs}
        if not outputs.keys() >= set(self.outputs):
            self.refuse(f"it needs {LOGITS} and {BOXES}, and the model gives {', '.join(outputs)}")
        self.labels = self.need_labels(outputs[LOGITS], spare=(1, 0))

    def query(self, given: tasks.Picture, parameters: tasks.ObjectDetection, name: str) -> Query:
        item, size = self._pictures.item(given.image)

        def finish(outputs: list[Item]) -> Output:
            logits, boxes = outputs[0][LOGITS], finite(outputs[0][BOXES])
            if logits.shape[1] > len(self.labels):  # The last class is "no object".
                scores = softmax(logits)[:, :-1]
                found = list(enumerate(scores.argmax(1).tolist()))
            else:
                scores = sigmoid(logits)
                most = MOST_OBJECTS.get(self.encoder.backend.architecture, len(scores))
                found = [divmod(at, scores.shape[1]) for at in best_first(scores.ravel())[:most]]
            centres, halves = boxes[:, :2], boxes[:, 2:] / 2
            corners = (np.hstack([centres - halves, centres + halves]) * (*size, *size)).astype(int)
            objects = [
                {
                    "score": float(scores[query, label]),
                    "label": self.labels[label],
                    "box": dict(zip(CORNERS, corners[query].tolist(), strict=True)),
                }
                for query, label in found
                if scores[query, label] > parameters.threshold
            ]
            return Output(objects, len(found) - len(objects))

        return Query([item], finish)
