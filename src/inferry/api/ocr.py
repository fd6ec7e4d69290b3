"""Which model and profile read documents, where the caller leaves either open."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inferry.api.text import TextModel
from inferry.batch import Client, Profile
from inferry.core.limits import Limits
from inferry.documents.ocr import Ocr, OcrWithLateProfile
from inferry.targets.base import VisionModel

DEFAULT_PROFILE = "doctags"  # It also names the default model.
# Fewer tokens than characters with a vocabulary of words, and more with one of bytes.
_MIXED_SCRIPTS = "something else 東京 привет 한국어"

ProfileInput = str | os.PathLike[str] | Profile


def ocr_of(
    model: TextModel,
    limits: Limits,
    profile: ProfileInput | None,
    settings: Mapping[str, Any] | None,
    pages_at_once: int | None = None,
) -> Ocr:
    """Reads documents with a local model. Without a profile, its tokenizer chooses one."""

    def tokenize(text: str) -> Sequence[int]:
        return model.tokenize(text, add_special_tokens=False).tokens

    return make_ocr(model, tokenize, profile, settings, pages_at_once=pages_at_once, limits=limits)


def make_ocr(
    model: TextModel | VisionModel,
    tokenize: Callable[[str], Sequence[int]],
    profile: ProfileInput | None,
    settings: Mapping[str, Any] | None,
    **arguments: Any,
) -> Ocr:
    """Nothing is loaded, and `tokenize` is not called, until a page needs the model.

    Further keywords are those of `Ocr`.
    """
    # No page shares another's prefix, and keeping each would grow the cache to its limit.
    changes = {"cache_prompt": False, **(settings or {})}
    client = Client(model, profile=profile or DEFAULT_PROFILE, **changes)
    if profile is not None:
        return Ocr(client, **arguments)

    def choose_profile() -> Profile:
        return Profile.load(profile_for_tokenizer(tokenize)).with_settings(changes)

    return OcrWithLateProfile(client, choose_profile, **arguments)


def ocr_source(
    model: str | os.PathLike[str] | None, profile: ProfileInput | None
) -> tuple[str | os.PathLike[str], ProfileInput | None]:
    """The model, and the profile if it can be known before the model loads."""
    if model:
        return model, profile or None
    profile = profile or DEFAULT_PROFILE
    source = Profile.load(profile).model or Profile.load(DEFAULT_PROFILE).model
    return source or "", profile


def profile_for_tokenizer(tokenize: Callable[[str], Sequence[int]]) -> str:
    """A model that was made for a markup has tokens for it.

    Surya 2 has none for its own, but it is the one model of Qwen's kind with a token a character.
    """
    if len(tokenize("<doctag>")) == 1:
        return "doctags"
    if len(tokenize("<|Section-Header|>")) == 1:
        return "surya"
    spells_characters = len(tokenize(_MIXED_SCRIPTS)) == len(_MIXED_SCRIPTS)
    return "surya" if spells_characters and len(tokenize("<|image_pad|>")) == 1 else "plain"
