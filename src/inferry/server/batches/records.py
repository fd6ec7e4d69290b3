"""Files and batches. As JSON, these records are both OpenAI's replies and the stored format."""

import re
import time
from typing import Annotated, Literal

import msgspec

from inferry.core import checks
from inferry.protocols.fields import Body

Status = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "completed",
    "failed",
    "expired",
    "cancelling",
    "cancelled",
]
RUNNING: tuple[Status, ...] = ("validating", "in_progress")
ENDED: tuple[Status, ...] = ("completed", "failed", "expired", "cancelled")
WINDOW_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
Metadata = Annotated[
    dict[Annotated[str, msgspec.Meta(max_length=64)], Annotated[str, msgspec.Meta(max_length=512)]],
    msgspec.Meta(max_length=16),
]


def now() -> int:
    return int(time.time())


def window_seconds(window: str) -> int:
    """OpenAI has only "24h". On a CPU, a batch may well need longer."""
    found = re.fullmatch("([1-9][0-9]{0,4})([smhd])", window)
    if not found:
        checks.refuse("completion_window", "a time such as 24h, 90m or 30d", window)
    return int(found[1]) * WINDOW_UNITS[found[2]]


class Expiry(msgspec.Struct):
    seconds: Annotated[int, msgspec.Meta(ge=1, le=2**31)]
    anchor: Literal["created_at"] = "created_at"


class BatchBody(Body, kw_only=True):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None


class File(msgspec.Struct, kw_only=True, omit_defaults=True, tag="file", tag_field="object"):
    id: str
    bytes: int
    created_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"]
    expires_at: int | None = None

    @classmethod
    def new(
        cls,
        file_id: str,
        size: int,
        name: str,
        purpose: Literal["batch", "batch_output"],
        lifetime: int | None,
    ) -> "File":
        created = now()
        return cls(
            id=file_id,
            bytes=size,
            created_at=created,
            filename=name,
            purpose=purpose,
            status="processed",
            expires_at=created + lifetime if lifetime else None,
        )


class Counts(msgspec.Struct, frozen=True):
    total: int = 0
    completed: int = 0
    failed: int = 0


class Problem(msgspec.Struct, frozen=True):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Problems(msgspec.Struct, frozen=True, tag="list", tag_field="object"):
    data: list[Problem]


class Batch(msgspec.Struct, kw_only=True, omit_defaults=True, tag="batch", tag_field="object"):
    id: str
    endpoint: str
    input_file_id: str
    completion_window: str
    status: Status
    created_at: int
    request_counts: Counts
    metadata: Metadata | None
    errors: Problems | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    expires_at: int | None = None  # One that was made under schema 1 has none, and never expires.
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None

    def move_to(self, status: Status) -> None:
        self.status = status
        setattr(self, f"{status}_at", now())


class BatchTerms(msgspec.Struct, frozen=True):
    """What is stored with a batch for running it, and not shown to clients."""

    served: dict[str, str]  # The source of each model that there was when it was made, in order.
    output_lifetime: int | None = None

    def are_met_by(self, sources: dict[str, str]) -> bool:
        """Whether a server with these models has all that the batch was made for."""
        return sources.items() >= self.served.items()
