"""Jobs, telemetry and liveness."""

import contextlib
import os

import msgspec
from starlette.responses import Response

from inferry import __version__
from inferry.core.errors import JobNotFoundError, ShutdownError
from inferry.protocols.base import Route
from inferry.protocols.responses import json_response
from inferry.server.call import HttpCall
from inferry.system import host


async def health(call: HttpCall) -> Response:
    """Liveness. It needs no key, and is a 503 while the server drains."""
    if not call.supervisor.accepting:
        raise ShutdownError("the server is shutting down")
    return json_response({"status": "ok"})


async def system(call: HttpCall) -> Response:
    """Workers with their memory and statistics, queues, the memory budget and the limits."""
    resident, peak = host.process_memory(os.getpid())
    server = {
        "pid": os.getpid(),
        "version": __version__,
        "resident_bytes": resident,
        "peak_bytes": peak,
    }
    status = msgspec.structs.asdict(call.supervisor.status())
    return json_response(status | {"server": server, "limits": call.supervisor.limits})


async def list_jobs(call: HttpCall) -> Response:
    """The unfinished jobs, oldest first."""
    jobs = sorted(call.supervisor.jobs(), key=lambda job: -job.seconds)
    return json_response({"object": "list", "data": jobs})


async def cancel_job(call: HttpCall) -> Response:
    """Cancels a job, whose reply ends normally. An unknown or finished id is a 404.

    Where several requests sent one `X-Request-Id`, that id cancels the oldest unfinished one.
    """
    named = call.path_params["id"]
    for job_id in call.job_ids.requested_as(named):
        with contextlib.suppress(JobNotFoundError):
            return json_response(call.supervisor.cancel_by_id(job_id))
    return json_response(call.supervisor.cancel_by_id(named))


ROUTES = [
    Route("GET", "/health", health, public=True),
    Route("GET", "/v1/system", system),
    Route("GET", "/v1/jobs", list_jobs),
    Route("POST", "/v1/jobs/{id:path}/cancel", cancel_job),
]
