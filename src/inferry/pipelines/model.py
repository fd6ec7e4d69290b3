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
from inferry.pipelines.engine import Job
from inferry.pipelines.task import Encoder, Task
from inferry.pipelines.texts import Texts

USUAL_LENGTH = 512  # For a model that declares none.
NO_LENGTH = 10**6  # transformers writes a huge number for none.
SHORTEST_LENGTH = 8
# These count their positions from the padding token's id.
OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
BYTES_PER_VALUE = 12  # A float of the result: here, on the wire, and with the caller.


class PipelineModel:
    """Any thread may call it."""

    def __init__(
        self, checkpoint: Checkpoint, options: ModelOptions, limits: Limits, backend: EncoderBackend
    ) -> None:
        self.texts = _texts(checkpoint, options, limits, backend)
        self._encoder = encoder = Encoder(checkpoint, options, limits, backend, self.texts)
        self._tasks: dict[str, Task[Any]] = {}
        self._refusals: dict[str, Failure] = {}
        for kind in tasks.ALL:
            try:
                self._tasks[kind.name] = kind(encoder)
            except UnsupportedModelError as error:
                self._refusals[kind.name] = Failure.of(error)

    @property
    def tasks(self) -> list[str]:
        return list(self._tasks)

    def task(self, parameters: TaskParameters) -> Task[Any]:
        if refusal := self._refusals.get(name := task_of(parameters)):
            others = f" (it can do {', '.join(self._tasks)})" if self._tasks else ""
            raise UnsupportedModelError(refusal.message + others, param="model")
        self._tasks[name].check(parameters)
        return self._tasks[name]

    def inspect(self, parameters: TaskParameters, model: ModelInfo) -> PipelineInfo:
        task, backend = self.task(parameters), self._encoder.backend
        return PipelineInfo(
            task=task.name,
            model=model,
            inputs=backend.inputs,
            outputs=[each for each in backend.outputs if each.name in task.outputs],
            labels=list(task.labels),
            max_length=self.texts.max_length if self.texts else None,
            dimensions=task.dimensions(parameters) or None,
        )

    def prepare(self, request: PipelineRequest) -> tuple[Accepted, Job]:
        start, limits = time.perf_counter(), self._encoder.limits
        task, count = self.task(request.parameters), len(request.inputs)
        result = PipelineResult(
            outputs=[None] * count, dimensions=task.dimensions(request.parameters)
        )
        queries, values, held = {}, 0, 0
        for place, given in enumerate(request.inputs):
            name = f"inputs[{place}]" if count > 1 else "input"
            queries[place] = query = task.query(given, request.parameters, name)
            result.documents += query.documents
            result.tokens += sum(len(item[TOKENS]) for item in query.items if TOKENS in item)
            held += sum(tensor.nbytes for item in query.items for tensor in item.values())
            limits.enforce("input_tokens", result.tokens, "inputs", "tokens or more")
            limits.enforce(
                "output_values", values := values + query.values, "the result", "values or more"
            )
        result.tokenizer_seconds = time.perf_counter() - start
        return Accepted(result.tokens, held + BYTES_PER_VALUE * values), Job(
            task.outputs, queries, result
        )

    def tokenize(self, request: TokenizeRequest) -> Tokenization:
        texts, prompt = self._need_texts(), request.prompt
        if not isinstance(prompt, TextPrompt):
            checks.refuse("prompt", "text, since the model is an encoder", prompt)
        size = len(prompt.text) + len(request.pair or "")
        self._encoder.limits.enforce("tokenize_characters", size, "prompt", "characters")
        encoding = texts.tokenizer.encode_parts(
            prompt.text if request.pair is None else (prompt.text, request.pair),
            add_special_tokens=prompt.add_special_tokens,
            offsets=True,
        )
        if request.details:
            return details_of(encoding, texts.max_length)
        return Tokenization(tokens=encoding.ids, context=texts.max_length)

    def detokenize(self, tokens: list[int]) -> Detokenization:
        tokenizer = self._need_texts().tokenizer
        self._encoder.limits.enforce("tokenize_characters", len(tokens), "tokens", "tokens")
        checks.integer("tokens", max(tokens, default=0), 0, tokenizer.size - 1)
        return Detokenization(tokenizer.decode(tokens))

    def _need_texts(self) -> Texts:
        if self.texts is None:
            raise InvalidRequestError(
                f"{self._encoder.checkpoint.source} reads no text", param="model"
            )
        return self.texts


def _texts(
    checkpoint: Checkpoint, options: ModelOptions, limits: Limits, backend: EncoderBackend
) -> Texts | None:
    names = {each.name for each in backend.inputs}
    if TOKENS not in names:
        return None
    settings, config = recipe.read_text_settings(checkpoint), checkpoint.config
    tokenizer = Tokenizer(checkpoint, settings.tokenizer_args | settings.processor_kwargs)
    if isinstance(rows := config.get("vocab_size"), int) and tokenizer.size > rows:
        raise CheckpointError(
            f"the tokenizer of {checkpoint.source} has {tokenizer.size} tokens, "
            f"and its model {rows}"
        )
    positions = config.get("max_position_embeddings")
    if isinstance(positions, int) and config.get("model_type") in OFFSET_POSITIONS:
        positions -= kinds.pad_token_of(checkpoint) + 1
    declared = settings.max_seq_length
    declared = declared or tokenizer.config.get("model_max_length", tokenizer.config.get("max_len"))
    bounds = (declared, positions, backend.max_length)
    length = min(
        (int(each) for each in bounds if isinstance(each, int | float) and 0 < each < NO_LENGTH),
        default=USUAL_LENGTH,
    )
    if (length := min(length, options.context or length)) < SHORTEST_LENGTH:
        checks.refuse("context", f"at least {SHORTEST_LENGTH} tokens for an encoder", length)
    return Texts(tokenizer, length, limits, typed=TOKEN_TYPES in names, truncates=options.truncate)
