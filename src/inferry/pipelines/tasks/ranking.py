"""Documents in order of relevance to a query, from a cross-encoder."""

import numpy as np

from inferry.backends.encoder import LOGITS, Item
from inferry.core import tasks
from inferry.pipelines.task import Encoder, Output, Query, Task, best_first, sigmoid


class TextRanking(Task[tasks.TextRanking]):
    name = "text-ranking"

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self._texts = self.need_texts()
        output = self.need_output(LOGITS, 2, "a cross-encoder's score")
        self.outputs = (output.name,)
        if len(labels := self.need_labels(output)) != 1:
            self.refuse(f"a cross-encoder gives one score, and it has {len(labels)} labels")

    def query(self, given: tasks.Ranking, parameters: tasks.TextRanking, name: str) -> Query:
        items, shortened, tokens = [], set(), 0
        for index, document in enumerate(given.documents):
            encoded = self._texts.encode((given.query, document), f"documents[{index}]")
            if len(encoded) <= self._texts.max_length:
                items.append(encoded.whole)
                continue
            self.encoder.limits.enforce(
                "input_tokens", tokens := tokens + len(encoded), "documents", "tokens"
            )
            query, rest = encoded.shares(self._texts.max_length)
            whole = len(encoded.parts[0])
            if query < whole and not self._texts.may_cut(parameters.truncate):
                query, rest = whole, query + rest - whole
                if rest < 1:
                    self._texts.allow_cut(f"the query with documents[{index}]", len(encoded), False)
            shortened.add(index)
            items.append(encoded.cut(query, rest))

        def finish(outputs: list[Item]) -> Output:
            scores = sigmoid(np.array([each[self.outputs[0]][0] for each in outputs]))
            order = [at for at in best_first(scores) if scores[at] >= (parameters.threshold or 0)]
            results = [
                {"index": at, "score": float(scores[at])}
                | ({"text": given.documents[at]} if parameters.return_documents else {})
                | ({"truncated": True} if at in shortened else {})
                for at in order[: parameters.top_n]
            ]
            return Output(results, len(scores) - len(results))

        return Query(items, finish, documents=len(items))
