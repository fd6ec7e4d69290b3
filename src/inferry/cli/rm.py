"""`inferry rm`: free a model's disk space."""

from typing import Annotated

from typer import Argument, BadParameter, Option

from inferry.cli import options, terminal
from inferry.core.errors import InvalidRequestError
from inferry.core.hub_names import HubName, parse_hub_name
from inferry.core.options import locate

ALL_MODELS = "all models"


def rm(
    models: Annotated[
        list[str] | None, Argument(metavar="MODEL", help="As `inferry ls` names it.")
    ] = None,
    packed: Annotated[bool, Option("--packed", help="Keep the download.")] = False,
    prompts: Annotated[
        bool, Option("--prompts", help="Remove only cached prompts; with no MODEL, all of them.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Remove a model's download, packed weights and cached prompts.

    A bare hub name removes the whole repository, and one with @REVISION or :QUANT only that part.
    The download lies in the Hugging Face cache, which other programs share. A folder of your own
    is never touched, and neither is the store of Ollama or LM Studio.
    """
    from inferry.backends import prompt_store, store
    from inferry.checkpoints import stores
    from inferry.core.checks import format_size

    if not (models or prompts):
        raise BadParameter("name a model, or give --prompts to clear all cached prompts")
    if packed and prompts:
        raise BadParameter("--packed removes cached prompts too, so give only one of the two")
    # Every model is found first, so that one wrong name removes nothing.
    found = [store.find(source) for source in dict.fromkeys(map(_source, models or []))]
    if not models:
        freed = {ALL_MODELS: prompt_store.remove(prompt_store.stored_prompts())}
    elif prompts:
        freed = {stored.model: prompt_store.remove(stored.prompts) for stored in found}
    else:
        freed = {stored.model: store.remove(stored, keep_download=packed) for stored in found}
    if as_json:
        terminal.print_json([{"model": name, "freed_bytes": size} for name, size in freed.items()])
        return
    for name, size in freed.items():
        owner = stores.owner_of(name)
        print(f"{name}: freed {format_size(size)}" + (f"; {owner}'s files stay" if owner else ""))


def _source(text: str) -> str:
    """`@main`, `/tree/main` and `:latest` mean the bare name, which here takes everything."""
    from inferry.checkpoints import names

    source = locate(text)
    whole = names.resolve(source)
    if whole != source:
        return whole
    name = parse_hub_name(source)
    address = text.partition("#")[0].partition("?")[0].rstrip("/")
    if name and name == HubName(name.repository) and not address.endswith(name.repository):
        raise InvalidRequestError(
            f"{text} could be one model or all of {source}; to remove only a part, "
            f"name it as {source}:QUANT or {source}@COMMIT",
            param="model",
        )
    return source
