"""`inferry serve`: the OpenAI-compatible server."""

import logging
from typing import Annotated

from typer import Option

from inferry.cli import options, terminal
from inferry.cli.model_flags import GivenOptions, with_model_flags
from inferry.core.options import DEFAULT_PORT, absolute


@with_model_flags
def serve(
    models: Annotated[
        list[str] | None,
        Option(
            "--model",
            "-m",
            metavar="[ALIAS=]MODEL",
            help="A model's name, folder or file; repeatable.",
        ),
    ] = None,
    store: Annotated[
        list[str] | None,
        Option(metavar="pulled|ollama|lmstudio", help="Serve all its models too; repeatable."),
    ] = None,
    config: options.Config = None,
    host: Annotated[
        str | None, Option(metavar="ADDRESS", help="Where to listen (127.0.0.1).")
    ] = None,
    port: Annotated[int | None, Option(metavar="N", help=f"The port ({DEFAULT_PORT}).")] = None,
    api_key: options.ApiKey = None,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A name that clients may use for this server."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A web page's origin that may call it (CORS).")
    ] = None,
    allow_image_host: Annotated[
        list[str] | None, Option(metavar="HOST[:PORT]", help="A host that image URLs may name.")
    ] = None,
    allow_download: Annotated[
        bool, Option("--allow-download", help="Let a request name any hub model.")
    ] = False,
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Listen off loopback with no API key.")
    ] = False,
    preload: Annotated[bool, Option("--preload", help="Load the models at the start.")] = False,
    memory: options.Memory = None,
    max_active_jobs: Annotated[
        int | None, Option(metavar="N", help="The most jobs that run at once, over all models.")
    ] = None,
    idle_trim: Annotated[
        str | None,
        Option(metavar="S|never", help="Idle seconds before a worker frees its cache (60)."),
    ] = None,
    idle_unload: Annotated[
        str | None, Option(metavar="S|never", help="Idle seconds before a worker exits (300).")
    ] = None,
    drain: Annotated[
        float | None,
        Option(metavar="S", help="Seconds that jobs get to finish after SIGTERM (30)."),
    ] = None,
    state_dir: Annotated[
        str | None,
        Option(metavar="DIR", help="Where uploaded files, batches and responses are kept."),
    ] = None,
    no_store_responses: Annotated[
        bool, Option("--no-store-responses", help="Keep no replies of /v1/responses on disk.")
    ] = False,
    limit: options.Limit = None,
    *,
    model_options: GivenOptions,
) -> None:
    """Serve models on one OpenAI-compatible port.

    With no -m, it serves the default model and whatever `inferry pull` has fetched. Each model
    loads on first use, in a process of its own.
    """
    from inferry.server import run
    from inferry.server.config import read_config
    from inferry.service.settings import idle_seconds

    server_flags = {
        "host": host,
        "port": port,
        "api_key": api_key,
        "allow_hosts": allow_host,
        "allow_origins": allow_origin,
        "allow_image_hosts": allow_image_host,
        "allow_download": allow_download or None,
        "stores": store,
        "allow_unauthenticated": allow_unauthenticated or None,
        "preload": preload or None,
        "drain": drain,
        "state_dir": None if state_dir is None else absolute("state_dir", state_dir),
        "store_responses": False if no_store_responses else None,
        "memory": memory,
        "max_active_jobs": max_active_jobs,
        "idle_trim": idle_trim,
        "idle_unload": idle_unload,
    }
    chosen = read_config(config, models or [], server_flags, model_options, limit or [])
    for model in chosen.models.values():  # A mistyped path must not wait for the first request.
        _check_source(model.source)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("inferry").setLevel(logging.INFO)
    with terminal.open_session(
        terminal.ProgressDisplay(bars=False),
        memory=chosen.server.memory,
        max_active_jobs=chosen.server.max_active_jobs,
        idle_trim=idle_seconds("idle_trim", chosen.server.idle_trim),
        idle_unload=idle_seconds("idle_unload", chosen.server.idle_unload),
        limits=chosen.limits,
    ) as session:
        run.serve(chosen, session)


def _check_source(source: str) -> None:
    """Only the server's own user may hear of a near miss, so that is said here or never."""
    from inferry.checkpoints import hub, names

    with names.suggesting(source):
        is_here = hub.open_local(source)
    if not is_here and "/" not in source and (question := names.suggestion(source)):
        terminal.note(f"inferry: {source} is not on this machine yet. {question}")
