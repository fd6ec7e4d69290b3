"""`inferry pull`: fetch a model, and pack it."""

from typing import Annotated, cast

from typer import Argument, Option

from inferry.cli import options, terminal
from inferry.cli.model_flags import GivenOptions, with_model_flags
from inferry.core.options import DEFAULT_MODEL, ModelOptions


@with_model_flags
def pull(
    names: Annotated[
        list[str] | None,
        Argument(metavar="MODEL", help="A hub name, a folder or a file (the default model)."),
    ] = None,
    models: Annotated[list[str] | None, Option("--model", "-m", hidden=True)] = None,
    *,
    model_options: GivenOptions,
    as_json: options.Json = False,
) -> None:
    """Download or update models, and pack their weights for a quick start.

    `inferry serve` then serves them, unless it is given models of its own.
    """
    from concurrent.futures import ThreadPoolExecutor

    from inferry.backends.choice import open_model
    from inferry.backends.diffusion import DiffusionBackend
    from inferry.backends.draft_files import open_draft
    from inferry.checkpoints.names import resolved, suggesting
    from inferry.checkpoints.stores.downloads import remember_pull
    from inferry.core.checks import format_size
    from inferry.core.errors import StorageError
    from inferry.core.limits import Limits
    from inferry.service.runtimes import Opened, Services, make_runtime
    from inferry.service.wire import Grant
    from inferry.system import host

    display = terminal.ProgressDisplay()
    pulled = []
    for name in [*(names or []), *(models or [])] or [DEFAULT_MODEL]:
        chosen = resolved(ModelOptions.of(name, model_options))
        try:
            with suggesting(chosen.source):
                checkpoint, choice = open_model(chosen, display, refresh=True)
            draft = open_draft(checkpoint, chosen, display, refresh=True)
            runtime = make_runtime(Opened(checkpoint, choice, chosen, Limits(), draft))
            if choice.backend == "native":  # Loading packs it.
                idle = Services(lambda _: None, display, lambda: None, ThreadPoolExecutor(1))
                runtime.load(Grant(2, 1, host.usable_cores(), 0), idle)
            elif choice.kind == "image":
                cast(DiffusionBackend, runtime.backend).pack(host.usable_cores(), display)
        finally:
            display.close()
        try:
            remember_pull(chosen)
        except (OSError, StorageError) as error:  # A cache that is whole may be read-only.
            terminal.note(f"inferry: a server must be given {chosen.source} with -m: {error}")
        size = runtime.backend.weight_bytes
        precision = runtime.backend.precision
        pulled.append(
            {
                "model": chosen.source,
                "revision": checkpoint.revision,
                "quantization": precision,
                "packed_bytes": size,
            }
        )
        if not as_json:
            print(f"{chosen.source} is ready: {precision}, {format_size(size)}")
    if as_json:
        terminal.print_json(pulled)
