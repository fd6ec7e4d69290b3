"""How a session shares the machine."""

from collections.abc import Mapping
from typing import Any

import msgspec

from inferry.core import checks
from inferry.core.limits import Limits
from inferry.system import host

SHARE_OF_MEMORY = 0.8
IDLE_TRIM_SECONDS = 60.0
IDLE_UNLOAD_SECONDS = 300.0


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A session's settings, checked and with their defaults filled in."""

    memory: int
    max_active_jobs: int
    idle_trim: float
    idle_unload: float
    limits: Limits

    @classmethod
    def of(
        cls,
        memory: int | str | None,
        max_active_jobs: int | None,
        idle_trim: float,
        idle_unload: float,
        limits: Limits | Mapping[str, Any] | None,
    ) -> "Settings":
        if memory is None:
            memory = int(host.usable_memory() * SHARE_OF_MEMORY)
        if max_active_jobs is None:
            max_active_jobs = checks.LARGEST_INT32
        return cls(
            memory=checks.size("memory", memory),
            max_active_jobs=checks.integer("max_active_jobs", max_active_jobs, 1),
            idle_trim=checks.number("idle_trim", idle_trim, 0),
            idle_unload=checks.number("idle_unload", idle_unload, 0),
            limits=checks.record("limits", limits or {}, Limits),
        )
