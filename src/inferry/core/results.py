"""What jobs other than generations give back."""

from typing import Any, Literal, NamedTuple

import msgspec

from inferry.core.images import ImageDefaults
from inferry.core.sampling import Sampling

ModelKind = Literal["text", "pipeline", "image"]


class Perplexity(msgspec.Struct, frozen=True):
    """A model's perplexity on a text, and how much of the text was scored."""

    perplexity: float
    windows: int
    scored_tokens: int


class Tokenization(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """A prompt's token ids. The other lists are filled only where details were asked for."""

    tokens: list[int]
    context: int
    pieces: list[str] = []
    offsets: list[tuple[int, int]] = []  # In characters.
    word_ids: list[int | None] = []
    type_ids: list[int] = []
    attention_mask: list[int] = []
    special_tokens_mask: list[int] = []


class TokenCount(msgspec.Struct, frozen=True, tag=True):
    """How many tokens a prompt has, with its tools and images."""

    count: int


class Detokenization(msgspec.Struct, frozen=True, tag=True):
    text: str


class Cost(NamedTuple):
    """What an op took, and the least that it had to read and multiply."""

    seconds: float = 0.0
    bytes: float = 0.0
    byte_products: float = 0.0
    float_products: float = 0.0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(self, other, strict=True)))


class Profile(msgspec.Struct, frozen=True, tag=True):
    """What each op of a backend has cost."""

    costs: dict[str, Cost]  # By op.


class TokenizerInfo(msgspec.Struct, frozen=True, kw_only=True):
    tokenizer_class: str | None
    special_tokens: dict[str, str]  # By role: bos_token, eos_token and so on.
    chat_template: str | None


class ModelInfo(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """A loaded model: what it is, what it can do, and how it runs."""

    source: str
    revision: str | None
    architecture: str
    tasks: list[str]  # What it can do: `text`, `vision`, `text-to-image` or pipeline tasks.
    backend: str
    device: str
    quantization: str
    reason: str  # Why this backend.
    instruction_set: str  # Of the native kernels.
    threads: int
    weight_bytes: int
    cache_bytes: int = 0  # The most that the cache may grow to.
    context: int = 0  # 0, and no tokenizer, for a model that reads no text.
    vocab_size: int = 0
    tokenizer: TokenizerInfo | None = None
    defaults: Sampling = Sampling()
    image_defaults: ImageDefaults | None = None
    staged: bool = False  # Whether an image model's parts take turns in memory.
    kv: str = ""  # How a native decoder's cache keeps keys and values.
    draft: str = ""  # Its draft model's source, or "prediction head".

    def summary(self) -> str:
        place = self.instruction_set or self.device
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        text = f"{self.backend} backend ({place}, {threads}), {self.quantization}"
        if self.context:
            text += f", context {self.context}"
        if self.kv:
            text += f", {self.kv} cache"
        if self.draft:
            text += f", drafts from {self.draft}"
        if self.staged:
            text += ", staged"
        return f"{text}; {self.reason}"


class TensorInfo(msgspec.Struct, frozen=True):
    """One input or output of an encoder."""

    name: str
    type: str
    shape: list[int | str]  # A name stands for a size that varies.


class PipelineInfo(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """A model as one task uses it: its tensors, its labels and its sizes."""

    task: str
    model: ModelInfo
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    labels: list[str | int]
    max_length: int | None  # In tokens.
    dimensions: int | None  # Of an embedding.


class PipelineResult(msgspec.Struct, tag=True, kw_only=True):
    """An output for each input, and what they took."""

    outputs: list[Any]  # An embedding is little-endian float32 bytes, `dimensions` to a vector.
    dimensions: int = 0
    tokens: int = 0
    documents: int = 0
    filtered: int = 0  # Results that a threshold, a top-k or an ignored label left out.
    tokenizer_seconds: float = 0.0
    model_seconds: float = 0.0  # Its share of each batch.
    batches: int = 0
    batched: int = 0  # The sequences in those batches, other requests' too.


Answer = (
    Tokenization | TokenCount | Detokenization | Profile | ModelInfo | PipelineInfo | PipelineResult
)


class BatchSummary(msgspec.Struct, frozen=True):
    """How many rows a batch file has, and what has become of them so far."""

    rows: int = 0
    completed: int = 0
    failed: int = 0
    resumed: int = 0  # Of the completed rows, those that an earlier run had finished.
    outdated: int = 0  # Earlier results of rows that have changed since. They are in OUTPUT.old.
    first_error: str | None = None
