"""Extractive answers: the span of a context that answers a question."""

from collections.abc import Iterator

import numpy as np

from inferry.backends.encoder import ENDS, STARTS, Item
from inferry.core import checks, tasks
from inferry.core.errors import ContextLengthError
from inferry.pipelines.task import (
    Floats,
    LoadedEncoder,
    PreparedInput,
    Task,
    TaskOutput,
    best_first,
    softmax,
)
from inferry.pipelines.texts import EncodedText, Positions

WINDOW = 384  # As these models are trained.


class QuestionAnswering(Task[tasks.QuestionAnswering]):
    name = "question-answering"
    keeps_encodings = True
    outputs = (STARTS, ENDS)

    def __init__(self, encoder: LoadedEncoder) -> None:
        super().__init__(encoder)
        self._texts = self.require_texts()
        names = [each.name for each in encoder.backend.outputs]
        if not set(names) >= set(self.outputs):
            self.refuse(f"it needs {STARTS} and {ENDS}, and the model gives {', '.join(names)}")

    def check(self, parameters: tasks.QuestionAnswering) -> None:
        checks.integer("max_seq_len", parameters.max_seq_len or 1, 1, self._texts.max_length)

    def prepare(
        self, given: tasks.Pair, parameters: tasks.QuestionAnswering, name: str
    ) -> PreparedInput:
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

        def finish(outputs: list[Item]) -> TaskOutput:
            scores = _score_answers(encoded, given.second, windows, outputs, parameters)
            best = sorted(scores, key=lambda span: -scores[span])[: parameters.top_k]
            answers = [
                {
                    "score": scores[start, end],
                    "start": start,
                    "end": end,
                    "answer": given.second[start:end],
                }
                for start, end in best
            ]
            return TaskOutput(answers)

        return PreparedInput([encoded.at(window) for window in windows], finish)


def _score_answers(
    encoded: EncodedText,
    context: str,
    windows: list[Positions],
    outputs: list[Item],
    parameters: tasks.QuestionAnswering,
) -> dict[tuple[int, int], float]:
    """The likely answers by their span of characters, each with its best score in any window."""
    starts, ends = _characters(encoded, context, parameters.align_to_words)
    scores: dict[tuple[int, int], float] = {}
    no_answer = 1.0
    for window, output in zip(windows, outputs, strict=True):
        rows = np.flatnonzero(np.isin(window, encoded.parts[1]))
        # The first token stands for "no answer here", and shares the probability.
        start_scores = softmax(output[STARTS][[0, *rows]])
        end_scores = softmax(output[ENDS][[0, *rows]])
        no_answer = min(no_answer, float(start_scores[0] * end_scores[0]))
        spans = _best_spans(start_scores[1:], end_scores[1:], window[rows], parameters)
        for first, last, score in spans:
            span = (starts[first], ends[last])
            scores[span] = max(score, scores.get(span, 0))
    if parameters.handle_impossible_answer:
        scores[0, 0] = no_answer
    return scores


def _best_spans(
    start_scores: Floats,
    end_scores: Floats,
    positions: Positions,
    parameters: tasks.QuestionAnswering,
) -> Iterator[tuple[int, int, float]]:
    """The first position, last position and score of each of a window's best answers.

    It gives more than were asked for, since several may widen to the same words.
    """
    count = len(positions)
    longest = min(count, parameters.max_answer_len)
    # Row `start` and column `extra` stand for the answer from `start` to `start + extra`.
    ends = np.arange(count)[:, None] + np.arange(longest)
    products = start_scores[:, None] * end_scores[np.minimum(ends, count - 1)]
    scores = np.where(ends < count, products, -1)
    for index in best_first(scores.ravel())[: 2 * parameters.top_k + 10]:
        start, extra = divmod(index, longest)
        if start + extra < count:
            yield int(positions[start]), int(positions[start + extra]), float(scores[start, extra])


def _characters(
    encoded: EncodedText, context: str, whole_words: bool
) -> tuple[dict[int, int], dict[int, int]]:
    """For each token, the character where an answer that starts there starts, and likewise ends."""
    positions = encoded.parts[1].tolist()
    offsets = encoded.encoding.offsets
    words = encoded.encoding.word_ids
    starts: dict[int, int] = {}
    ends: dict[int, int] = {}
    for position in positions:
        start, end = offsets[position]
        continues = (
            whole_words and position - 1 in starts and words[position - 1] == words[position]
        )
        if continues:
            starts[position] = starts[position - 1]
        else:  # A token's offsets may take in the space before it.
            starts[position] = end - len(context[start:end].lstrip())
    for position in reversed(positions):
        continues = whole_words and position + 1 in ends and words[position + 1] == words[position]
        ends[position] = ends[position + 1] if continues else offsets[position][1]
    return starts, ends
