"""Predictions for rows of a table, from ONNX files such as scikit-learn's exports."""

import math
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from inferry.backends.encoder import TOKENS, Item
from inferry.core import checks, tasks
from inferry.core.errors import InvalidRequestError
from inferry.core.results import TensorInfo
from inferry.pipelines.task import LoadedEncoder, PreparedInput, Task, TaskOutput, best_first

P = TypeVar("P", tasks.TabularClassification, tasks.TabularRegression)


class _Tabular(Task[P], Generic[P]):
    """Turns a row into an item.

    The model has one input for the whole row, or one for each column or group of columns.
    """

    def __init__(self, encoder: LoadedEncoder) -> None:
        super().__init__(encoder)
        inputs = encoder.backend.inputs
        self._inputs = inputs
        if any(each.name == TOKENS or len(each.shape) > 2 for each in inputs):
            self.refuse(f"its inputs are {', '.join(each.name for each in inputs)}, and not a row")
        self._widths = [each.shape[1] if len(each.shape) == 2 else 1 for each in inputs]
        if len(inputs) > 1 and not all(isinstance(width, int) for width in self._widths):
            self.refuse("it has several inputs, and not all of them say how wide they are")
        self._is_classifier = not encoder.backend.outputs[0].type.startswith("float")

    def _in_column_order(self, cells: dict[str, tasks.Cell], name: str) -> list[tasks.Cell]:
        if set(self._widths) != {1}:
            checks.refuse(name, "a list, since the model does not name its columns", cells)
        columns = [each.name for each in self._inputs]
        for column in columns:
            if column not in cells:
                raise InvalidRequestError(f"{name} lacks the column {column}", param=name)
        for column in cells:
            checks.one_of(f"a column of {name}", column, columns)
        return [cells[column] for column in columns]

    def _item(self, row: tasks.Row, name: str) -> Item:
        cells = self._in_column_order(row.cells, name) if isinstance(row.cells, dict) else row.cells
        widths = [width if isinstance(width, int) else max(1, len(cells)) for width in self._widths]
        if len(cells) != sum(widths):
            raise InvalidRequestError(
                f"{name} has {len(cells)} values, and the model takes {sum(widths)}", param=name
            )
        item = {}
        start = 0
        for tensor, width in zip(self._inputs, widths, strict=True):
            values = _convert(cells[start : start + width], tensor, name)
            # An input with only the batch's dimension takes a bare value.
            item[tensor.name] = values.reshape((width,) if len(tensor.shape) == 2 else ())
            start += width
        return item


def _convert(cells: list[tasks.Cell], tensor: TensorInfo, name: str) -> NDArray[Any]:
    """Cells as an array of the tensor's type. A missing float is NaN, for the model's imputer."""
    if tensor.type == "string":
        return np.array(checks.record(f"{name}.{tensor.name}", cells, list[str]), object)
    if tensor.type == "bool":
        return np.array(checks.record(f"{name}.{tensor.name}", cells, list[bool]))
    if not tensor.type.startswith("float"):
        bounds = np.iinfo(tensor.type)
        whole = (
            int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in cells
        )
        return np.array(
            [checks.integer(name, cell, bounds.min, bounds.max) for cell in whole], tensor.type
        )
    largest = float(np.finfo(tensor.type).max)
    for cell in cells:
        if isinstance(cell, str) or abs(cell or 0) > largest:
            checks.refuse(name, f"numbers that fit {tensor.type}, or null", cell)
    return np.array([math.nan if cell is None else cell for cell in cells], tensor.type)


def _numbers(values: NDArray[Any], name: str) -> NDArray[np.float64]:
    if not np.isfinite(values).all():
        raise InvalidRequestError(
            f"the model's result for {name} is not a number; is a value missing?", param=name
        )
    return values.astype(np.float64).ravel()


class TabularClassification(_Tabular[tasks.TabularClassification]):
    name = "tabular-classification"

    def __init__(self, encoder: LoadedEncoder) -> None:
        super().__init__(encoder)
        outputs = encoder.backend.outputs
        if not self._is_classifier or len(outputs) < 2 or outputs[0].shape[1:] not in ([], [1]):
            names = ", ".join(each.name for each in outputs)
            self.refuse(f"it needs a label and scores, and the model gives {names}")
        self.outputs = (outputs[0].name, outputs[1].name)
        self.labels = encoder.backend.labels

    def prepare(
        self, given: tasks.Row, parameters: tasks.TabularClassification, name: str
    ) -> PreparedInput:
        def finish(outputs: list[Item]) -> TaskOutput:
            predicted = np.asarray(outputs[0][self.outputs[0]]).item()
            scores = _numbers(outputs[0][self.outputs[1]], name)
            # Margins and distances do not say which label they belong to.
            are_probabilities = scores.min() >= 0 and math.isclose(scores.sum(), 1, abs_tol=1e-3)
            if not (
                are_probabilities and len(scores) == len(self.labels) and predicted in self.labels
            ):
                return TaskOutput([{"label": predicted, "score": None}])
            # A model's own prediction need not be its highest score, as with an SVM.
            order = sorted(best_first(scores), key=lambda index: self.labels[index] != predicted)
            kept = [
                {"label": self.labels[index], "score": float(scores[index])}
                for index in order[: parameters.top_k]
            ]
            return TaskOutput(kept, len(scores) - len(kept))

        return PreparedInput([self._item(given, name)], finish)


class TabularRegression(_Tabular[tasks.TabularRegression]):
    name = "tabular-regression"

    def __init__(self, encoder: LoadedEncoder) -> None:
        super().__init__(encoder)
        output = encoder.backend.outputs[0]
        if self._is_classifier:
            self.refuse(f"its output {output.name} is a label, and not a number")
        self.outputs = (output.name,)

    def prepare(
        self, given: tasks.Row, parameters: tasks.TabularRegression, name: str
    ) -> PreparedInput:
        def finish(outputs: list[Item]) -> TaskOutput:
            targets = _numbers(np.asarray(outputs[0][self.outputs[0]]), name).tolist()
            return TaskOutput(targets[0] if len(targets) == 1 else targets)

        return PreparedInput([self._item(given, name)], finish)
