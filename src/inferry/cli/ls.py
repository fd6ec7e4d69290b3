"""`inferry ls`: the models on this machine."""

from typing import TYPE_CHECKING

from inferry.cli import options, terminal
from inferry.core.checks import format_size

if TYPE_CHECKING:
    from inferry.backends.store import LocalModel


def ls(as_json: options.Json = False) -> None:
    """List downloaded models, their packed weights and their cached prompts."""
    from inferry.backends.store import local_models

    models = local_models()
    if as_json:
        terminal.print_json(models)
    elif not models:
        terminal.note("There are no models yet. `inferry pull` fetches one.")
    else:
        header = ("MODEL", "REVISION", "DOWNLOAD", "PACKED", "PROMPTS", "GGUF FILES")
        columns = len(header) if any(model.gguf_files for model in models) else len(header) - 1
        terminal.print_table([row[:columns] for row in (header, *map(_row, models))])


def _row(model: "LocalModel") -> tuple[str, ...]:
    revision = (model.revision or "-")[:7]
    download = format_size(model.download_bytes) if model.download_bytes else "-"
    packed = [f"{quant} {format_size(size)}" for quant, size in model.packed_bytes.items()]
    prompts = format_size(model.prompt_bytes) if model.prompt_bytes else "-"
    gguf_files = ", ".join(model.gguf_files) or "-"
    return model.model, revision, download, ", ".join(packed) or "-", prompts, gguf_files
