"""What a run would make a page with. A journal's page is reused only if it was made the same way.

These hashes are stored, so a change to what they cover makes finished pages run again.
"""

import hashlib
from typing import Any, NamedTuple, Self

import msgspec

from inferry.batch.profile import Profile, Settings
from inferry.documents.options import TextLayer
from inferry.documents.records import Page
from inferry.targets.identity import Stamp

# Settings that change how a request travels, and not what it gives.
TRANSPORT_SETTINGS = ("timeout", "concurrency", "retry_wait", "outage_wait", "cache_prompt")
# These have been hashed since the first release. Any later field counts only where it differs from
# its default, so adding one leaves the stored hashes as they are.
_FIRST_PROFILE_FIELDS = ("prompts", "model", "parser", "dpi", "box_scale", "min_confidence")
_FIRST_SETTINGS = (
    "min_pixels",
    "max_pixels",
    "grid",
    "image_format",
    "jpeg_quality",
    "detail",
    "max_tokens",
    "temperature",
    "top_p",
    "logprobs",
    "special_tokens",
    "retries",
    "retry_temperature_step",
    "retry_temperature_limit",
    "loop_top_p",
)


class Method(NamedTuple):
    """The stamps of one run's pages. A password shapes no page, and is in neither."""

    with_model: Stamp
    without_model: Stamp  # For a page that is blank, or came from the text layer alone.

    @classmethod
    def of(
        cls, profile: Profile, text_layer: TextLayer, identity: str, fingerprint: str | None
    ) -> Self:
        described = _describe(profile)
        if text_layer != "auto":
            described["text_layer"] = text_layer

        def hash_with(model: str) -> str:
            encoded = msgspec.json.encode(described | {"model": model}, order="sorted")
            return hashlib.sha256(encoded).hexdigest()

        with_model = Stamp(hash_with(identity), fingerprint and hash_with(fingerprint))
        return cls(with_model, Stamp(f"no model, text layer {text_layer}"))

    def stamp_of(self, page: Page) -> Stamp:
        return self.with_model if page.tries else self.without_model


def _describe(profile: Profile) -> dict[str, Any]:
    settings = _shaping_fields(profile.settings, Settings(), _FIRST_SETTINGS)
    for name in TRANSPORT_SETTINGS:
        settings.pop(name, None)
    fields = _shaping_fields(profile, Profile(prompts={}), _FIRST_PROFILE_FIELDS)
    # It says only that `dpi` was written out, which the first release's profiles did too.
    fields.pop("fixed_dpi", None)
    return fields | {"settings": settings}


def _shaping_fields(
    record: msgspec.Struct, default: msgspec.Struct, always: tuple[str, ...]
) -> dict[str, Any]:
    return {
        name: value
        for name, value in msgspec.structs.asdict(record).items()
        if name in always or value != getattr(default, name)
    }
