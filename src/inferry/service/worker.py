"""A worker process: one model, from its load to the supervisor's end."""

import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import msgspec

from inferry.backends.choice import open_model
from inferry.backends.draft_files import open_draft
from inferry.core import requests
from inferry.core.events import Progress
from inferry.core.limits import MOST_SEQUENCES
from inferry.core.reports import Finished, StepReports, Work, failure_of
from inferry.core.results import Answer, Profile
from inferry.service import wire
from inferry.service.preparation import Preparations, Prepared
from inferry.service.runtimes import Opened, Services, make_runtime, wrong_kind
from inferry.system import checked_maps, memory, process
from inferry.system.channel import Channel

PROGRESS_SECONDS = 0.1
STACK_BYTES = 2**27  # The grammar compiler recurses. Only what it touches is real memory.


Inbox = queue.SimpleQueue[wire.Command | Prepared | None]  # None only wakes the engine.


class Worker:
    """One loaded model, and the loop that steps its engine and obeys the supervisor.

    That loop has the main thread. Other threads read the socket, tokenize and work on grammars.
    """

    def __init__(
        self, opening: wire.Open, inbox: Inbox, send: Callable[[wire.Notice], None]
    ) -> None:
        self._inbox = inbox
        self._send = send
        self._before_exit: list[Callable[[], None]] = []
        self._stopped = False
        self._reported_at = 0.0
        threading.stack_size(STACK_BYTES)
        self._preparations = Preparations(self._prepare, inbox.put)
        # Threads start on demand. With one for every sequence, no mask waits behind a slow one.
        mask_threads = ThreadPoolExecutor(3 * MOST_SEQUENCES, "inferry-masks")

        checkpoint, choice = open_model(
            opening.options, self._report_progress, must_generate=opening.must_generate
        )
        draft = open_draft(checkpoint, opening.options, self._report_progress)
        opened = Opened(checkpoint, choice, opening.options, opening.limits, draft)
        self._runtime = make_runtime(opened)
        send(self._runtime.needs)
        grant = inbox.get()
        assert isinstance(grant, wire.Grant)
        services = Services(
            self._publish,
            self._report_progress,
            partial(inbox.put, None),
            mask_threads,
            self._before_exit.append,
        )
        self._engine, self.info = self._runtime.load(grant, services)

    def serve(self) -> None:
        """Returns once the supervisor has stopped the worker."""
        while not self._stopped:
            if not self._engine.step():
                self._handle(self._inbox.get())
            while not self._inbox.empty():
                self._handle(self._inbox.get())
            self._preparations.start()
        for finish in self._before_exit:
            finish()

    def _handle(self, message: wire.Command | Prepared | None) -> None:
        match message:
            case wire.Submit(key, request):
                self._preparations.add(key, request)
            case Prepared(key, outcome) if self._preparations.claim(message):
                self._begin(key, outcome)
            case wire.Cancel(key):
                self._preparations.cancel(key)
                self._engine.cancel(key)
                self._send(wire.Dropped())
            case wire.UseThreads(threads):
                self._runtime.backend.use_threads(threads)
            case wire.Trim():
                self._engine.trim()
                self._runtime.trim()
                memory.trim_heap()
            case wire.Stop():
                self._stopped = True

    def _prepare(self, encoded: msgspec.Raw) -> Work | Answer:
        request: requests.Request = msgspec.msgpack.decode(encoded, type=requests.Request)
        if isinstance(request, requests.DescribeRequest):
            return self.info
        if isinstance(request, requests.ProfileRequest):
            return Profile(self._runtime.backend.take_profile())
        outcome = self._runtime.prepare(request)
        if outcome is None:
            raise wrong_kind(request, self.info)
        return outcome

    def _begin(self, key: int, outcome: Future[Work | Answer]) -> None:
        """Whatever goes wrong here fails this job alone."""
        error = outcome.exception()  # Also a panic in a library, which is no `Exception`.
        if error is None:
            try:
                self._hand_to_engine(key, outcome.result())
                return
            except Exception as refusal:
                self._engine.cancel(key)
                error = refusal
        self._engine.report(key, Finished(failure=failure_of(error)))

    def _hand_to_engine(self, key: int, prepared: Work | Answer) -> None:
        if isinstance(prepared, Work):
            for report in prepared.reports:
                self._engine.report(key, report)
            prepared.begin(key)  # This adds the job to the engine, as with `Engine.add`.
        else:
            self._engine.report(key, Finished(answer=prepared))

    def _publish(self, reports: StepReports) -> None:
        """Sends the engine's results, unless the weights that made them have changed on disk."""
        if path := checked_maps.find_changed():
            self._send(wire.Broken(f"found that {path} has changed, and will pack it again"))
            os._exit(1)
        self._send(reports)

    def _report_progress(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.done == progress.total or now - self._reported_at > PROGRESS_SECONDS:
            self._reported_at = now
            self._send(progress)


def main() -> None:
    logging.basicConfig(format="inferry: %(message)s")
    channel = Channel(process.connect_to_parent())
    inbox = Inbox()
    channel.listen(wire.Command, inbox.put)
    opening = inbox.get()
    assert isinstance(opening, wire.Open)
    with contextlib.suppress(ConnectionError):
        try:
            worker = Worker(opening, inbox, channel.send)
        except Exception as error:
            if not isinstance(error, ConnectionError):
                channel.send(wire.LoadFailed(failure_of(error)))
            return
        channel.send(worker.info)
        worker.serve()
    os._exit(0)  # A usual exit would wait for the threads, which may be deep in a cancelled job.


if __name__ == "__main__":
    main()
