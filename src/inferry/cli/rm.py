"""`inferry rm`: free a model's disk space."""

from typing import Annotated

from typer import Argument, Option

from inferry.cli import options, terminal
from inferry.core.options import locate


def rm(
    models: Annotated[list[str], Argument(metavar="MODEL", help="As `inferry ls` names it.")],
    packed: Annotated[bool, Option("--packed", help="Keep the download.")] = False,
    as_json: options.Json = False,
) -> None:
    """Remove a model's packed weights and its download.

    The download lies in the Hugging Face cache, which other programs share. A folder of your own
    is never touched.
    """
    from inferry.backends import store
    from inferry.core.checks import format_size

    # Every model is found first, so that one wrong name removes nothing.
    found = [store.find(locate(name)) for name in dict.fromkeys(models)]
    freed = {model.model: store.remove(model, keep_download=packed) for model in found}
    if as_json:
        terminal.print_json([{"model": name, "freed_bytes": size} for name, size in freed.items()])
        return
    for name, size in freed.items():
        print(f"{name}: freed {format_size(size)}")
