"""`inferry pull`: fetch a model, and pack it."""

from typing import Annotated

from typer import Argument, Option

from inferry.cli import options, terminal
from inferry.core.options import DEFAULT_MODEL, ModelOptions


def pull(
    names: Annotated[list[str] | None, Argument(metavar="[MODEL]...")] = None,
    models: Annotated[list[str] | None, Option("--model", "-m", hidden=True)] = None,
    quant: options.Quant = None,
    as_json: options.Json = False,
) -> None:
    """Download or update models, and pack their weights for a quick start."""
    from inferry.backends.native import architectures
    from inferry.backends.native.backend import NativeBackend
    from inferry.checkpoints.hub import open_checkpoint
    from inferry.checkpoints.tokenizer import Tokenizer
    from inferry.core import host
    from inferry.core.checks import format_size
    from inferry.core.limits import Limits

    display, pulled = terminal.ProgressDisplay(), []
    for name in [*(names or []), *(models or [])] or [DEFAULT_MODEL]:
        chosen = ModelOptions.of(name, {"quant": quant})
        try:
            checkpoint = open_checkpoint(
                chosen.source,
                download=True,
                refresh=True,
                vet=architectures.read,
                on_progress=display,
            )
            backend = NativeBackend(checkpoint, chosen.quant, Limits().packed_cache_bytes)
            Tokenizer(checkpoint)
            backend.load(1, host.usable_cores(), display)
        finally:
            display.close()
        size = backend.weight_bytes
        pulled.append(
            {
                "model": chosen.source,
                "revision": checkpoint.revision,
                "quantization": chosen.quant,
                "packed_bytes": size,
            }
        )
        if not as_json:
            print(f"{chosen.source} is ready: {chosen.quant}, {format_size(size)}")
    if as_json:
        terminal.print_json(pulled)
