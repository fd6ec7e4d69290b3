"""A loaded encoder: it checks requests, and turns them into jobs or answers."""

import time
from typing import Any

from inferry.backends.encoder import TOKEN_TYPES, TOKENS, EncoderBackend
from inferry.checkpoints import kinds, recipe
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tokenizer import Tokenizer, details_of
from inferry.core import checks
from inferry.core.errors import CheckpointError, Failure, InvalidRequestError, UnsupportedModelError
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.reports import Accepted
from inferry.core.requests import PipelineRequest, TextPrompt, TokenizeRequest
from inferry.core.results import (
    Detokenization,
    ModelInfo,
    PipelineInfo,
    PipelineResult,
    Tokenization,
)
from inferry.core.tasks import TaskParameters, task_of
from inferry.pipelines import tasks
from inferry.pipelines.engine import PipelineJob
from inferry.pipelines.task import LoadedEncoder, Task
from inferry.pipelines.texts import TextPreprocessor

USUAL_LENGTH = 512  # For a model that declares none.
NO_LENGTH = 10**6  # transformers writes a huge number for none.
SHORTEST_LENGTH = 8
# These count their positions from the padding token's id.
OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
BYTES_PER_ENCODED_TOKEN = 150  # Its piece, offsets and masks, as the tokenizer keeps them.
BYTES_PER_VALUE = 12  # A float of the result: here, on the wire, and with the caller.


class PipelineModel:
    """An encoder with all the tasks that it can do. Any thread may call it."""

    def __init__(
        self, checkpoint: Checkpoint, options: ModelOptions, limits: Limits, backend: EncoderBackend
    ) -> None:
        self.texts = _text_preprocessor(checkpoint, options, limits, backend)
        self._encoder = LoadedEncoder(checkpoint, options, limits, backend, self.texts)
        self._tasks: dict[str, Task[Any]] = {}
        self._refusals: dict[str, Failure] = {}
        for kind in tasks.ALL:
            try:
                self._tasks[kind.name] = kind(self._encoder)
            except UnsupportedModelError as error:
                self._refusals[kind.name] = Failure.of(error)

    @property
    def tasks(self) -> list[str]:
        return list(self._tasks)

    def task(self, parameters: TaskParameters) -> Task[Any]:
        """The task that the parameters are for, once it has checked them."""
        name = task_of(parameters)
        if refusal := self._refusals.get(name):
            others = f" (it can do {', '.join(self._tasks)})" if self._tasks else ""
            raise UnsupportedModelError(refusal.message + others, param="model")
        self._tasks[name].check(parameters)
        return self._tasks[name]

    def inspect(self, parameters: TaskParameters, model: ModelInfo) -> PipelineInfo:
        task = self.task(parameters)
        backend = self._encoder.backend
        return PipelineInfo(
            task=task.name,
            model=model,
            inputs=backend.inputs,
            outputs=[each for each in backend.outputs if each.name in task.outputs],
            labels=list(task.labels),
            max_length=self.texts.max_length if self.texts else None,
            dimensions=task.dimensions(parameters) or None,
        )

    def prepare(self, request: PipelineRequest) -> tuple[Accepted, PipelineJob]:
        """Turns every input into items, and stops as soon as they are past a limit."""
        start = time.perf_counter()
        limits = self._encoder.limits
        task = self.task(request.parameters)
        count = len(request.inputs)
        result = PipelineResult(
            outputs=[None] * count, dimensions=task.dimensions(request.parameters)
        )
        inputs = {}
        output_values = 0
        item_bytes = 0
        for index, given in enumerate(request.inputs):
            name = f"inputs[{index}]" if count > 1 else "input"
            prepared = task.prepare(given, request.parameters, name)
            inputs[index] = prepared
            result.documents += prepared.documents
            output_values += prepared.values
            for item in prepared.items:
                result.tokens += len(item.get(TOKENS, ()))
                item_bytes += sum(tensor.nbytes for tensor in item.values())
            limits.enforce("input_tokens", result.tokens, "inputs", "tokens or more")
            limits.enforce("output_values", output_values, "the result", "values or more")
        result.tokenizer_seconds = time.perf_counter() - start
        held_bytes = item_bytes + BYTES_PER_VALUE * output_values
        if task.keeps_encodings:
            held_bytes += BYTES_PER_ENCODED_TOKEN * result.tokens
        accepted = Accepted(result.tokens, held_bytes)
        return accepted, PipelineJob(task.outputs, inputs, result)

    def tokenize(self, request: TokenizeRequest) -> Tokenization:
        texts = self._require_texts()
        prompt = request.prompt
        if not isinstance(prompt, TextPrompt):
            checks.refuse("prompt", "text, since the model is an encoder", prompt)
        encoding = texts.tokenizer.encode_parts(
            prompt.text if request.pair is None else (prompt.text, request.pair),
            add_special_tokens=prompt.add_special_tokens,
            offsets=request.details,
        )
        if request.details:
            return details_of(encoding, texts.max_length)
        return Tokenization(tokens=encoding.ids, context=texts.max_length)

    def detokenize(self, tokens: list[int]) -> Detokenization:
        tokenizer = self._require_texts().tokenizer
        self._encoder.limits.enforce("tokenize_characters", len(tokens), "tokens", "tokens")
        checks.integer("tokens", max(tokens, default=0), 0, tokenizer.size - 1)
        size = tokenizer.decoded_size(tokens)
        self._encoder.limits.enforce("detokenize_bytes", size, "tokens", "bytes of text")
        return Detokenization(tokenizer.decode(tokens))

    def _require_texts(self) -> TextPreprocessor:
        if self.texts is None:
            raise InvalidRequestError(
                f"{self._encoder.checkpoint.source} reads no text", param="model"
            )
        return self.texts


