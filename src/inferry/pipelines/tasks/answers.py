"""Extractive answers: the span of a context that answers a question."""

from collections.abc import Iterator

import numpy as np

from inferry.backends.encoder import ENDS, STARTS, Item
from inferry.core import checks, tasks
from inferry.core.errors import ContextLengthError
from inferry.pipelines.task import Encoder, Output, Query, Task, best_first, softmax
from inferry.pipelines.texts import Encoded, Places

WINDOW = 384  # As these models are trained.


class QuestionAnswering(Task[tasks.QuestionAnswering]):
    name = "question-answering"
    outputs = (STARTS, ENDS)

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self._texts = self.need_texts()
        names = [each.name for each in encoder.backend.outputs]
        if not set(names) >= set(self.outputs):
            self.refuse(f"it needs {STARTS} and {ENDS}, and the model gives {', '.join(names)}")

    def check(self, parameters: tasks.QuestionAnswering) -> None:
        checks.integer("max_seq_len", parameters.max_seq_len or 1, 1, self._texts.max_length)

    def query(self, given: tasks.Pair, parameters: tasks.QuestionAnswering, name: str) -> Query:
        encoded = self._texts.encode((given.first, given.second), name, offsets=True)
        question, context = encoded.parts
        if not (len(question) and len(context)):
            checks.refuse(
                name, "a question and a context that both have text", (given.first, given.second)
            )
        length = parameters.max_seq_len or min(WINDOW, self._texts.max_length)
        if len(encoded) - len(context) >= length:
            raise ContextLengthError(
                f"the question of {name} has {len(question)} tokens, and leaves no room for its "
                f"context in a window of {length} (max_seq_len)",
                param=name,
            )
        sliding = encoded.windows(1, length, parameters.doc_stride, "doc_stride")
        windows = self._texts.collect(sliding, name)

        def finish(outputs: list[Item]) -> Output:
            starts, ends = _characters(encoded, given.second, parameters.align_to_words)
            scores: dict[tuple[int, int], float] = {}
            no_answer = 1.0
            for window, output in zip(windows, outputs, strict=True):
                rows = np.flatnonzero(np.isin(window, context))
                # The first token stands for "no answer here", and shares the probability.
                first, last = (softmax(output[each][[0, *rows]]) for each in self.outputs)
                no_answer = min(no_answer, float(first[0] * last[0]))
                for start, end, score in _best_spans(first[1:], last[1:], window[rows], parameters):
                    span = (starts[start], ends[end])
                    scores[span] = max(score, scores.get(span, 0))
            if parameters.handle_impossible_answer:
                scores[0, 0] = no_answer
            best = sorted(scores, key=lambda span: -scores[span])[: parameters.top_k]
            return Output(
                [
                    {
                        "score": scores[start, end],
                        "start": start,
                        "end": end,
                        "answer": given.second[start:end],
                    }
                    for start, end in best
                ]
            )

        return Query([encoded.at(window) for window in windows], finish)


def _best_spans(
    first: np.ndarray, last: np.ndarray, places: Places, parameters: tasks.QuestionAnswering
) -> Iterator[tuple[int, int, float]]:
    """More than were asked for, since several may widen to the same words."""
    count, longest = len(places), min(len(places), parameters.max_answer_len)
    ends = np.arange(count)[:, None] + np.arange(longest)
    scores = np.where(ends < count, first[:, None] * last[np.minimum(ends, count - 1)], -1)
    for at in best_first(scores.ravel())[: 2 * parameters.top_k + 10]:
        start, extra = divmod(at, longest)
        if start + extra < count:
            yield int(places[start]), int(places[start + extra]), float(scores[start, extra])


def _characters(
    encoded: Encoded, context: str, whole_words: bool
) -> tuple[dict[int, int], dict[int, int]]:
    """Where an answer starts and ends in the context, if it does so at each place."""
    places, offsets, words = (
        encoded.parts[1].tolist(),
        encoded.encoding.offsets,
        encoded.encoding.word_ids,
    )
    starts: dict[int, int] = {}
    ends: dict[int, int] = {}
    for place in places:
        start, end = offsets[place]
        continues = whole_words and place - 1 in starts and words[place - 1] == words[place]
        starts[place] = starts[place - 1] if continues else end - len(context[start:end].lstrip())
    for place in reversed(places):
        continues = whole_words and place + 1 in ends and words[place + 1] == words[place]
        ends[place] = ends[place + 1] if continues else offsets[place][1]
    return starts, ends
