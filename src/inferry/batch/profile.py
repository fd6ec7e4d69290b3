"""How a model is prompted, what it is sent, and how its answer is read."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from inferry.batch import surya_prompts
from inferry.core import checks
from inferry.core.errors import InvalidRequestError
from inferry.core.options import locate
from inferry.core.paths import expand_home
from inferry.system.files import read_toml

FORMAT_VERSION = 1
BUILT_IN = ("doctags", "plain", "surya", "two-pass")
USUAL_DPI = 144.0
_FOLDER = Path(__file__).with_name("profiles")

Parser = Literal["doctags", "text", "layout", "surya"]
Count = Annotated[int, Meta(ge=1, le=2**31)]
Share = Annotated[float, Meta(ge=0, le=1)]
Temperature = Annotated[float, Meta(ge=0, le=2)]


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How an image is scaled and encoded, how the model samples, and how an item is retried."""

    min_pixels: Count = 50_176
    max_pixels: Count = 6_291_456
    grid: Annotated[int, Meta(ge=1, le=1024)] = 28
    image_format: Literal["jpeg", "png"] = "jpeg"
    jpeg_quality: Annotated[int, Meta(ge=1, le=100)] = 92
    detail: Literal["auto", "low", "high", "original"] = "auto"

    max_tokens: Count = 2048
    temperature: Temperature = 0.0
    top_p: Share = 0.1
    logprobs: bool = True
    special_tokens: bool = False  # Whether the reply keeps them.
    cache_prompt: bool = True  # Whether a local model keeps an item's prefix for later ones.

    timeout: Annotated[float, Meta(gt=0, le=1e9)] = 600.0  # Seconds with no progress.
    concurrency: Annotated[int, Meta(ge=1, le=4096)] = 64
    retries: Annotated[int, Meta(ge=0, le=1000)] = 3
    retry_wait: Annotated[float, Meta(ge=0, le=1e6)] = 1.5
    retry_temperature_step: Temperature = 0.2
    retry_temperature_limit: Temperature = 0.8
    loop_top_p: Share = 0.95
    # Seconds for which a failure of the target's own costs an item no try. Without it, that is
    # none in `Client.run`, and `timeout` in OCR.
    outage_wait: Annotated[float, Meta(ge=0, le=1e9)] | None = None

    def __post_init__(self) -> None:
        if max(self.min_pixels, self.grid**2) > self.max_pixels:
            raise InvalidRequestError(
                "max_pixels must be at least min_pixels, and one square of the grid",
                param="max_pixels",
            )


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A model's prompts and settings, and how OCR renders pages for it and reads its replies."""

    prompts: dict[str, str]
    settings: Settings = Settings()
    # For OCR:
    model: str | None = None
    parser: Parser = "text"
    dpi: Annotated[float, Meta(ge=10, le=2400)] = USUAL_DPI
    fixed_dpi: bool = False  # Whether even the usual `dpi` holds for small pages and small type.
    box_scale: Count = 1000  # What a page's width and height are in the model's boxes.
    min_confidence: Share = 0.7

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | Profile") -> "Profile":
        """A built-in profile by name, or a TOML file."""
        if isinstance(source, Profile):
            return source
        path = _FOLDER / f"{source}.toml" if source in BUILT_IN else expand_home(source)
        if not path.suffix and not path.exists():
            checks.refuse("profile", f"a TOML file, or one of {', '.join(BUILT_IN)}", source)
        with read_toml(path, FORMAT_VERSION, "profile") as fields:
            if "model" in fields:
                fields["model"] = locate(fields["model"], path.parent)
            if fields.get("dpi") == USUAL_DPI:
                fields.setdefault("fixed_dpi", True)
            if source == "surya":
                fields["prompts"] = surya_prompts.installed_prompts()
            if source in ("plain", "surya"):  # These extend no other.
                return checks.record("", fields, cls)
            base = checks.word("extends", fields.pop("extends", "plain"), BUILT_IN)
            if "parser" in fields:
                fields["parser"] = checks.word("parser", fields["parser"], get_args(Parser))
            inherited = msgspec.to_builtins(cls.load(base))
            for table in ("prompts", "settings"):  # These are merged key by key.
                own = checks.record(table, fields.get(table, {}), dict[str, Any])
                fields[table] = inherited[table] | own
            return checks.record("", inherited | fields, cls)

    def leaves_dpi_open(self) -> bool:
        """Whether OCR may choose each page's resolution, since the profile names none."""
        return self.dpi == USUAL_DPI and not self.fixed_dpi

    def prompt(self, kind: str) -> str:
        if self.parser == "surya" and kind in surya_prompts.KINDS and kind not in self.prompts:
            raise InvalidRequestError(
                f"Surya's prompt for a {kind} does not come with Inferry; "
                f"{surya_prompts.HOW_TO_GET_THEM}",
                param="profile",
            )
        text = self.prompts[checks.one_of("prompt_type", kind, list(self.prompts))]
        return text.replace("{box_scale}", str(self.box_scale))

    def with_settings(self, changes: Mapping[str, Any]) -> "Profile":
        given = {name: value for name, value in changes.items() if value is not None}
        settings = checks.record("", msgspec.structs.asdict(self.settings) | given, Settings)
        return msgspec.structs.replace(self, settings=settings)