def _text_preprocessor(
    checkpoint: Checkpoint, options: ModelOptions, limits: Limits, backend: EncoderBackend
) -> TextPreprocessor | None:
    names = {each.name for each in backend.inputs}
    if TOKENS not in names:
        return None
    settings = recipe.read_text_settings(checkpoint)
    tokenizer = Tokenizer(checkpoint, settings.tokenizer_args | settings.processor_kwargs)
    rows = checkpoint.config.get("vocab_size")
    if isinstance(rows, int) and tokenizer.size > rows:
        raise CheckpointError(
            f"the tokenizer of {checkpoint.source} has {tokenizer.size} tokens, "
            f"and its model {rows}"
        )
    length = max_text_length(checkpoint, options, backend.max_length)
    if length < SHORTEST_LENGTH:
        checks.refuse("context", f"at least {SHORTEST_LENGTH} tokens for an encoder", length)
    return TextPreprocessor(
        tokenizer, length, limits, has_type_ids=TOKEN_TYPES in names, truncates=options.truncate
    )


def max_text_length(
    checkpoint: Checkpoint, options: ModelOptions, backend_bound: int | None = None
) -> int:
    """The least of the declared length, the model's positions, and the other two's bounds."""
    settings = recipe.read_text_settings(checkpoint)
    declared: object = settings.max_seq_length
    if not declared:
        config = checkpoint.read_optional("tokenizer_config.json")
        config |= settings.tokenizer_args | settings.processor_kwargs
        declared = config.get("model_max_length", config.get("max_len"))
    positions = checkpoint.config.get("max_position_embeddings")
    if isinstance(positions, int) and checkpoint.config.get("model_type") in OFFSET_POSITIONS:
        positions -= kinds.pad_token_of(checkpoint) + 1
    bounds = [
        int(bound)
        for bound in (declared, positions, backend_bound)
        if isinstance(bound, int | float) and 0 < bound < NO_LENGTH
    ]
    length = min(bounds, default=USUAL_LENGTH)
    return min(length, options.context or length)
