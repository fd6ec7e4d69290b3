"""What a session says about itself."""

from typing import Literal

import msgspec

from inferry.core.reports import CacheUse, Step
from inferry.core.results import PipelineResult

JobPhase = Literal[
    "queued",
    "loading",
    "prefill",
    "encode",
    "denoise",
    "decode",
    "reading",  # A whole document, whose pages are jobs too.
    "completed",
    "cancelled",
    "failed",
]
ModelState = Literal["unloaded", "backoff", "loading", "busy", "idle"]


class JobStatus(msgspec.Struct, frozen=True, kw_only=True):
    """One job, as it stands at the moment."""

    id: str
    model: str
    state: JobPhase
    created: int  # Unix time.
    seconds: float
    prompt_tokens: int
    completion_tokens: int
    step: int | None = None  # Out of `total`: of an image job's stage, or of a document's pages.
    total: int | None = None
    parent: str | None = None  # The id of the document's job, for a job that does a part of it.


class Timer(msgspec.Struct, frozen=True):
    """The time that some repeated piece of work has taken."""

    total_seconds: float = 0.0
    count: int = 0
    mean_seconds: float = 0.0

    def plus(self, seconds: float, count: int = 1) -> "Timer":
        total_seconds = self.total_seconds + seconds
        total_count = self.count + count
        return Timer(total_seconds, total_count, total_seconds / (total_count or 1))


class Statistics(msgspec.Struct, kw_only=True):
    """Totals for one model over all of its workers, or for one pipeline; and their means."""

    queries: int = 0  # Completed calls.
    query_seconds: float = 0.0
    documents: int = 0  # Their inputs, prompts or ranked documents.
    filtered_results: int = 0
    tokenizer: Timer = Timer()  # Counts calls. It covers preparing images too.
    model: Timer = Timer()  # Counts batches.

    completed_jobs: int = 0
    cancelled_jobs: int = 0
    failed_jobs: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    disk_cached_tokens: int = 0  # Prompt tokens that were read from the cache on disk.
    completion_tokens: int = 0
    drafted_tokens: int = 0  # Guesses that steps checked.
    accepted_tokens: int = 0  # Those that were right.
    first_tokens: int = 0
    first_token_seconds: float = 0.0
    steps: int = 0
    step_sequences: int = 0
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    tiles: int = 0
    tower_seconds: float = 0.0
    preemptions: int = 0
    loads: int = 0
    crashes: int = 0

    mean_latency_seconds: float = 0.0
    mean_first_token_seconds: float = 0.0
    mean_batch_size: float = 0.0
    prefill_tokens_per_second: float = 0.0
    decode_tokens_per_second: float = 0.0
    cache_hit_rate: float = 0.0
    draft_acceptance_rate: float = 0.0

    def add_step(self, step: Step) -> None:
        """Counts an engine step. Its time is shared between prefill and decode by their tokens."""
        if not step.sequences:
            self.tiles += step.tiles
            self.tower_seconds += step.seconds
            return
        seconds_per_token = step.seconds / (step.prefill_tokens + step.decode_tokens)
        self.model = self.model.plus(step.seconds)
        self.steps += 1
        self.step_sequences += step.sequences
        self.prefill_tokens += step.prefill_tokens
        self.prefill_seconds += seconds_per_token * step.prefill_tokens
        self.decode_tokens += step.decode_tokens
        self.decode_seconds += seconds_per_token * step.decode_tokens
        self.drafted_tokens += step.drafted_tokens
        self.accepted_tokens += step.accepted_tokens
        self.preemptions += step.preemptions
        self.disk_cached_tokens += step.disk_tokens

    def add_query(self, seconds: float, tokenizer_seconds: float, documents: int) -> None:
        self.queries += 1
        self.query_seconds += seconds
        self.documents += documents
        self.tokenizer = self.tokenizer.plus(tokenizer_seconds)

    def add_result(self, result: PipelineResult, seconds: float) -> None:
        """Counts a pipeline call. A batch that several calls share counts for each of them."""
        self.add_query(seconds, result.tokenizer_seconds, result.documents)
        self.filtered_results += result.filtered
        self.model = self.model.plus(result.model_seconds, result.batches)
        self.steps += result.batches
        self.step_sequences += result.batched

    def snapshot(self) -> "Statistics":
        """A copy in which the means and rates are filled in."""
        return msgspec.structs.replace(
            self,
            mean_latency_seconds=self.query_seconds / (self.queries or 1),
            mean_first_token_seconds=self.first_token_seconds / (self.first_tokens or 1),
            mean_batch_size=self.step_sequences / (self.steps or 1),
            prefill_tokens_per_second=self.prefill_tokens / (self.prefill_seconds or 1),
            decode_tokens_per_second=self.decode_tokens / (self.decode_seconds or 1),
            cache_hit_rate=self.cached_tokens / (self.prompt_tokens or 1),
            draft_acceptance_rate=self.accepted_tokens / (self.drafted_tokens or 1),
        )


class WorkerMemory(msgspec.Struct, frozen=True, kw_only=True):
    resident_bytes: int
    peak_bytes: int
    weight_bytes: int
    cache_bytes: int  # Of the blocks that hold tokens now.
    reserved_bytes: int  # Its share of the budget.


class WorkerStatus(msgspec.Struct, frozen=True, kw_only=True):
    """One worker process."""

    model: str
    pid: int
    state: ModelState
    backend: str | None  # None until it has loaded.
    quantization: str | None
    threads: int
    queued_jobs: int
    running_jobs: int
    memory: WorkerMemory
    blocks: CacheUse
    statistics: Statistics
    expires_at: float | None = None  # The Unix time at which idleness will unload it, if ever.


class ModelStatus(msgspec.Struct, frozen=True, kw_only=True):
    """One model that the session knows, whether or not it has a worker."""

    model: str
    source: str
    state: ModelState
    queued_jobs: int
    running_jobs: int
    statistics: Statistics


class BudgetStatus(msgspec.Struct, frozen=True, kw_only=True):
    """The memory budget, and how much of it the workers and the requests hold."""

    total_bytes: int
    worker_bytes: int
    request_bytes: int


class Status(msgspec.Struct, frozen=True, kw_only=True):
    """A whole session: its workers, its models and its budget."""

    workers: list[WorkerStatus]
    models: list[ModelStatus]  # Loaded or not.
    budget: BudgetStatus
    cores: int
    accepting: bool
