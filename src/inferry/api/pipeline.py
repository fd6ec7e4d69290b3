"""The handle of one encoder task on one model."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Self

from inferry.api.handle import Handle
from inferry.core import checks, requests, tasks
from inferry.core.chat import ImageInput
from inferry.core.errors import (
    ContextLengthError,
    InferryError,
    InvalidRequestError,
    LimitError,
    MemoryBudgetError,
    ShutdownError,
    WorkerError,
)
from inferry.core.options import ModelOptions
from inferry.core.results import PipelineInfo, PipelineResult, Tokenization
from inferry.core.status import Statistics
from inferry.protocols.openai import pipelines
from inferry.service.job_state import JobState
from inferry.service.supervisor import Supervisor

# For `map`: the inputs of one job, and the jobs in flight. One is tokenized while another runs.
CHUNK, PICTURES_CHUNK, CHUNKS_AT_ONCE = 128, 8, 2
Read = tasks.Input | InferryError
# The errors that one input can cause. Any other would befall the rest too.
OF_AN_INPUT = {
    kind.code
    for kind in (
        InferryError,
        InvalidRequestError,
        ContextLengthError,
        LimitError,
        MemoryBudgetError,
        WorkerError,
    )
}


class Pipeline(Handle):
    """Made by `Session.pipeline`. Call it with one input, or with a list for a list of outputs.

    Keywords are the task's parameters, and override those that it was made with.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        task: str,
        options: ModelOptions,
        name: str | None,
        parameters: Mapping[str, Any],
    ) -> None:
        self.task, self._defaults = task, dict(parameters)
        request = requests.InspectRequest(self._parameters({}))
        super().__init__(supervisor, supervisor.hold(options))
        self.name = name or f"{task} on {self._model}"
        self._statistics, self._lock, self._closed = Statistics(), threading.Lock(), False
        self._tickets: weakref.WeakSet[JobState] = weakref.WeakSet()
        try:
            self._info = self._ask(request, PipelineInfo)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def model(self) -> str:
        return self._model

    @property
    def backend(self) -> str:
        return self._info.model.backend

    def metadata(self) -> PipelineInfo:
        """The model's inputs and outputs with their shapes, its labels and its maximum length."""
        return self._info

    def statistics(self) -> Statistics:
        """Of this pipeline's completed calls. `Session.status` has the whole model's."""
        with self._lock:
            return self._statistics.snapshot()

    def __call__(self, inputs: Any, **parameters: Any) -> Any:
        """Embeddings come as NumPy arrays."""
        request, is_one = self._request(inputs, parameters)
        (ticket,) = self._run([request])
        outputs = self._outputs(ticket, request.parameters)
        return outputs[0] if is_one else outputs

    async def call_async(self, inputs: Any, **parameters: Any) -> Any:
        """As a call. Cancelling the awaiting task cancels the job."""
        request, is_one = self._request(inputs, parameters)
        ticket = self._submit(request)
        try:
            await ticket.wait_async()
        finally:
            self._supervisor.cancel(ticket)
        outputs = self._outputs(ticket, request.parameters)
        return outputs[0] if is_one else outputs

    def map(
        self, inputs: Iterable[Any], *, return_errors: bool = False, **parameters: Any
    ) -> Iterator[Any]:
        """Streams any number of inputs in flat memory, and gives their outputs in order.

        With `return_errors`, a bad input gives its `InferryError` in place of an output.
        """
        chosen, limits = self._parameters(parameters), self._supervisor.limits
        sees = isinstance(chosen, tasks.ImageClassification | tasks.ObjectDetection)
        size = min(PICTURES_CHUNK, limits.images) if sees else min(CHUNK, limits.inputs)
        read = (self._read(each, chosen) for each in inputs)
        flying: deque[tuple[list[Read], JobState | InferryError]] = deque()
        try:
            while True:
                while len(flying) < CHUNKS_AT_ONCE and (chunk := list(islice(read, size))):
                    flying.append((chunk, self._try(chunk, chosen)))
                if not flying:
                    return
                for output in self._collect(*flying[0], chosen):
                    if isinstance(output, InferryError) and not return_errors:
                        raise output
                    yield output
                flying.popleft()
        finally:
            for _, ticket in flying:
                if isinstance(ticket, JobState):
                    self._supervisor.cancel(ticket)

    def tokenize(self, text: str, text_pair: str | None = None) -> Tokenization:
        """Tokens and ids, type ids, masks, character offsets and word ids. Nothing is cut."""
        prompt = requests.TextPrompt(checks.record("text", text, str))
        pair = None if text_pair is None else checks.record("text_pair", text_pair, str)
        return self._ask(requests.TokenizeRequest(prompt, True, pair), Tokenization)

    def close(self) -> None:
        """Cancels its jobs. Closing a model's last pipeline frees the weights."""
        with self._lock:
            was_closed, self._closed, tickets = self._closed, True, list(self._tickets)
        for ticket in tickets:
            self._supervisor.cancel(ticket)
        if not was_closed:
            self._supervisor.let_go(self._model)

    def _submit(self, request: requests.Request) -> JobState:
        with self._lock:
            if self._closed:
                raise ShutdownError(f"the pipeline {self.name} is closed")
            self._tickets.add(ticket := super()._submit(request))
        return ticket

    def _parameters(self, given: Mapping[str, Any]) -> tasks.TaskParameters:
        return pipelines.read_parameters(self.task, {**self._defaults, **given})

    def _request(
        self, inputs: Any, given: Mapping[str, Any]
    ) -> tuple[requests.PipelineRequest, bool]:
        parameters = self._parameters(given)
        if hasattr(inputs, "columns") and hasattr(inputs, "to_dict"):  # A pandas table.
            by_name = len(self._info.inputs) > 1
            inputs = inputs.to_dict("records") if by_name else inputs.to_numpy()
        elif isinstance(inputs, Iterator):
            inputs = list(islice(inputs, self._supervisor.limits.inputs + 1))
        request = pipelines.pipeline_request(inputs, parameters, _read_image)
        return request, pipelines.is_one_input(inputs, parameters)

    def _outputs(self, ticket: JobState, parameters: tasks.TaskParameters) -> Any:
        result = ticket.answer_as(PipelineResult)
        with self._lock:
            self._statistics.add_result(result, ticket.seconds)
            self._statistics.completed_jobs += 1
            self._statistics.prompt_tokens += result.tokens
        if not isinstance(parameters, tasks.FeatureExtraction):
            return result.outputs
        import numpy as np  # Other callers need not wait for it.

        parts = result.outputs if parameters.pooling == "none" else [b"".join(result.outputs)]
        arrays = [
            np.frombuffer(bytearray(data), "<f4").reshape(-1, result.dimensions) for data in parts
        ]
        return arrays if parameters.pooling == "none" else arrays[0]

    def _read(self, given: object, parameters: tasks.TaskParameters) -> Read:
        """An error among the inputs stands for itself, so that a reader keeps its rows' order."""
        try:
            return (
                given
                if isinstance(given, InferryError)
                else pipelines.read_input(given, parameters, "input", _read_image)
            )
        except InvalidRequestError as error:
            return error

    def _try(self, chunk: list[Read], parameters: tasks.TaskParameters) -> JobState | InferryError:
        inputs = [each for each in chunk if not isinstance(each, InferryError)]
        try:
            return self._submit(requests.PipelineRequest(parameters, inputs))
        except InferryError as error:
            return error

    def _collect(
        self, chunk: list[Read], job: JobState | InferryError, parameters: tasks.TaskParameters
    ) -> Iterator[Any]:
        """A chunk that fails is halved until its bad inputs stand alone."""
        try:
            if isinstance(job, InferryError):
                raise job
            job.wait()
            outputs = iter(self._outputs(job, parameters))
        except InferryError as error:
            if error.code not in OF_AN_INPUT:
                raise
            failure = error
        else:
            yield from (each if isinstance(each, InferryError) else next(outputs) for each in chunk)
            return
        finally:
            if isinstance(job, JobState):
                self._supervisor.cancel(job)
        if len(chunk) == 1:
            yield chunk[0] if isinstance(chunk[0], InferryError) else failure
            return
        for half in (chunk[: len(chunk) // 2], chunk[len(chunk) // 2 :]):
            yield from self._collect(half, self._try(half, parameters), parameters)


def _read_image(given: object, name: str) -> ImageInput:
    if isinstance(given, str) and given.startswith("data:"):
        return pipelines.image_from_data_uri(given, name)
    from inferry.media.images import image_input  # Slow to import.

    return image_input(given, name=name)
