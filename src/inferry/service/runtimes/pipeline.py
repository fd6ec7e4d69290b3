"""The runtime of encoders."""

from functools import partial

import msgspec

from inferry.backends.encoder import EncoderBackend
from inferry.core import requests
from inferry.core.reports import Work
from inferry.core.results import Answer, ModelInfo
from inferry.pipelines.engine import Engine
from inferry.pipelines.model import PipelineModel
from inferry.service.request_memory import PIPELINE_ALLOWANCE
from inferry.service.runtimes import Opened, Services
from inferry.service.wire import Grant
from inferry.system import memory

INTERPRETER_BYTES = 48 * 2**20  # Python, with the libraries of the native backend.
# The most that was measured, which is for a Unigram tokenizer. BPE takes two thirds of it.
BYTES_PER_VOCABULARY_ENTRY = 1300


class Runtime:
    def __init__(self, opened: Opened) -> None:
        self._opened, self.backend = opened, _backend(opened)
        self.needs = opened.needs(self.backend)
        if opened.choice.backend == "native":
            self.needs = msgspec.structs.replace(self.needs, overhead_bytes=_overhead(opened))

    def load(self, grant: Grant, services: Services) -> tuple[Engine, ModelInfo]:
        opened, backend = self._opened, self.backend
        backend.load(grant.threads, services.on_progress)
        self._model = model = PipelineModel(
            opened.checkpoint, opened.options, opened.limits, backend
        )
        self._engine, reading = Engine(backend, services.publish), {}
        if texts := model.texts:
            tokenizer = texts.tokenizer
            reading = {
                "context": texts.max_length,
                "vocab_size": tokenizer.size,
                "tokenizer": tokenizer.describe(),
            }
        self._info = opened.describe(backend, grant, tasks=model.tasks, **reading)
        memory.trim_heap()  # Reading a tokenizer leaves much of it unused.
        return self._engine, self._info

    def prepare(self, request: requests.Request) -> Work | Answer | None:
        match request:
            case requests.PipelineRequest():
                accepted, job = self._model.prepare(request)
                return Work([accepted], partial(self._engine.add, job))
            case requests.InspectRequest():
                return self._model.inspect(request.parameters, self._info)
            case requests.TokenizeRequest():
                return self._model.tokenize(request)
            case requests.DetokenizeRequest():
                return self._model.detokenize(request.tokens)
        return None

    def trim(self) -> None:
        pass


def _overhead(opened: Opened) -> int:
    """What a native encoder's worker holds beside its weights and activations."""
    entries: int = opened.checkpoint.config["vocab_size"]
    return INTERPRETER_BYTES + entries * BYTES_PER_VOCABULARY_ENTRY + PIPELINE_ALLOWANCE


def _backend(opened: Opened) -> EncoderBackend:
    arguments = (opened.checkpoint, opened.options, opened.limits)
    if opened.choice.backend == "onnx":
        from inferry.backends.onnx.backend import OnnxBackend

        return OnnxBackend(*arguments)
    if opened.choice.backend == "torch":
        from inferry.backends.torch.encoder import TorchEncoder

        return TorchEncoder(*arguments)
    from inferry.backends.native.encoder import NativeEncoder

    return NativeEncoder(*arguments)
