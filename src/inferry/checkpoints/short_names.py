"""Which of some models a short or mistyped name stands for. It looks at no file."""

import difflib
import re
from collections.abc import Iterable

from inferry.core.errors import InvalidRequestError

LONGEST_NAME = 200
MOST_SUGGESTIONS = 3
LEAST_LIKENESS = 0.66  # Two letters of six may have changed places.

# Words that only say which edition of a model it is. A short name may leave these out, but no
# others: `qwen3` must not find Qwen3-Embedding.
_EDITION = re.compile(
    r"""instruct | it | chat | latest | hf
    | gguf | mlx | onnx | qat | ud | i1 | \d+bit | [ipt]{0,2}q\d\w* | (b?fp?|int|mxfp)\d+(moe)?
    | [ae]?(\d+x)?\d+(\.\d+)?[mb]  # Sizes, such as 360m and a3b.
    | v\d+(\.\d+)? | \d{4}  # Versions, and dates such as 2507.
    """,
    re.VERBOSE,
)


def choose(name: str, known: Iterable[str]) -> str | None:
    """The one model that the name stands for, or None. It refuses a name that fits several."""
    found = matching(name, known)
    if len(found) > 1:
        raise InvalidRequestError(
            f"{name} could be {_either(found)}; give the whole name", param="model"
        )
    return found[0] if found else None


def matching(name: str, known: Iterable[str]) -> list[str]:
    """Those that have this name, with or without their owner; or else those it is short for."""
    if len(name) > LONGEST_NAME:
        return []
    wanted = name.lower().removesuffix(":latest")
    spellings = {model: _spellings(model) for model in known}
    for spelling in (f"{wanted}:latest", wanted):  # As in Ollama, no tag means the default one.
        exact = [model for model, each in spellings.items() if spelling in each]
        if exact:
            return exact
    if (
        "/" in wanted
    ):  # That names a repository, and may leave out only which of its files is meant.
        return [model for model, each in spellings.items() if each[1].startswith(f"{wanted}:")]
    return [model for model, each in spellings.items() if _is_short_for(wanted, each[2])]


def suggestion(name: str, known: Iterable[str]) -> str:
    """A question that names the likeliest models, or nothing where none is near."""
    known = list(known)
    near = matching(name, known)
    if not near and len(name) <= LONGEST_NAME:
        wanted = "".join(_words(_spellings(name)[-1]))
        likeness = {model: _likeness(wanted, _words(_spellings(model)[-1])) for model in known}
        near = [model for model in known if likeness[model] >= LEAST_LIKENESS]
        near = sorted(near, key=lambda model: -likeness[model])[:MOST_SUGGESTIONS]
    near = [model for model in near if model != name]
    return f"Did you mean {_either(near)}?" if near else ""


def _spellings(model: str) -> tuple[str, str, str]:
    """In lower case: the whole source, that without its store, and that without its owner."""
    whole = model.lower()
    stored = whole.rpartition("://")[2]
    return whole, stored, re.split(r"[/\\]", stored)[-1]


def _words(name: str) -> list[str]:
    """A dot parts no words, since Llama 3 is not Llama 3.2."""
    return [word for word in re.split(r"[-:@ ]|\.gguf$", name.replace("_", "")) if word]


def _is_short_for(short: str, own: str) -> bool:
    """Whether it spells the model's words in order, with any punctuation, but for some editions."""
    rest = "".join(_words(short))
    for place, word in enumerate(_words(own)):
        if rest.startswith(word):
            rest = rest.removeprefix(word)
        elif place == 0 or not _EDITION.fullmatch(word):
            return False
    return bool(short) and not rest


def _likeness(wanted: str, words: list[str]) -> float:
    """From 0 to 1: how like the name is to the likest run of the model's words."""
    best = 0.0
    for start, first in enumerate(words):
        if start > 0 and _EDITION.fullmatch(first):
            continue
        for stop in range(start + 1, len(words) + 1):
            matcher = difflib.SequenceMatcher(None, wanted, "".join(words[start:stop]))
            if matcher.real_quick_ratio() >= LEAST_LIKENESS:
                best = max(best, matcher.ratio())
    return best


def _either(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} or {names[-1]}"
