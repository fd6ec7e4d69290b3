"""Short names for the models on this machine.

What these functions say shows which models the user has, so it is never for a server's clients.
They import the stores only when they must look, which keeps a start with a whole name quick.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from inferry.checkpoints import short_names
from inferry.core.errors import DownloadError, InferryError, ModelNotFoundError
from inferry.core.options import DEFAULT_MODEL, IN_MEMORY, ModelOptions

# The hub's oldest models have names with no owner, and no new ones are given out.
_OWNERLESS_ON_THE_HUB = re.compile(
    r"(distil)?gpt2(-\w+)?|openai-gpt|ctrl|transfo-xl-wt103|t5-(small|base|large|3b|11b)|xlm-[\w-]+"
    r"|(bert|distilbert|roberta|distilroberta|albert|camembert|xlnet)-x*(base|large)[\w-]*"
)


def resolved(options: ModelOptions) -> ModelOptions:
    """The options, with whole names for the model and its draft model."""
    draft = resolve(options.draft_source) if options.draft_source else options.draft
    return msgspec.structs.replace(options, source=resolve(options.source), draft=draft)


def resolve(source: str) -> str:
    """The whole name of a source that `locate` gave. One that fits no model stays as it is."""
    if "://" in source:
        return _usual_spelling(source)
    if not _may_be_short(source):
        return source
    from inferry.checkpoints import hub_cache

    repository = re.split("[@:]", source)[0]
    if repository in hub_cache.repositories() or _OWNERLESS_ON_THE_HUB.fullmatch(repository):
        return source
    found = short_names.choose(source, _local_sources())
    return found or short_names.choose(source, [DEFAULT_MODEL]) or source


def hint(source: str, error: InferryError) -> str:
    """What to add to the error of a load, if its name may have been mistyped."""
    if error.param == "draft" or Path(source).is_absolute():
        return ""
    is_offline = isinstance(error, DownloadError) and _may_be_short(source)
    if not (isinstance(error, ModelNotFoundError) or is_offline):
        return ""
    question = suggestion(source)
    return f". {question}" if question else ""


def suggestion(source: str) -> str:
    return short_names.suggestion(source, dict.fromkeys([*_local_sources(), DEFAULT_MODEL]))


@contextlib.contextmanager
def suggesting(source: str) -> Iterator[None]:
    """Adds the `hint` to an error from within the block."""
    try:
        yield
    except InferryError as error:
        error.args = (f"{error}{hint(source, error)}",)
        raise


def _may_be_short(source: str) -> bool:
    return not ("/" in source or Path(source).is_absolute() or source.startswith(IN_MEMORY))


def _local_sources() -> list[str]:
    from inferry.checkpoints import stores

    return [model.source for model in stores.local_models()]


def _usual_spelling(source: str) -> str:
    """Packed weights are stored by their source, so each model of another program has one."""
    from inferry.checkpoints import stores

    if stores.owner_of(source):
        with contextlib.suppress(InferryError):  # Its load will say what is wrong.
            return stores.open_in_place(source).source
    return source
