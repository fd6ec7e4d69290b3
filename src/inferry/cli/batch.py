"""`inferry batch`: a file of requests in OpenAI's batch format."""

import contextlib
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from inferry.cli import options, terminal
from inferry.cli.model_flags import GivenOptions, with_model_flags
from inferry.core import checks
from inferry.core.events import Progress
from inferry.system.files import printable

if TYPE_CHECKING:
    from inferry.api.session import Session
    from inferry.cluster.connection import Cluster
    from inferry.core.results import BatchSummary
    from inferry.server.config import Config
    from inferry.service.catalog import CatalogConfig
    from inferry.targets.base import Target
    from inferry.targets.remote import RemoteTarget

REQUESTS_AT_ONCE = 64
TIMEOUT_SECONDS = 600


@with_model_flags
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
    limit: options.Limit = None,
    *,
    model_options: GivenOptions,
    memory: options.Memory = None,
    as_json: options.Json = False,
) -> None:
    """Run a file of requests in OpenAI's batch format.

    Results are appended as they finish. The same command resumes a run, and retries failed rows.
    """
    from inferry.batch_files.run import BatchRun
    from inferry.server.config import read_config
    from inferry.service.catalog import CatalogConfig
    from inferry.targets.identity import row_identity

    if url:
        local_flags = model_options | {"memory": memory, "config": config}
        options.refuse_given(local_flags, "a local model, not for --url")
        local_models = []
    else:
        options.refuse_given({"concurrency": concurrency, "timeout": timeout}, "--url")
        local_models = models or []
    chosen = read_config(config, local_models, {"memory": memory}, model_options, limit or [])
    with contextlib.ExitStack() as stack:
        cluster = options.open_cluster(stack, ray, ray_address, replicas, ray_wait, url)
        display = stack.enter_context(contextlib.closing(terminal.ProgressDisplay()))

        def show(now: "BatchSummary") -> None:
            display(Progress("Rows", now.completed + now.failed, now.rows, "rows"))

        if url:
            terminal.show_warnings()
            server = _remote_target(url, api_key, models or [], concurrency, timeout)
            run = BatchRun(server, chosen.limits, server.identity, show)
        else:
            catalog = CatalogConfig(chosen.models, chosen.other_models, trusted=True)
            session = stack.enter_context(
                terminal.open_session(display, memory=chosen.server.memory, limits=chosen.limits)
            )
            if cluster:
                target = _cluster_target(cluster, catalog, chosen)
            else:
                target = _local_target(session, catalog)
            run = BatchRun(target, chosen.limits, partial(row_identity, catalog), show)
        summary = run.convert_blocking(source, output)
    if as_json:
        terminal.print_json(summary)
    else:
        _summarize(summary, printable(output))
    if summary.failed:
        raise Exit(1)


def _local_target(session: "Session", catalog: "CatalogConfig") -> "Target":
    from inferry.api.session import supervisor_of
    from inferry.service.catalog import Catalog
    from inferry.targets.local import LocalTarget

    return LocalTarget(Catalog(supervisor_of(session), catalog))


def _cluster_target(cluster: "Cluster", catalog: "CatalogConfig", chosen: "Config") -> "Target":
    from inferry.cluster.messages import ReplicaConfig
    from inferry.cluster.target import ClusterTarget

    return ClusterTarget(cluster, ReplicaConfig(catalog, chosen.limits, chosen.server.memory))


def _remote_target(
    url: str, api_key: str | None, models: list[str], concurrency: int | None, timeout: float | None
) -> "RemoteTarget":
    from inferry.targets.pacing import Pacing
    from inferry.targets.remote import RemoteTarget  # The SDK is slow to import.

    renames: dict[str | None, str] = {}
    for text in models:
        alias, equals, served_name = text.partition("=")
        renames[alias] = served_name if equals else alias
        renames.setdefault(None, renames[alias])  # The first also answers rows that name none.
    if concurrency is None:
        concurrency = REQUESTS_AT_ONCE
    if timeout is None:
        timeout = TIMEOUT_SECONDS
    pacing = Pacing(
        checks.integer("concurrency", concurrency, 1, 4096), checks.number("timeout", timeout, 0.1)
    )
    return RemoteTarget(url, api_key, renames, pacing)


def _summarize(summary: "BatchSummary", output: str) -> None:
    print(
        f"{terminal.count(summary.rows, 'row')} in {output}: {summary.completed} completed, "
        f"of which {summary.resumed} resumed, and {summary.failed} failed"
    )
    if summary.outdated:
        print(
            f"{summary.outdated} results whose row or model has changed were moved to {output}.old"
        )
    if summary.first_error:
        print(f"the first error, {summary.first_error}")
