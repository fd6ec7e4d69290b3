"""Variants of a tokenizer that share its vocabulary and merges, which can take 80 MB."""

import json
from typing import Any, NamedTuple

import tokenizers

Json = dict[str, Any]
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Parts(NamedTuple):
    """The small parts of a tokenizer, as tokenizer.json has them. They are the caller's to edit."""

    normalizers: list[Json]
    pre_tokenizers: list[Json]
    added_tokens: dict[int, Json]


def describe(tokenizer: tokenizers.Tokenizer) -> Parts:
    added = {
        token: {name: getattr(entry, name) for name in ("content", *TOKEN_FLAGS)}
        for token, entry in sorted(tokenizer.get_added_tokens_decoder().items())
    }
    return Parts(steps_of(tokenizer.normalizer), steps_of(tokenizer.pre_tokenizer), added)


def assemble(parts: Parts, original: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A tokenizer that encodes with these parts, and with the original's model."""
    definition = {
        "normalizer": {"type": "Sequence", "normalizers": parts.normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": parts.pre_tokenizers},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    variant = tokenizers.Tokenizer.from_str(json.dumps(definition))
    variant.model = original.model
    variant.post_processor = original.post_processor
    # Those that the model lacks are numbered in this order, as they were in the original.
    variant.add_tokens([tokenizers.AddedToken(**fields) for fields in parts.added_tokens.values()])
    return variant


def steps_of(part: Any) -> list[Json]:
    """The steps of a normalizer, a pre-tokenizer or a decoder, which may be None."""
    return [] if part is None else _flattened(json.loads(part.__getstate__()))


def _flattened(step: Json) -> list[Json]:
    if step["type"] != "Sequence":
        return [step]
    inner = step.get("normalizers") or step.get("pretokenizers") or step.get("decoders") or []
    return [each for member in inner for each in _flattened(member)]
