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
from inferry.core.generation import (
    Alternative,
    Choice,
    Generation,
    Timings,
    TokenLogprob,
    ToolRun,
    Usage,
)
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
from inferry.core.task_outputs import Answer, Detection, Entity, Label, LabelScores, RankedDocument

__all__ = [
    "Alternative",
    "Answer",
    "BatchSummary",
    "BusyError",
    "Cancelled",
    "CheckpointError",
    "Choice",
    "Completed",
    "ContextLengthError",
    "Detection",
    "DownloadError",
    "Entity",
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
    "Label",
    "LabelScores",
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
    "RankedDocument",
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
    "ToolRun",
    "UnsupportedModelError",
    "Update",
    "Usage",
    "WorkerError",
]
