"""Which model and profile read documents, where the caller leaves either open."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inferry.api.text import TextModel
from inferry.batch import Client, Profile
from inferry.documents.ocr import Ocr

ProfileInput = str | os.PathLike[str] | Profile


def ocr_of(
    model: TextModel,
    profile: ProfileInput | None,
    settings: Mapping[str, Any] | None,
    pages_at_once: int | None = None,
) -> Ocr:
    if profile is None:
        profile = ocr_profile(lambda text: model.tokenize(text, add_special_tokens=False).tokens)
    client = ocr_client(model, profile, settings)
    return Ocr(client, pages_at_once=pages_at_once, limits=model._supervisor.limits)


def ocr_source(
    model: str | os.PathLike[str] | None, profile: ProfileInput | None
) -> tuple[str | os.PathLike[str], ProfileInput | None]:
    """The model, and the profile where it is known before anything loads."""
    source = model or Profile.load(profile or "doctags").model or Profile.load("doctags").model
    return source or "", profile or (None if model else "doctags")


def ocr_profile(tokenize: Callable[[str], Sequence[int]]) -> str:
    return "doctags" if len(tokenize("<doctag>")) == 1 else "plain"


def ocr_client(model: object, profile: ProfileInput, settings: Mapping[str, Any] | None) -> Client:
    # No page shares another's prefix, and keeping each would grow the cache to its limit.
    return Client(model, profile=profile, **{"cache_prompt": False, **(settings or {})})
