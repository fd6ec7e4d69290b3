"""The small files that go with a model's weights."""

from collections.abc import Iterator

from inferry.checkpoints import kinds
from inferry.checkpoints.folder import (
    CONFIG,
    TOKENIZER,
    WEIGHTS,
    WEIGHTS_INDEX,
    WORD_PIECES,
    Checkpoint,
    no_tokenizer,
)
from inferry.checkpoints.gguf.files import gguf_files
from inferry.checkpoints.hub_cache import absence_mark
from inferry.checkpoints.recipe import SETTINGS, read_modules

TOKENIZER_CONFIG = "tokenizer_config.json"
SMALL_FILES = (
    "generation_config.json",
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    kinds.PREPROCESSOR,
    "processor_config.json",
    "video_preprocessor_config.json",
    kinds.MODULES,
    *SETTINGS,
    WEIGHTS_INDEX,
)


def needed_files(checkpoint: Checkpoint) -> Iterator[str]:
    """The files that a model needs besides its weights.

    One file may name the next, so the caller must fetch each before it asks for another.
    """
    if kinds.draws(checkpoint) or gguf_files(checkpoint):
        return
    listing = checkpoint.listing
    yield from (name for name in SMALL_FILES if name in listing)
    if kinds.head_of(checkpoint) in ("image", "detection"):
        yield kinds.PREPROCESSOR
    elif "model_type" in checkpoint.config:
        if listing.isdisjoint((TOKENIZER, WORD_PIECES)):
            raise no_tokenizer(checkpoint.source)
        yield TOKENIZER if TOKENIZER in listing else WORD_PIECES
    for module in read_modules(checkpoint):
        if module.kind in ("Pooling", "Dense", "LogitScore"):
            yield f"{module.path}/{CONFIG}"
        if module.kind == "Dense":
            yield f"{module.path}/{WEIGHTS}"


def may_lack_files(cached: Checkpoint) -> bool:
    """Whether the hub may have small files that this cached copy lacks.

    Another program may have filled the cache, and fetched only the files that it needed.
    """
    if kinds.draws(cached) or gguf_files(cached):
        return False
    for name in _usual_files(cached):
        if not (cached.has(name) or absence_mark(cached, name).exists()):
            return True
    return False


def _usual_files(cached: Checkpoint) -> list[str]:
    """The optional files that would change how this kind of model behaves."""
    if kinds.kind_of(cached) == "text":
        names = [TOKENIZER_CONFIG, "generation_config.json"]
        if "vision_config" in cached.config:
            names.append(kinds.PREPROCESSOR)
        if not _has_template_in_json(cached):
            names.append("chat_template.jinja")
        return names
    if not cached.config:
        return [CONFIG]
    if kinds.head_of(cached) is None:  # An embedding model.
        names = [TOKENIZER_CONFIG, kinds.MODULES]
        if cached.has(kinds.MODULES):
            names.extend(SETTINGS)
        return names
    takes_images = cached.has(kinds.PREPROCESSOR)
    return [] if takes_images else [TOKENIZER_CONFIG]


def _has_template_in_json(cached: Checkpoint) -> bool:
    if cached.has("chat_template.json"):
        return True
    return "chat_template" in cached.read_optional(TOKENIZER_CONFIG)
