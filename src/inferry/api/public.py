"""Everything that `inferry` exports. A program that uses these names keeps working."""

from inferry.api.images import GeneratedImage, ImageJob, ImageModel
from inferry.api.job import Job
from inferry.api.pipeline import Pipeline
from inferry.api.session import Session
from inferry.api.text import TextModel
from inferry.core.chat import ToolCall
from inferry.core.errors import (
    BusyError,
    CheckpointError,
    ContextLengthError,
    DownloadError,
    Failure,
    InferryError,
    InvalidRequestError,
    JobCancelledError,
    JobNotFoundError,
    LimitError,
    MemoryBudgetError,
    ModelNotFoundError,
    OverloadedError,
    ShutdownError,
    StorageError,
    UnsupportedModelError,
    WorkerError,
)
from inferry.core.events import Cancelled, Completed, Event, Failed, Progress, ToolCallDelta, Update
from inferry.core.generation import Alternative, Choice, Generation, Timings, TokenLogprob, Usage
from inferry.core.images import ImageSettings, StageUpdate
from inferry.core.limits import Limits
from inferry.core.results import (
    BatchSummary,
    ModelInfo,
    Perplexity,
    PipelineInfo,
    TensorInfo,
    Tokenization,
)
from inferry.core.status import JobStatus, Statistics, Status, Timer

__all__ = [
    "Alternative",
    "BatchSummary",
    "BusyError",
    "Cancelled",
    "CheckpointError",
    "Choice",
    "Completed",
    "ContextLengthError",
    "DownloadError",
    "Event",
    "Failed",
    "Failure",
    "GeneratedImage",
    "Generation",
    "ImageJob",
    "ImageModel",
    "ImageSettings",
    "InferryError",
    "InvalidRequestError",
    "Job",
    "JobCancelledError",
    "JobNotFoundError",
    "JobStatus",
    "LimitError",
    "Limits",
    "MemoryBudgetError",
    "ModelInfo",
    "ModelNotFoundError",
    "OverloadedError",
    "Perplexity",
    "Pipeline",
    "PipelineInfo",
    "Progress",
    "Session",
    "ShutdownError",
    "StageUpdate",
    "Statistics",
    "Status",
    "StorageError",
    "TensorInfo",
    "TextModel",
    "Timer",
    "Timings",
    "TokenLogprob",
    "Tokenization",
    "ToolCall",
    "ToolCallDelta",
    "UnsupportedModelError",
    "Update",
    "Usage",
    "WorkerError",
]
