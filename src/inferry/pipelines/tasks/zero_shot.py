"""Any labels, from a model of entailment: does the text imply "This example is LABEL."?"""

import re

import numpy as np

from inferry.backends.encoder import LOGITS, Item
from inferry.checkpoints.kinds import entailment_of
from inferry.core import checks, tasks
from inferry.pipelines.task import Encoder, Output, Query, Task, best_first, softmax

SLOT = re.compile(r"\{0?\}")  # str.format would also follow attributes, and pad without bound.


class ZeroShotClassification(Task[tasks.ZeroShotClassification]):
    name = "zero-shot-classification"

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self._texts = self.need_texts()
        output = self.need_output(LOGITS, 2, "logits for the whole input")
        self.outputs, self.labels = (output.name,), (labels := self.need_labels(output))
        entailment = entailment_of(labels)
        if entailment is None or len(labels) < 2:
            self.refuse(
                f"it needs the label `entailment` and another, and has {', '.join(labels[:9])}"
            )
        named = (at for at, label in enumerate(labels) if label.lower().startswith("contra"))
        self._sides = [next(named, 0 if entailment else -1), entailment]

    def check(self, parameters: tasks.ZeroShotClassification) -> None:
        if len(SLOT.findall(parameters.hypothesis_template)) != 1:
            checks.refuse(
                "hypothesis_template",
                "text with one {} for the label",
                parameters.hypothesis_template,
            )
        self.encoder.limits.enforce(
            "inputs", len(_candidates(parameters)), "candidate_labels", "labels"
        )

    def query(self, given: str, parameters: tasks.ZeroShotClassification, name: str) -> Query:
        if not (candidates := _candidates(parameters)):
            checks.refuse("candidate_labels", "at least one label", parameters.candidate_labels)
        before, after = SLOT.split(parameters.hypothesis_template)
        items, tokens = [], 0
        for label in candidates:
            encoded = self._texts.encode((given, before + label + after), name)
            self.encoder.limits.enforce(
                "input_tokens", tokens := tokens + len(encoded), name, "tokens over all labels"
            )
            if (excess := len(encoded) - self._texts.max_length) <= 0:
                items.append(encoded.whole)
                continue
            text, hypothesis = map(len, encoded.parts)
            if excess >= text:
                raise self._texts.too_long(
                    "hypothesis_template", hypothesis, "shorten it, or the label"
                )
            self._texts.allow_cut(name, len(encoded), parameters.truncate)
            items.append(encoded.cut(text - excess, hypothesis))

        def finish(outputs: list[Item]) -> Output:
            logits = np.stack([each[self.outputs[0]][self._sides] for each in outputs])
            alone = parameters.multi_label or len(candidates) == 1
            scores = softmax(logits)[:, 1] if alone else softmax(logits[:, 1])
            order = best_first(scores)
            labels = [candidates[at] for at in order]
            return Output({"sequence": given, "labels": labels, "scores": scores[order].tolist()})

        return Query(items, finish)


def _candidates(parameters: tasks.ZeroShotClassification) -> list[str]:
    given = parameters.candidate_labels
    return list(filter(None, map(str.strip, given.split(",")))) if isinstance(given, str) else given
