"""`inferry ps`: what a running server is doing."""

from typing import Any

from inferry.cli import options, running_server, terminal
from inferry.core import checks
from inferry.core.options import DEFAULT_PORT

HEADINGS = "MODEL PID STATE RESIDENT PEAK WEIGHTS CACHE RUNNING QUEUED PREFILL/S DECODE/S HITS"
JOB_HEADINGS = "JOB MODEL STATE SECONDS TOKENS"


def ps(
    url: running_server.Url = None,
    port: running_server.Port = DEFAULT_PORT,
    api_key: options.ApiKey = None,
    as_json: options.Json = False,
) -> None:
    """Show a running server's workers and jobs."""
    server = running_server.RunningServer(url, port, api_key)
    system = server.ask("/v1/system", expected_key="workers")
    jobs = server.ask("/v1/jobs", expected_key="data")["data"]
    if as_json:
        terminal.print_json(system | {"jobs": jobs})
        return
    workers = {worker["model"]: worker for worker in system["workers"]}
    rows = [_model_row(model, workers.get(model["model"])) for model in system["models"]]
    terminal.print_table([HEADINGS.split(), *rows])
    if jobs:
        print()
        terminal.print_table([JOB_HEADINGS.split(), *map(_job_row, jobs)])


def _job_row(job: dict[str, Any]) -> list[object]:
    seconds = f"{job['seconds']:.1f}"
    return [job["id"], job["model"], job["state"], seconds, job["completion_tokens"]]


def _model_row(model: dict[str, Any], worker: dict[str, Any] | None) -> list[object]:
    sizes = ("resident_bytes", "peak_bytes", "weight_bytes", "cache_bytes")
    totals = model["statistics"]
    return [
        model["model"],
        worker["pid"] if worker else "-",
        model["state"],
        *(checks.format_size(worker["memory"][size]) if worker else "-" for size in sizes),
        model["running_jobs"],
        model["queued_jobs"],
        f"{totals['prefill_tokens_per_second']:.0f}",
        f"{totals['decode_tokens_per_second']:.1f}",
        f"{totals['cache_hit_rate']:.0%}",
    ]
