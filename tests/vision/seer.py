"""A native model that sees, under an engine in the test's own process."""

import itertools
import threading
from collections import defaultdict

import numpy as np

from inferry.api.inputs import generate_request, prompt_of
from inferry.backends import prompt_store
from inferry.backends.choice import open_model
from inferry.chat.model import TextModel
from inferry.core.events import Update
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.reports import Finished, LogitsRow, Scheduled
from inferry.core.requests import LogitsRequest
from inferry.engine.cache.disk import DiskTier
from inferry.engine.engine import Engine
from tests.support.in_process import open_backend

CONTEXT = 4096


class Seer:
    def __init__(self, path, quant="f32", *, threads=1, uses_disk=False, **options):
        self.backend = backend = open_backend(path, quant, **options)
        options = ModelOptions(source=str(path), **options)
        checkpoint, _ = open_model(options, id)
        self.model = TextModel(checkpoint, options, backend, CONTEXT, Limits(), None)
        pages = backend.cache_layout.pages_to_keep(2 * CONTEXT)
        backend.load(pages, threads, id)
        self._woken = threading.Event()
        self.disk = None
        if uses_disk:
            memory = backend.cache_memory()
            store = prompt_store.PromptStore(str(path), memory.identity, 2**30)
            self.disk = DiskTier(store, memory, 3600, self._woken.set)
        self.engine = Engine(backend, pages, self._hear, self._woken.set, self.disk)
        self._keys = itertools.count(1)
        self._reports = defaultdict(list)
        self.tiles = 0  # That the tower has encoded.
        self.reused = 0  # Of the last prompt's tokens.

    def tokens(self, messages, **options):
        return self.model.prompts.encode(prompt_of(messages, options)).tokens.tolist()

    def start_logits(self, messages, positions=None, **options):
        request = LogitsRequest(prompt=prompt_of(messages, options), positions=positions)
        return self._start(self.model.prepare_logits(request))

    def start_reply(self, messages, **options):
        options = {"temperature": 0, "ignore_eos": True, "loop_guard": False} | options
        return self._start(self.model.prepare_generation(generate_request(messages, options)))

    def logits(self, messages, positions=None, **options):
        return self.logits_of(self.start_logits(messages, positions, **options))

    def logits_of(self, key):
        rows = self.wait(key, LogitsRow)
        return np.stack([np.frombuffer(row.data, np.float32) for row in rows])

    def reply_of(self, key):
        return [token for update in self.wait(key, Update) for token in update.tokens]

    def wait(self, key, kind):
        """A job's reports of one kind, once it has ended well."""
        reports = self._reports[key]
        while not (reports and isinstance(reports[-1], Finished)):
            self._woken.clear()
            has_worked = self.engine.step()
            has_ended = reports and isinstance(reports[-1], Finished)
            assert has_worked or has_ended or self._woken.wait(30)
        assert reports[-1].failure is None
        return [report for report in reports if isinstance(report, kind)]

    def _start(self, prepared):
        key = next(self._keys)
        self.accepted = prepared.accepted
        runs = list(prepared.runs)
        for run in runs:
            run.disk_cache_seconds = None
        self.engine.add(key, prepared.size, iter(runs))
        return key

    def _hear(self, step_reports):
        self.tiles += sum(step.tiles for step in step_reports.steps)
        for key, report in step_reports.reports:
            self._reports[key].append(report)
            if isinstance(report, Scheduled):
                self.reused = report.cached_tokens
