"""Documents in order of relevance to a query, from a cross-encoder or a language model."""

from itertools import pairwise

import numpy as np

from inferry.backends.encoder import LOGITS, TOKENS, Item
from inferry.checkpoints import kinds, rerankers
from inferry.core import tasks
from inferry.core.errors import InvalidRequestError
from inferry.pipelines.task import (
    LoadedEncoder,
    PreparedInput,
    Task,
    TaskOutput,
    best_first,
    sigmoid,
)
from inferry.pipelines.texts import EncodedText
from inferry.pipelines.verdicts import VerdictPrompt

# Each window repeats the query. With less of a window than this for the document, the windows
# would be many, and each would show too little of it.
LEAST_DOCUMENT_SHARE = 1 / 8


class TextRanking(Task[tasks.TextRanking]):
    """A document that is too long for the model has the score of its best window."""

    name = "text-ranking"

    def __init__(self, encoder: LoadedEncoder) -> None:
        super().__init__(encoder)
        self._texts = self.require_texts()
        output = self.require_output(LOGITS, 2, "a cross-encoder's score")
        self.outputs = (output.name,)
        labels = self.require_labels(output)
        if len(labels) != 1:
            self.refuse(f"a cross-encoder gives one score, and it has {len(labels)} labels")
        self._prompt = None
        if kinds.head_of(encoder.checkpoint) == "verdict":
            template = rerankers.template_of(encoder.checkpoint)
            if template is None:
                self.refuse("its prompt is not Qwen3-Reranker's")
            instruction = rerankers.default_instruction(encoder.checkpoint)
            self._prompt = VerdictPrompt(self._texts, template, instruction)

    def check(self, parameters: tasks.TextRanking) -> None:
        if parameters.instruction and not (self._prompt and self._prompt.takes_instruction):
            raise InvalidRequestError("this model takes no instruction", param="instruction")

    def prepare(
        self, given: tasks.Ranking, parameters: tasks.TextRanking, name: str
    ) -> PreparedInput:
        items: list[Item] = []
        bounds = [0]  # Where each document's items begin, and where the last one's end.
        shortened = set()
        tokens = 0
        for index, document in enumerate(given.documents):
            label = f"documents[{index}]"
            if self._prompt:
                whole = self._prompt.encode(parameters.instruction, given.query, document, label)
            else:
                whole = self._texts.encode((given.query, document), label)
            pair = self._shorten(whole, parameters, label)
            if len(pair) < len(whole):
                shortened.add(index)
            windows = self._windows(pair, label)
            items += windows
            bounds.append(len(items))
            # What is cut off counts too, since it had to be tokenized.
            tokens += max(len(whole), sum(len(each[TOKENS]) for each in windows))
            self.encoder.limits.enforce("input_tokens", tokens, "documents", "tokens or more")

        def finish(outputs: list[Item]) -> TaskOutput:
            by_window = sigmoid(np.array([each[self.outputs[0]][0] for each in outputs]))
            scores = np.array([by_window[start:end].max() for start, end in pairwise(bounds)])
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

        return PreparedInput(items, finish, documents=len(given.documents))

    def _shorten(self, pair: EncodedText, parameters: tasks.TextRanking, name: str) -> EncodedText:
        """Cuts what no window will see. The query stays whole unless truncation is on."""
        length = self._texts.max_length
        most = parameters.max_tokens_per_doc
        if len(pair) <= length and most is None:
            return pair
        truncate = True if most else parameters.truncate
        query, document = map(len, pair.parts)
        fixed_tokens = len(pair) - query - document
        document = min(document, most or document)
        if self._texts.may_truncate(truncate):
            query, _ = pair.truncated_lengths(length, most)
        room = length - fixed_tokens - query
        if room < min(1, document):
            if self._texts.may_truncate(truncate):
                raise self._texts.too_long(name, len(pair), "its prompt leaves the texts no room")
            self._texts.require_truncation(f"the query with {name}", len(pair), truncate)
        if room < length * LEAST_DOCUMENT_SHARE:
            document = min(document, room)
        return pair.cut(query, document)

    def _windows(self, pair: EncodedText, name: str) -> list[Item]:
        length = self._texts.max_length
        if len(pair) <= length:
            return [pair.whole]
        windows = self._texts.collect(pair.windows(1, length, None, name), name)
        return [pair.at(positions) for positions in windows]
