"""`inferry ps`: what a running server is doing."""

import contextlib
from typing import Annotated, Any

from typer import Option

from inferry.cli import options, terminal
from inferry.core import checks
from inferry.core.errors import InferryError
from inferry.core.options import DEFAULT_PORT

TIMEOUT_SECONDS = 10
HEADINGS = "MODEL PID STATE RESIDENT PEAK WEIGHTS CACHE RUNNING QUEUED PREFILL/S DECODE/S HITS"
JOB_HEADINGS = "JOB MODEL STATE SECONDS TOKENS"


def ps(
    url: Annotated[
        str | None, Option(envvar="INFERRY_URL", metavar="ADDRESS", help="The server's address.")
    ] = None,
    port: Annotated[
        int, Option(metavar="N", help="Its port, if it is on this machine.")
    ] = DEFAULT_PORT,
    api_key: options.ApiKey = None,
    as_json: options.Json = False,
) -> None:
    """Show a running server's workers and jobs."""
    base = (url or f"http://127.0.0.1:{port}").rstrip("/").removesuffix("/v1")
    if not base.startswith(("http://", "https://")):
        checks.refuse("url", "an address that begins with http:// or https://", base)
    system = _get(base, "/v1/system", api_key, expected_key="workers")
    jobs = _get(base, "/v1/jobs", api_key, expected_key="data")["data"]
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


def _get(base: str, path: str, api_key: str | None, expected_key: str) -> Any:
    """The route's JSON. One that lacks `expected_key` comes from some other kind of server."""
    import http.client
    import json
    from urllib.parse import urlsplit

    # No proxy and no redirect, so that the key goes only where the user said.
    try:
        parts = urlsplit(base)
        connection: http.client.HTTPConnection
        if parts.scheme == "https":
            connection = http.client.HTTPSConnection(parts.netloc, timeout=TIMEOUT_SECONDS)
        else:
            connection = http.client.HTTPConnection(parts.netloc, timeout=TIMEOUT_SECONDS)
        headers = {"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
        connection.request("GET", parts.path + path, headers=headers)
        with connection.getresponse() as response:
            data = response.read()
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InferryError(f"no server answers at {base}: {error}") from None
    with contextlib.suppress(ValueError, LookupError, TypeError):
        reply = json.loads(data)
        if response.status != 200:
            raise InferryError(f"{base} refuses: {reply['error']['message']}")
        if isinstance(reply, dict) and expected_key in reply:
            return reply
    raise InferryError(f"what answers at {base} is no Inferry server")
