"""How a session shares the machine."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from inferry.core import checks
from inferry.core.limits import Limits
from inferry.system import host

SHARE_OF_MEMORY = 0.8
IDLE_TRIM_SECONDS = 60.0
IDLE_UNLOAD_SECONDS = 300.0
MOST_IDLE_SECONDS = 1e9

IdleSeconds = float | Literal["never"]


def idle_seconds(name: str, value: object) -> float:
    """Checks a time of idleness, which may be a flag's text. Never is infinity."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = math.inf if value.strip().lower() == "never" else float(value)
    if isinstance(value, str):
        checks.refuse(name, 'a number of seconds, or "never"', value)
    if value == math.inf:
        return math.inf
    return checks.number(name, value, 0, MOST_IDLE_SECONDS)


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
        idle_trim: float | str,
        idle_unload: float | str,
        limits: Limits | Mapping[str, Any] | None,
    ) -> "Settings":
        if memory is None:
            memory = int(host.usable_memory() * SHARE_OF_MEMORY)
        if max_active_jobs is None:
            max_active_jobs = checks.LARGEST_INT32
        return cls(
            memory=checks.size("memory", memory),
            max_active_jobs=checks.integer("max_active_jobs", max_active_jobs, 1),
            idle_trim=idle_seconds("idle_trim", idle_trim),
            idle_unload=idle_seconds("idle_unload", idle_unload),
            limits=checks.record("limits", limits or {}, Limits),
        )
