"""The session: every model, job and worker of one program."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Self

from inferry.api.text import TextModel
from inferry.core import checks
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import DEFAULT_MODEL, ModelOptions
from inferry.core.status import JobStatus, Status
from inferry.service.settings import IDLE_TRIM_SECONDS, IDLE_UNLOAD_SECONDS, Settings
from inferry.service.supervisor import Supervisor


class Session:
    """Runs each model in a worker process of its own. Any thread or event loop may use it.

    `memory` is the budget for workers, caches and results: bytes, or text such as "8GB"; by
    default 80% of the machine or its cgroup. An idle worker gives its cache back after `idle_trim`
    seconds, and exits after `idle_unload`. `on_progress` hears of downloads and first loads, in
    another thread. Workers end with the program, at the latest.
    """

    def __init__(
        self,
        *,
        memory: int | str | None = None,
        max_active_jobs: int | None = None,
        idle_trim: float = IDLE_TRIM_SECONDS,
        idle_unload: float = IDLE_UNLOAD_SECONDS,
        limits: Limits | Mapping[str, int] | None = None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> None:
        settings = Settings.of(memory, max_active_jobs, idle_trim, idle_unload, limits)
        self._supervisor = Supervisor(settings, on_progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown(force=True)

    def text(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        name: str | None = None,
        quant: str | None = None,
        backend: str | None = None,
        device: str | None = None,
        context: int | None = None,
        cache_tokens: int | None = None,
        threads: int | None = None,
        tool_format: str | None = None,
        defaults: Mapping[str, Any] | None = None,
        download: bool = True,
    ) -> TextModel:
        """A text model from a hub name or a folder. The same arguments give the same worker."""
        values = {
            "quant": quant,
            "backend": backend,
            "device": device,
            "context": context,
            "cache_tokens": cache_tokens,
            "threads": threads,
            "tool_format": tool_format,
            "defaults": defaults,
            "download": download,
        }
        name = None if name is None else checks.record("name", name, str)
        name = self._supervisor.register(ModelOptions.of(model, values), name)
        return TextModel(self._supervisor, name)

    def jobs(self) -> list[JobStatus]:
        """The unfinished jobs, oldest first."""
        return self._supervisor.jobs()

    def cancel(self, job_id: str) -> JobStatus:
        """Raises `JobNotFoundError` for a job that is unknown or has ended."""
        return self._supervisor.cancel_by_id(job_id)

    def status(self) -> Status:
        """Workers with their memory, queues and statistics, and the memory budget."""
        return self._supervisor.status()

    def shutdown(self, *, force: bool = False) -> None:
        """Ends every worker, for good. Unfinished jobs refuse it, unless `force` cancels them."""
        self._supervisor.shutdown(force)


def supervisor_of(session: Session) -> Supervisor:
    """For our own front doors, which make typed requests that the handles have no method for."""
    return session._supervisor
