"""`inferry batch`: a file of requests in OpenAI's batch format."""

import contextlib
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from inferry.cli import options, terminal
from inferry.core import checks
from inferry.core.events import Progress
from inferry.system.files import printable

if TYPE_CHECKING:
    from inferry.batch_files.remote import RemoteTarget
    from inferry.batch_files.run import Target
    from inferry.cluster.connection import Cluster
    from inferry.core.results import BatchSummary
    from inferry.server.config import Config
    from inferry.service.catalog import CatalogConfig

REQUESTS_AT_ONCE = 64
TIMEOUT_SECONDS = 600


def batch(
    source: Annotated[Path, Argument(metavar="IN.jsonl", help="A request a line.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.jsonl", help="A result or an error a line.")
    ],
    models: Annotated[
        list[str] | None,
        Option(
            "--model",
            "-m",
            metavar="[ALIAS=]MODEL",
            help="For rows that name none, or that name ALIAS; repeatable.",
        ),
    ] = None,
    config: options.Config = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    ray: options.Ray = False,
    ray_address: options.RayAddress = None,
    replicas: options.Replicas = None,
    ray_wait: options.RayWait = None,
    concurrency: Annotated[
        int | None,
        Option(metavar="N", help=f"With --url, the most requests in flight ({REQUESTS_AT_ONCE})."),
    ] = None,
    timeout: Annotated[
        float | None,
        Option(metavar="S", help=f"With --url, seconds without progress ({TIMEOUT_SECONDS})."),
    ] = None,
    truncate: options.Truncate = False,
    limit: options.Limit = None,
    quant: options.Quant = None,
    backend: options.Backend = None,
    device: options.Device = None,
    context: options.Context = None,
    threads: options.Threads = None,
    onnx_file: options.OnnxFile = None,
    memory: options.Memory = None,
    as_json: options.Json = False,
) -> None:
    """Run a file of requests in OpenAI's batch format.

    Results are appended as they finish. The same command resumes a run, and retries failed rows.
    """
    from inferry.api.session import supervisor_of
    from inferry.batch_files.local import LocalTarget, identity
    from inferry.batch_files.run import Run, Target
    from inferry.server.config import read_config
    from inferry.service.catalog import Catalog, CatalogConfig

    local = {
        "quant": quant,
        "backend": backend,
        "device": device,
        "context": context,
        "threads": threads,
        "truncate": truncate or None,
        "onnx_file": onnx_file,
    }
    if url:
        options.refuse_given(
            local | {"memory": memory, "config": config}, "a local model, not for --url"
        )
    else:
        options.refuse_given({"concurrency": concurrency, "timeout": timeout}, "--url")
    chosen = read_config(
        config, [] if url else models or [], {"memory": memory}, local, limit or []
    )
    with contextlib.ExitStack() as stack:
        cluster = options.open_cluster(stack, ray, ray_address, replicas, ray_wait, url)
        display = stack.enter_context(contextlib.closing(terminal.ProgressDisplay()))

        def show(now: "BatchSummary") -> None:
            display(Progress("Rows", now.completed + now.failed, now.rows, "rows"))

        if url:
            server = _remote(url, api_key, models or [], concurrency, timeout)
            run = Run(server, chosen.limits, server.identity, show)
        else:
            offer = CatalogConfig(chosen.models, chosen.other_models, trusted=True)
            session = stack.enter_context(
                terminal.open_session(display, memory=chosen.server.memory, limits=chosen.limits)
            )
            target: Target = (
                _spread(cluster, offer, chosen)
                if cluster
                else LocalTarget(Catalog(supervisor_of(session), offer))
            )
            run = Run(target, chosen.limits, partial(identity, offer), show)
        summary = run.convert_blocking(source, output)
    terminal.print_json(summary) if as_json else _summarize(summary, printable(output))
    if summary.failed:
        raise Exit(1)


def _spread(cluster: "Cluster", offer: "CatalogConfig", chosen: "Config") -> "Target":
    from inferry.cluster.messages import Plan
    from inferry.cluster.rows import ClusterTarget

    return ClusterTarget(cluster, Plan(offer, chosen.limits, chosen.server.memory))


def _remote(
    url: str, api_key: str | None, models: list[str], concurrency: int | None, timeout: float | None
) -> "RemoteTarget":
    from inferry.batch_files.remote import RemoteTarget  # The SDK is slow to import.

    pairs = [text.split("=", 1) for text in models]
    names: dict[str | None, str] = {pair[0]: pair[-1] for pair in pairs}
    return RemoteTarget(
        url,
        api_key,
        names | ({None: pairs[0][-1]} if pairs else {}),
        checks.integer(
            "concurrency", REQUESTS_AT_ONCE if concurrency is None else concurrency, 1, 4096
        ),
        checks.number("timeout", TIMEOUT_SECONDS if timeout is None else timeout, 0.1),
    )


def _summarize(summary: "BatchSummary", output: str) -> None:
    print(
        f"{terminal.count(summary.rows, 'row')} in {output}: {summary.completed} completed, "
        f"of which {summary.resumed} resumed, and {summary.failed} failed"
    )
    if summary.outdated:
        print(f"{summary.outdated} results of rows that have changed were moved to {output}.old")
    if summary.first_error:
        print(f"the first error, {summary.first_error}")
