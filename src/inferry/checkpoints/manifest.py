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
    absence_mark,
    no_tokenizer,
)
from inferry.checkpoints.gguf.files import gguf_files
from inferry.checkpoints.recipe import SETTINGS, read_modules

SMALL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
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
    """All but the weights. The caller must fetch each before it asks for the next."""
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
        if module.kind in ("Pooling", "Dense"):
            yield f"{module.path}/{CONFIG}"
        if module.kind == "Dense":
            yield f"{module.path}/{WEIGHTS}"


def may_lack_files(cached: Checkpoint) -> bool:
    """Another program may have fetched only the files that it needed."""
    if kinds.draws(cached) or gguf_files(cached):
        return False
    if kinds.kind_of(cached) == "text":
        wanted = ["tokenizer_config.json", "generation_config.json"]
        wanted += [kinds.PREPROCESSOR] * ("vision_config" in cached.config)
        templated = cached.has("chat_template.json") or "chat_template" in cached.read_optional(
            wanted[0]
        )
        wanted += ["chat_template.jinja"] * (not templated)
    elif not cached.config:
        wanted = [CONFIG]
    elif kinds.head_of(cached) is None:
        wanted = [
            "tokenizer_config.json",
            kinds.MODULES,
            *(SETTINGS if cached.has(kinds.MODULES) else ()),
        ]
    else:
        wanted = [] if cached.has(kinds.PREPROCESSOR) else ["tokenizer_config.json"]
    return not all(cached.has(name) or absence_mark(cached, name).exists() for name in wanted)
