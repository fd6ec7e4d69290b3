"""Labels for tokens, joined into entities."""

from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np

from inferry.backends.encoder import LOGITS, Item
from inferry.core import tasks
from inferry.pipelines.task import Floats, LoadedEncoder, PreparedInput, Task, TaskOutput, softmax
from inferry.pipelines.texts import EncodedText


class Span(NamedTuple):
    """A labelled part of the text: a token, a word or a whole entity."""

    label: str
    score: float
    start: int  # In characters.
    end: int
    position: int  # Its first token's.


class Tokens(NamedTuple):
    """For each token of the whole text, its characters and the index of its word."""

    offsets: list[tuple[int, int]]
    words: list[int | None]  # None for a special token.


class TokenClassification(Task[tasks.TokenClassification]):
    name = "token-classification"
    keeps_encodings = True

    def __init__(self, encoder: LoadedEncoder) -> None:
        super().__init__(encoder)
        self._texts = self.require_texts()
        output = self.require_output(LOGITS, 3, "logits for each token")
        self.outputs = (output.name,)
        self.labels = self.require_labels(output)

    def prepare(
        self, given: str | tasks.Words, parameters: tasks.TokenClassification, name: str
    ) -> PreparedInput:
        parts = given if isinstance(given, str) else given.words
        encoded = self._texts.encode(parts, name, offsets=True)
        sliding = encoded.windows(0, self._texts.max_length, parameters.stride, "stride")
        windows = self._texts.collect(sliding, name)
        strategy = parameters.aggregation_strategy

        def finish(outputs: list[Item]) -> TaskOutput:
            text, tokens = _locate(encoded, parts, parameters.delimiter)
            spans: list[Span] = []
            for window, output in zip(windows, outputs, strict=True):
                scores = softmax(output[self.outputs[0]])
                found = self._label(tokens, window.tolist(), scores, strategy)
                spans += found if strategy == "none" else _join(found)
            kept = [span for span in spans if span.label not in parameters.ignore_labels]
            filtered = len(spans) - len(kept)
            if len(windows) > 1:
                kept = _without_overlaps(kept)
            pieces = encoded.encoding.tokens if strategy == "none" else None
            return TaskOutput([_describe(span, text, pieces) for span in kept], filtered)

        return PreparedInput([encoded.at(window) for window in windows], finish)

    def _label(
        self, tokens: Tokens, positions: list[int], scores: Floats, strategy: str
    ) -> Iterator[Span]:
        """A span for each token of a window; or, by some strategies, one for each word."""
        rows = [row for row, position in enumerate(positions) if tokens.words[position] is not None]
        by_word = strategy not in ("none", "simple")
        for _, group in groupby(rows, lambda row: tokens.words[positions[row]] if by_word else row):
            members = list(group)
            own = scores[members]
            if strategy == "average":
                chosen = own.mean(0)
            elif strategy == "max":
                chosen = own[own.max(1).argmax()]
            else:
                chosen = own[0]
            first, last = positions[members[0]], positions[members[-1]]
            start, end = tokens.offsets[first][0], tokens.offsets[last][1]
            label = str(self.labels[int(chosen.argmax())])
            yield Span(label, float(chosen.max()), start, end, first)


def _locate(encoded: EncodedText, parts: str | list[str], delimiter: str) -> tuple[str, Tokens]:
    """The text that the offsets count in. Words that came split are joined by the delimiter."""
    offsets = encoded.encoding.offsets
    words = encoded.encoding.word_ids
    text = parts if isinstance(parts, str) else delimiter.join(parts)
    if isinstance(parts, list):  # Each word's offsets count from its own start.
        starts = list(accumulate((len(word) + len(delimiter) for word in parts), initial=0))
        shifts = (0 if word is None else starts[word] for word in words)
        offsets = [(start + by, end + by) for (start, end), by in zip(offsets, shifts, strict=True)]
    # SentencePiece counts the space before a word as part of it.
    offsets = [(end - len(text[start:end].lstrip()), end) for start, end in offsets]
    return text, Tokens(offsets, words)


def _join(spans: Iterator[Span]) -> Iterator[Span]:
    """Neighbours of one type make an entity, until a `B-` label begins the next."""
    groups: list[list[Span]] = []
    previous_kind = None
    for span in spans:
        kind = span.label[2:] if span.label.startswith(("B-", "I-")) else span.label
        if span.label.startswith("B-") or kind != previous_kind:
            groups.append([])
        groups[-1].append(span)
        previous_kind = kind
    for members in groups:
        first = members[0]
        score = float(np.mean([span.score for span in members]))
        yield first._replace(label=first.label.split("-", 1)[-1], score=score, end=members[-1].end)


def _without_overlaps(spans: list[Span]) -> list[Span]:
    """Where two windows found overlapping entities, the longer stays, or else the surer."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        if kept and (span.start < kept[-1].end or span.position == kept[-1].position):
            kept[-1] = max(kept[-1], span, key=lambda each: (each.end - each.start, each.score))
        else:
            kept.append(span)
    return kept


def _describe(span: Span, text: str, pieces: list[str] | None) -> dict[str, Any]:
    """A span in transformers' form: an entity's, or a lone token's where there are `pieces`."""
    shared = {"score": span.score, "start": span.start, "end": span.end}
    if pieces is None:
        return {"entity_group": span.label, "word": text[span.start : span.end]} | shared
    return {"entity": span.label, "index": span.position, "word": pieces[span.position]} | shared
