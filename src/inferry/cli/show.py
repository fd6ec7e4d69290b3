"""`inferry show`: what a model is and can do, without loading it."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from inferry.cli import options, terminal
from inferry.cli.model_flags import GivenOptions, with_model_flags
from inferry.core.checks import format_count, format_size
from inferry.core.options import DEFAULT_MODEL, ModelOptions

if TYPE_CHECKING:
    from inferry.service.model_summary import ModelSummary


@with_model_flags
def show(
    name: Annotated[
        str | None, Argument(metavar="MODEL", help="A model on this machine (the default model).")
    ] = None,
    model: Annotated[str | None, Option("--model", "-m", hidden=True)] = None,
    template: Annotated[bool, Option("--template", help="Print only its chat template.")] = False,
    *,
    model_options: GivenOptions,
    memory: options.Memory = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's family, size, context and abilities, and whether it fits in memory.

    It reads only the configuration and headers, and downloads nothing.
    """
    from inferry.checkpoints import names
    from inferry.core.errors import UnsupportedModelError
    from inferry.service.model_summary import summarize

    terminal.show_warnings()
    chosen = names.resolved(ModelOptions.of(name or model or DEFAULT_MODEL, model_options))
    with names.suggesting(chosen.source):
        summary = summarize(chosen, memory)
    if template and not summary.chat_template:
        raise UnsupportedModelError(f"{summary.model} has no chat template")
    if template:
        print(summary.chat_template)
    elif as_json:
        terminal.print_json(summary)
    else:
        terminal.print_table([row for row in _rows(summary) if row[1]])


def _rows(summary: "ModelSummary") -> list[tuple[str, str | None]]:
    from inferry.system.files import printable

    stored = [format_size(summary.size_bytes), summary.file_format]
    runs_as = [summary.backend, summary.quantization]
    defaults = [f"{name} {value!r}" for name, value in summary.defaults.items()]
    rows = [
        ("Model", summary.model),
        ("Revision", summary.revision and summary.revision[:12]),
        ("Path", summary.path),
        ("Family", summary.family),
        ("Parameters", format_count(summary.parameters) if summary.parameters else None),
        ("Size", ", ".join(filter(None, stored))),
        ("Context", _context(summary)),
        ("Abilities", ", ".join(summary.abilities) or "known once it has loaded"),
        ("Runs on", ", ".join(filter(None, runs_as))),
        ("Defaults", ", ".join(defaults)),
        ("System", " ".join((summary.system_message or "").split())),
        ("Memory", _memory(summary)),
    ]
    return [(label, text and printable(text)) for label, text in rows]


def _context(summary: "ModelSummary") -> str | None:
    if not summary.context:
        return None
    text = f"{summary.context:,} tokens"
    if summary.fitting_context and summary.fitting_context < summary.context:
        text += f", of which {summary.fitting_context:,} fit in memory"
    return text


def _memory(summary: "ModelSummary") -> str:
    if not summary.memory_bytes:
        return f"does not fit: {summary.why_it_does_not_fit}"
    needed, budget = format_size(summary.memory_bytes), format_size(summary.budget_bytes)
    return f"fits: up to {needed}, of a budget of {budget}"
