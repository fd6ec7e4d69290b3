"""`inferry ls`: the models on this machine."""

from typing import TYPE_CHECKING

from inferry.cli import options, terminal
from inferry.core.checks import format_size
from inferry.system.files import printable

if TYPE_CHECKING:
    from inferry.backends.store import LocalModel


def ls(as_json: options.Json = False) -> None:
    """List the models on this machine, with their packed weights and cached prompts.

    Those that Ollama and LM Studio have fetched are listed too.
    """
    from inferry.backends.store import local_models

    models = local_models()
    if as_json:
        terminal.print_json(models)
        return
    if not models:
        terminal.note("There are no models yet. `inferry pull` fetches one.")
    own = [_row(model) for model in models if not model.store]
    others = [_other_programs_row(model) for model in models if model.store]
    _print_table(("MODEL", "REVISION", "DOWNLOAD", "PACKED", "PROMPTS", "GGUF FILES"), own)
    if own and others:
        print()
    _print_table(("MODEL", "STORE", "SIZE", "PACKED", "PROMPTS", "PROBLEM"), others)


def _print_table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> None:
    """The last column is left out where no model has anything in it."""
    if rows:
        columns = len(header) if any(row[-1] for row in rows) else len(header) - 1
        cells = [[printable(cell) or "-" for cell in row[:columns]] for row in (header, *rows)]
        terminal.print_table(cells)


def _row(model: "LocalModel") -> tuple[str, ...]:
    revision = (model.revision or "")[:7]
    download = _size(model.download_bytes)
    return model.model, revision, download, *_made_from(model), ", ".join(model.gguf_files)


def _other_programs_row(model: "LocalModel") -> tuple[str, ...]:
    size = _size(model.store_bytes)
    return model.model, model.store or "", size, *_made_from(model), model.problem or ""


def _made_from(model: "LocalModel") -> tuple[str, str]:
    packed = [f"{quant} {format_size(size)}" for quant, size in model.packed_bytes.items()]
    return ", ".join(packed), _size(model.prompt_bytes)


def _size(count: int) -> str:
    return format_size(count) if count else ""
