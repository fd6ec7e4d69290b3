"""Any labels, from a model of entailment: does the text imply "This example is LABEL."?"""

import re

import numpy as np

from inferry.backends.encoder import LOGITS, Item
from inferry.checkpoints.kinds import entailment_of
from inferry.core import checks, tasks
from inferry.pipelines.task import (
    LoadedEncoder,
    PreparedInput,
    Task,
    TaskOutput,
    best_first,
    softmax,
)

# Where the label goes. str.format would also follow attributes, and pad without bound.
PLACEHOLDER = re.compile(r"\{0?\}")


class ZeroShotClassification(Task[tasks.ZeroShotClassification]):
    name = "zero-shot-classification"

    def __init__(self, encoder: LoadedEncoder) -> None:
        super().__init__(encoder)
        self._texts = self.require_texts()
        output = self.require_output(LOGITS, 2, "logits for the whole input")
        labels = self.require_labels(output)
        self.outputs = (output.name,)
        self.labels = labels
        entailment = entailment_of(labels)
        if entailment is None or len(labels) < 2:
            self.refuse(
                f"it needs the label `entailment` and another, and has {', '.join(labels[:9])}"
            )
        self._sides = [_contradiction_of(labels, entailment), entailment]  # Columns of the logits.

    def check(self, parameters: tasks.ZeroShotClassification) -> None:
        if len(PLACEHOLDER.findall(parameters.hypothesis_template)) != 1:
            checks.refuse(
                "hypothesis_template",
                "text with one {} for the label",
                parameters.hypothesis_template,
            )
        self.encoder.limits.enforce(
            "inputs", len(_candidates(parameters)), "candidate_labels", "labels"
        )

    def prepare(
        self, given: str, parameters: tasks.ZeroShotClassification, name: str
    ) -> PreparedInput:
        if not (candidates := _candidates(parameters)):
            checks.refuse("candidate_labels", "at least one label", parameters.candidate_labels)
        before, after = PLACEHOLDER.split(parameters.hypothesis_template)
        items = []
        tokens = 0
        for label in candidates:
            encoded = self._texts.encode((given, before + label + after), name)
            tokens += len(encoded)
            self.encoder.limits.enforce("input_tokens", tokens, name, "tokens over all labels")
            excess = len(encoded) - self._texts.max_length
            if excess <= 0:
                items.append(encoded.whole)
                continue
            text, hypothesis = map(len, encoded.parts)
            if excess >= text:
                raise self._texts.too_long(
                    "hypothesis_template", hypothesis, "shorten it, or the label"
                )
            self._texts.require_truncation(name, len(encoded), parameters.truncate)
            items.append(encoded.cut(text - excess, hypothesis).whole)

        def finish(outputs: list[Item]) -> TaskOutput:
            logits = np.stack([each[self.outputs[0]][self._sides] for each in outputs])
            if parameters.multi_label or len(candidates) == 1:
                scores = softmax(logits)[:, 1]  # For each label, entailment against contradiction.
            else:
                scores = softmax(logits[:, 1])  # The labels against each other.
            order = best_first(scores)
            labels = [candidates[index] for index in order]
            return TaskOutput(
                {"sequence": given, "labels": labels, "scores": scores[order].tolist()}
            )

        return PreparedInput(items, finish)


def _contradiction_of(labels: list[str], entailment: int) -> int:
    """The index of the label that says so; or else the first or the last, as in transformers."""
    for index, label in enumerate(labels):
        if label.lower().startswith("contra"):
            return index
    return -1 if entailment == 0 else 0


def _candidates(parameters: tasks.ZeroShotClassification) -> list[str]:
    """The labels, from a list or from text with commas."""
    given = parameters.candidate_labels
    if isinstance(given, str):
        return [label.strip() for label in given.split(",") if label.strip()]
    return given
