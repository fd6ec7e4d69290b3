"""What `inferry show` says of a model."""

from typing import Any

import msgspec

from inferry.backends.choice import open_model
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.core.errors import MemoryBudgetError
from inferry.core.options import ModelOptions
from inferry.service import wire
from inferry.service.budget import Budget
from inferry.service.preview import ModelPreview
from inferry.service.preview_reader import read_preview
from inferry.service.previews import files_of
from inferry.service.runtimes import Opened, make_runtime
from inferry.service.settings import Settings

UNSHOWN_DEFAULTS = ("end_token_ids", "logit_bias")


class ModelSummary(msgspec.Struct, kw_only=True):
    """The fields are those of `inferry show --json`."""

    model: str
    revision: str | None
    path: str
    family: str | None
    parameters: int | None
    size_bytes: int
    file_format: str | None
    backend: str
    quantization: str
    abilities: list[str]
    context: int | None  # The model's own, or the one that was asked for.
    defaults: dict[str, Any]
    system_message: str | None
    chat_template: str | None
    budget_bytes: int
    fits: bool = False
    fitting_context: int | None = None
    memory_bytes: int | None = None  # What its worker would reserve, with a full cache.
    why_it_does_not_fit: str | None = None


def summarize(options: ModelOptions, memory: str | None) -> ModelSummary:
    """It takes the steps of a load up to the grant of memory, and so refuses what a load would."""
    settings = Settings.of(memory, None, "never", "never", None)
    options = msgspec.structs.replace(options, download=False)
    checkpoint, choice = open_model(options, lambda _: None)
    runtime = make_runtime(Opened(checkpoint, choice, options, settings.limits))
    preview = read_preview(wire.Open(options, settings.limits))
    defaults = preview.defaults.given()
    summary = ModelSummary(
        model=options.source,
        revision=checkpoint.revision,
        path=str(checkpoint.path if isinstance(checkpoint, GgufCheckpoint) else checkpoint.folder),
        family=preview.architecture or runtime.backend.architecture,
        parameters=preview.parameters,
        size_bytes=files_of(options).size,
        file_format=preview.file_format,
        backend=choice.backend,
        quantization=runtime.backend.precision,
        abilities=_abilities(preview),
        context=preview.context,
        defaults={name: defaults[name] for name in defaults if name not in UNSHOWN_DEFAULTS},
        system_message=checkpoint.system_message or None,
        chat_template=preview.chat_template,
        budget_bytes=settings.memory,
    )
    try:
        grant = Budget(settings.memory, lambda _: None).plan("it", runtime.needs, options, 1)
    except MemoryBudgetError as error:
        summary.why_it_does_not_fit = str(error)
    else:
        summary.fits = True
        summary.fitting_context = grant.context or preview.context
        summary.memory_bytes = grant.size
    return summary


def _abilities(preview: ModelPreview) -> list[str]:
    purposes = preview.purposes or set()
    has = {
        "completion": "text" in purposes,
        "chat": preview.chat_template is not None,
        "tools": preview.generic_reply_format is False,
        "tools in the generic format": bool(preview.generic_reply_format),
        "thinking": preview.thinks,
        "infill": preview.infills,
    }
    return [ability for ability, present in has.items() if present] + sorted(purposes - {"text"})
