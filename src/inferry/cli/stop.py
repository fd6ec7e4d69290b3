"""`inferry stop`: free the memory of a running server's models."""

from typing import Annotated

from typer import Argument, BadParameter, Option

from inferry.cli import options, running_server, terminal
from inferry.core.options import DEFAULT_PORT


def stop(
    models: Annotated[
        list[str] | None, Argument(metavar="MODEL", help="As `inferry ps` names it, or shorter.")
    ] = None,
    every: Annotated[bool, Option("--all", help="Unload every model.")] = False,
    force: Annotated[bool, Option("--force", help="Cancel their unfinished jobs.")] = False,
    url: running_server.Url = None,
    port: running_server.Port = DEFAULT_PORT,
    api_key: options.ApiKey = None,
    as_json: options.Json = False,
) -> None:
    """Unload models from a running server.

    The server goes on, and loads a model again when a request names it.
    """
    if bool(models) == every:
        raise BadParameter("either name a model, or give --all")
    server = running_server.RunningServer(url, port, api_key)
    loaded = [worker["model"] for worker in server.ask("/v1/system", "workers")["workers"]]
    stopped = []
    for model in models or loaded:
        name = server.ask("/v1/models/unload", "id", {"model": model, "force": force})["id"]
        stopped.append({"model": name, "was_loaded": name in loaded})
        if not as_json:
            print(f"{name}: {'unloaded' if name in loaded else 'was not loaded'}")
    if as_json:
        terminal.print_json(stopped)
    elif not stopped:
        terminal.note("No model is loaded.")
