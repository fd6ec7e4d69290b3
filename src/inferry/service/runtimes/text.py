"""The runtime of models that generate text."""

import time
from functools import partial

import msgspec

from inferry.backends import prompt_store
from inferry.backends.base import TextBackend
from inferry.chat.model import Prepared, TextModel
from inferry.core import checks, requests
from inferry.core.reports import Accepted, Work
from inferry.core.results import Answer, ModelInfo
from inferry.engine.cache.disk import DiskTier
from inferry.engine.engine import Engine
from inferry.service.runtimes import Opened, Services
from inferry.service.wire import Grant

DECODING_BYTES = 192 * 2**20  # For a model that sees: one image, while it is decoded and resized.
PROCESSOR_BYTES = 64 * 2**20  # The activations of a tower that does not count its own.
# A worker's overhead covers a tokenizer of this size. Each further token costs about so much in the
# tokenizer and in the grammars' tables together, or while the tokenizer is being built.
USUAL_VOCABULARY = 65536
BYTES_PER_TOKEN = 1024


class Runtime:
    """A text model in its worker: the backend, the engine, and what prepares requests."""

    def __init__(self, opened: Opened) -> None:
        self._opened = opened
        self.backend = backend = _backend(opened)
        sees = bool(backend.tower or backend.processor)
        self.tasks = ["text", "vision"] if sees else ["text"]
        more_bytes = max(0, backend.vocab_size - USUAL_VOCABULARY) * BYTES_PER_TOKEN
        if sees:
            more_bytes += DECODING_BYTES
        if backend.processor:
            more_bytes += PROCESSOR_BYTES
        needs = opened.needs(backend, more_bytes)
        layout = backend.cache_layout
        if not needs.weight_bytes:  # The model is on a GPU, and so is its cache.
            layout = msgspec.structs.replace(layout, page_bytes=1)
        self.needs = msgspec.structs.replace(needs, cache=layout, max_context=backend.max_context)

    def load(self, grant: Grant, services: Services) -> tuple[Engine, ModelInfo]:
        opened = self._opened
        backend = self.backend
        self._model = model = TextModel(
            opened.checkpoint,
            opened.options,
            backend,
            grant.context,
            opened.limits,
            services.executor,
        )
        backend.load(grant.cache_pages, grant.threads, services.on_progress)
        disk = self._open_disk_tier(services)
        self._engine = Engine(backend, grant.cache_pages, services.publish, services.wake, disk)
        return self._engine, opened.describe(
            backend,
            grant,
            tasks=self.tasks,
            context=grant.context,
            vocab_size=backend.vocab_size,
            cache_bytes=grant.cache_pages * backend.cache_layout.page_bytes,
            kv=backend.kv,
            draft=backend.drafter.name if backend.drafter else "",
            defaults=model.defaults,
            tokenizer=model.tokenizer_info(),
        )

    def _open_disk_tier(self, services: Services) -> DiskTier | None:
        checkpoint, _, options, limits, _ = self._opened
        memory = self.backend.cache_memory() if options.disk_cache else None
        if memory is None:
            return None
        prompt_store.expire_regularly()
        quota = limits.disk_cache_bytes
        store = prompt_store.PromptStore(checkpoint.source, memory.identity, quota)
        disk = DiskTier(store, memory, limits.disk_cache_seconds, services.wake)
        services.before_exit(disk.flush)
        return disk

    def prepare(self, request: requests.Request) -> Work | Answer | None:
        start = time.perf_counter()
        match request:
            case requests.GenerateRequest():
                return self._work(self._model.prepare_generation(request), start)
            case requests.LogitsRequest():
                return self._work(self._model.prepare_logits(request), start)
            case requests.TokenizeRequest():
                if request.pair is not None:
                    checks.refuse(
                        "text_pair", "left out, since the model is no encoder", request.pair
                    )
                return self._model.prompts.tokenize(request)
            case requests.DetokenizeRequest():
                return self._model.detokenize(request.tokens)
        return None

    def _work(self, prepared: Prepared, start: float) -> Work:
        accepted: Accepted = msgspec.structs.replace(
            prepared.accepted, seconds=time.perf_counter() - start
        )
        begin = partial(self._engine.add, count=prepared.size, runs=prepared.runs)
        return Work([*prepared.reports, accepted], begin)

    def trim(self) -> None:
        self._model.trim()


def _backend(opened: Opened) -> TextBackend:
    if opened.choice.backend == "torch":
        from inferry.backends.torch.text import TorchBackend

        return TorchBackend(opened.checkpoint, opened.options, opened.limits)
    from inferry.backends.native.backend import NativeBackend

    return NativeBackend(opened.checkpoint, opened.options, opened.limits, opened.draft)
