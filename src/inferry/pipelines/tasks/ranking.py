"""Documents in order of relevance to a query, from a cross-encoder."""

import numpy as np

from inferry.backends.encoder import LOGITS, Item
from inferry.core import tasks
from inferry.pipelines.task import (
    LoadedEncoder,
    PreparedInput,
    Task,
    TaskOutput,
    best_first,
    sigmoid,
)
from inferry.pipelines.texts import EncodedText


class TextRanking(Task[tasks.TextRanking]):
    name = "text-ranking"

    def __init__(self, encoder: LoadedEncoder) -> None:
        super().__init__(encoder)
        self._texts = self.require_texts()
        output = self.require_output(LOGITS, 2, "a cross-encoder's score")
        self.outputs = (output.name,)
        labels = self.require_labels(output)
        if len(labels) != 1:
            self.refuse(f"a cross-encoder gives one score, and it has {len(labels)} labels")

    def prepare(
        self, given: tasks.Ranking, parameters: tasks.TextRanking, name: str
    ) -> PreparedInput:
        most = parameters.max_tokens_per_doc
        truncate = True if most else parameters.truncate
        items = []
        shortened = set()
        long_tokens = 0  # Those of the pairs that are cut, which all had to be tokenized.
        for index, document in enumerate(given.documents):
            encoded = self._texts.encode((given.query, document), f"documents[{index}]")
            fits = len(encoded) <= self._texts.max_length
            if fits and (most is None or len(encoded.parts[1]) <= most):
                items.append(encoded.whole)
                continue
            long_tokens += len(encoded)
            self.encoder.limits.enforce("input_tokens", long_tokens, "documents", "tokens")
            items.append(self._shorten(encoded, index, truncate, most))
            shortened.add(index)

        def finish(outputs: list[Item]) -> TaskOutput:
            scores = sigmoid(np.array([each[self.outputs[0]][0] for each in outputs]))
            order = [
                index
                for index in best_first(scores)
                if scores[index] >= (parameters.threshold or 0)
            ]
            results = []
            for index in order[: parameters.top_n]:
                result: dict[str, object] = {"index": index, "score": float(scores[index])}
                if parameters.return_documents:
                    result["text"] = given.documents[index]
                if index in shortened:
                    result["truncated"] = True
                results.append(result)
            return TaskOutput(results, len(scores) - len(results))

        return PreparedInput(items, finish, documents=len(items))

    def _shorten(
        self, pair: EncodedText, index: int, truncate: bool | None, most: int | None
    ) -> Item:
        """A document may always be cut. The query stays whole unless truncation is on."""
        query, document = pair.truncated_lengths(self._texts.max_length, most)
        whole_query = len(pair.parts[0])
        if query < whole_query and not self._texts.may_truncate(truncate):
            document -= whole_query - query
            query = whole_query
            if document < 1:
                name = f"the query with documents[{index}]"
                self._texts.require_truncation(name, len(pair), truncate)
        return pair.cut(query, document)
