"""The handle of one encoder task on one model."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Generic, Literal, Self, overload

from typing_extensions import TypeVar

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
from inferry.core.task_outputs import typed
from inferry.protocols.openai import pipelines
from inferry.service.job_state import JobState
from inferry.service.supervisor import Supervisor

# For `map`: the inputs of one job, and the jobs in flight. One is tokenized while another runs.
CHUNK_INPUTS = 128
CHUNK_PICTURES = 8
CHUNKS_AT_ONCE = 2
Output = TypeVar("Output", default=Any)  # Of one input.
Outputs = TypeVar("Outputs", default=Any)  # Of a list of inputs.
OneInput = str | bytes | os.PathLike[str] | Mapping[str, Any]
InputOrError = tasks.Input | InferryError
# The errors that one input can cause. Any other would befall the rest too.
INPUT_ERROR_CODES = {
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


class Pipeline(Handle, Generic[Output, Outputs]):
    """One encoder task on one model. `Session.pipeline` makes one.

    Call it with one input, or with a list for a list of outputs. Keywords are the task's
    parameters, and override those that it was made with.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        task: str,
        options: ModelOptions,
        name: str | None,
        parameters: Mapping[str, Any],
    ) -> None:
        self.task = task
        self._defaults = dict(parameters)
        request = requests.InspectRequest(self._parameters({}))
        super().__init__(supervisor, supervisor.hold(options))
        self.name = name or f"{task} on {self._model}"
        self._lock = threading.Lock()  # For the next three.
        self._statistics = Statistics()
        self._closed = False
        self._jobs: weakref.WeakSet[JobState] = weakref.WeakSet()
        try:
            self._info = self._ask(request, PipelineInfo)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        import asyncio  # A caller with a loop has it already, and others need not pay for it.

        await asyncio.to_thread(self.close)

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
        """The totals of this pipeline's completed calls. `Session.status` has the whole model's."""
        with self._lock:
            return self._statistics.snapshot()

    @overload
    def __call__(self, inputs: OneInput, **parameters: Any) -> Output: ...
    @overload
    def __call__(self, inputs: list[str] | list[dict[str, Any]], **parameters: Any) -> Outputs: ...
    @overload
    def __call__(self, inputs: object, **parameters: Any) -> Any: ...
    def __call__(self, inputs: Any, **parameters: Any) -> Any:
        """Runs the task, and waits for its outputs. Embeddings come as NumPy arrays."""
        request, is_one = self._request(inputs, parameters)
        (job,) = self._run([request])
        outputs = self._outputs(job, request.parameters)
        return outputs[0] if is_one else outputs

    @overload
    async def call_async(self, inputs: OneInput, **parameters: Any) -> Output: ...
    @overload
    async def call_async(
        self, inputs: list[str] | list[dict[str, Any]], **parameters: Any
    ) -> Outputs: ...
    @overload
    async def call_async(self, inputs: object, **parameters: Any) -> Any: ...
    async def call_async(self, inputs: Any, **parameters: Any) -> Any:
        """As a call. Cancelling the awaiting task cancels the job."""
        request, is_one = self._request(inputs, parameters)
        job = self._submit(request)
        try:
            await job.wait_async()
        finally:
            self._supervisor.cancel(job)
        outputs = self._outputs(job, request.parameters)
        return outputs[0] if is_one else outputs

    @overload
    def map(
        self, inputs: Iterable[Any], *, return_errors: Literal[False] = False, **parameters: Any
    ) -> Iterator[Output]: ...
    @overload
    def map(
        self, inputs: Iterable[Any], *, return_errors: bool, **parameters: Any
    ) -> Iterator[Output | InferryError]: ...
    def map(
        self, inputs: Iterable[Any], *, return_errors: bool = False, **parameters: Any
    ) -> Iterator[Any]:
        """Streams any number of inputs in flat memory, and gives their outputs in order.

        With `return_errors`, a bad input gives its `InferryError` in place of an output.
        """
        chosen = self._parameters(parameters)
        chunks = self._chunks(inputs, chosen)
        in_flight: deque[tuple[list[InputOrError], JobState | InferryError]] = deque()
        try:
            while True:
                for chunk in islice(chunks, CHUNKS_AT_ONCE - len(in_flight)):
                    in_flight.append((chunk, self._submit_chunk(chunk, chosen)))
                if not in_flight:
                    return
                chunk, job = in_flight[0]
                for output in self._collect(chunk, job, chosen):
                    if isinstance(output, InferryError) and not return_errors:
                        raise output
                    yield output
                in_flight.popleft()
        finally:
            for _, job in in_flight:
                if isinstance(job, JobState):
                    self._supervisor.cancel(job)

    def tokenize(self, text: str, text_pair: str | None = None) -> Tokenization:
        """Tokens and ids, type ids, masks, character offsets and word ids. Nothing is cut."""
        prompt = requests.TextPrompt(checks.record("text", text, str))
        pair = None if text_pair is None else checks.record("text_pair", text_pair, str)
        return self._ask(requests.TokenizeRequest(prompt, True, pair), Tokenization)

    def close(self) -> None:
        """Cancels its jobs. Closing a model's last pipeline frees the weights."""
        with self._lock:
            was_closed = self._closed
            self._closed = True
            jobs = list(self._jobs)
        for job in jobs:
            self._supervisor.cancel(job)
        if not was_closed:
            self._supervisor.let_go(self._model)

    def _submit(self, request: requests.Request) -> JobState:
        with self._lock:
            if self._closed:
                raise ShutdownError(f"the pipeline {self.name} is closed")
            job = super()._submit(request)
            self._jobs.add(job)
        return job

    def _parameters(self, given: Mapping[str, Any]) -> tasks.TaskParameters:
        return pipelines.read_parameters(self.task, {**self._defaults, **given})

    def _request(
        self, inputs: Any, given: Mapping[str, Any]
    ) -> tuple[requests.PipelineRequest, bool]:
        """The request, and whether `inputs` is one input and not a list of them."""
        parameters = self._parameters(given)
        if hasattr(inputs, "columns") and hasattr(inputs, "to_dict"):  # A pandas table.
            by_name = len(self._info.inputs) > 1
            inputs = inputs.to_dict("records") if by_name else inputs.to_numpy()
        elif isinstance(inputs, Iterator):
            inputs = list(islice(inputs, self._supervisor.limits.inputs + 1))
        request = pipelines.pipeline_request(inputs, parameters, _read_image)
        return request, pipelines.is_one_input(inputs, parameters)

    def _outputs(self, job: JobState, parameters: tasks.TaskParameters) -> Any:
        """The outputs of a job that has ended. It also counts the job in the statistics."""
        result = job.answer_as(PipelineResult)
        with self._lock:
            self._statistics.add_result(result, job.seconds)
            self._statistics.completed_jobs += 1
            self._statistics.prompt_tokens += result.tokens
        if not isinstance(parameters, tasks.FeatureExtraction):
            return [typed(output, parameters) for output in result.outputs]
        import numpy as np  # Other callers need not wait for it.

        def vectors(data: bytes) -> Any:
            return np.frombuffer(bytearray(data), "<f4").reshape(-1, result.dimensions)

        if parameters.pooling == "none":  # Each input has a vector for each of its tokens.
            return [vectors(data) for data in result.outputs]
        return vectors(b"".join(result.outputs))

    def _chunks(
        self, inputs: Iterable[Any], parameters: tasks.TaskParameters
    ) -> Iterator[list[InputOrError]]:
        """Reads the inputs, as many at a time as go into one job."""
        if isinstance(parameters, tasks.ImageClassification | tasks.ObjectDetection):
            size = min(CHUNK_PICTURES, self._supervisor.limits.images)
        else:
            size = min(CHUNK_INPUTS, self._supervisor.limits.inputs)
        read = (self._read(each, parameters) for each in inputs)
        while chunk := list(islice(read, size)):
            yield chunk

    def _read(self, given: object, parameters: tasks.TaskParameters) -> InputOrError:
        """One input as a record. An error stands for itself, so that rows keep their order."""
        if isinstance(given, InferryError):
            return given
        try:
            return pipelines.read_input(given, parameters, "input", _read_image)
        except InvalidRequestError as error:
            return error

    def _submit_chunk(
        self, chunk: list[InputOrError], parameters: tasks.TaskParameters
    ) -> JobState | InferryError:
        inputs = [each for each in chunk if not isinstance(each, InferryError)]
        try:
            return self._submit(requests.PipelineRequest(parameters, inputs))
        except InferryError as error:
            return error

    def _collect(
        self,
        chunk: list[InputOrError],
        job: JobState | InferryError,
        parameters: tasks.TaskParameters,
    ) -> Iterator[Any]:
        """An output or an error for each input. A failed chunk is halved to find the bad ones."""
        try:
            if isinstance(job, InferryError):
                raise job
            job.wait()
            outputs = iter(self._outputs(job, parameters))
        except InferryError as error:
            if error.code not in INPUT_ERROR_CODES:
                raise
            failure = error
        else:
            for each in chunk:
                yield each if isinstance(each, InferryError) else next(outputs)
            return
        finally:
            if isinstance(job, JobState):
                self._supervisor.cancel(job)
        if len(chunk) == 1:
            yield chunk[0] if isinstance(chunk[0], InferryError) else failure
            return
        middle = len(chunk) // 2
        for half in (chunk[:middle], chunk[middle:]):
            yield from self._collect(half, self._submit_chunk(half, parameters), parameters)


def _read_image(given: object, name: str) -> ImageInput:
    if isinstance(given, str) and given.startswith("data:"):
        return pipelines.image_from_data_uri(given, name)
    from inferry.media.images import image_input  # Slow to import.

    return image_input(given, name=name)
