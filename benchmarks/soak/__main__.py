"""Many clients, every protocol and batches on one server, with kills, stalls and a full disk.

It fails unless every request ends exactly once, equal requests get equal replies, no page of a
cache leaks, and memory is flat after the warm-up. It runs only on Linux.
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import common
from benchmarks.soak import cases
from benchmarks.soak.clients import BatchClient, Client
from benchmarks.soak.faults import Faults
from benchmarks.soak.ledger import Ledger
from benchmarks.soak.routes import Json
from tests.support import eventually
from tests.support.server import INFERRY, Server

FLAGS = [
    "--memory=2GB",
    "--cache-tokens=4096",  # The warm-up fills it, and long prompts must then come from disk.
    "--threads=1",  # Such small steps gain nothing from more, and the server needs a core.
    "--idle-trim=never",
    "--limit=stall_seconds=5",
    f"--limit=disk_cache_bytes={2**23}",
    f"--limit=stored_response_bytes={2**20}",
    "--preload",
]
REQUESTS_PER_FAULT = 2000
# These are shares of the run. The last workers live long enough to show a leak.
REPLACE_WORKERS_UNTIL = 0.4
WARM_UP_FROM = 0.45  # The clients wait here until no more workers will be replaced.
WARM_AT = 0.6
MOST_GROWTH = 16e6  # In bytes, for each process.
MOST_SHOWN = 20  # Failures.


class Numbers:
    """The requests' numbers, which all clients take from."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.taken = 0
        self.workers_are_final = threading.Event()
        self._lock = threading.Lock()

    def __iter__(self) -> "Numbers":
        return self

    def __next__(self) -> int:
        if self.taken >= WARM_UP_FROM * self.total:
            self.workers_are_final.wait()
        with self._lock:
            if self.taken == self.total:
                raise StopIteration
            self.taken += 1
            return self.taken

    def wait_for(self, share: float) -> None:
        while self.taken < share * self.total:
            time.sleep(0.05)


class Usage(NamedTuple):
    """One process at one moment."""

    pid: int
    resident_bytes: int
    open_files: int
    cpu_seconds: float


@contextlib.contextmanager
def running_server(folder: Path) -> Iterator[Server]:
    """Its log goes through a pipe, so that the full disk loses none of it."""
    models = [f"--model={name}={folder / name}" for name in cases.MODELS]
    command = [*INFERRY, "serve", "--port=0", f"--state-dir={folder / 'state'}", *models, *FLAGS]
    environment = os.environ | {"INFERRY_CACHE": str(folder / "cache")}
    environment.pop("INFERRY_API_KEY", None)
    log_path = folder / "log"
    with (
        log_path.open("wb") as log,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log) as copier,
        subprocess.Popen(command, stderr=copier.stdin, env=environment) as process,
    ):
        try:
            yield Server(process, log_path, None)
        finally:
            process.terminate()


def fault_schedule(faults: Faults, requests: int) -> list[tuple[float, Callable[[], None]]]:
    """Each fault, with the share of the run at which it comes. The shortest run has every kind."""
    schedule = []
    for kinds, until in [
        (faults.that_replace_workers, REPLACE_WORKERS_UNTIL),
        (faults.that_spare_workers, 1),
    ]:
        count = max(len(kinds), int(requests * until / REQUESTS_PER_FAULT / 2))
        for index, fault in zip(range(count), itertools.cycle(kinds)):
            schedule.append((until * (index + 0.5) / count, fault))
    return sorted(schedule, key=lambda entry: entry[0])


def cause_faults(faults: Faults, numbers: Numbers, ledger: Ledger) -> None:
    for share, fault in fault_schedule(faults, numbers.total):
        if share > REPLACE_WORKERS_UNTIL:
            numbers.workers_are_final.set()
        numbers.wait_for(share)
        try:
            fault()
        except Exception as error:
            ledger.require(False, f"the fault {fault.__name__} went wrong: {error!r}")
        ledger.count(f"faults: {fault.__name__.replace('_', ' ')}")


def usage_of(server: Server) -> dict[str, Usage]:
    workers = server.get("/v1/system")["workers"]
    pids = {"clients": os.getpid(), "server": server.process.pid}
    pids |= {each["model"]: each["pid"] for each in workers}
    processes = {name: psutil.Process(pid) for name, pid in pids.items()}
    return {
        name: Usage(
            process.pid, process.memory_info().rss, process.num_fds(), sum(process.cpu_times()[:2])
        )
        for name, process in processes.items()
    }


def check_memory(samples: list[dict[str, Usage]], clients: int, ledger: Ledger) -> None:
    for name in ("server", *cases.MODELS):
        series = [sample[name] for sample in samples if name in sample]
        first = series[0]
        growth = max(each.resident_bytes for each in series) - first.resident_bytes
        size = first.resident_bytes / 1e6
        print(f"{name}: {size:.0f} MB after the warm-up, and at most {growth / 1e6:.1f} MB more")
        ledger.require(growth < MOST_GROWTH, f"the memory of {name} is not flat")
        ledger.require(series[-1].open_files <= first.open_files + clients, f"{name} leaks files")
        ledger.require(series[-1].pid == first.pid, f"{name} was replaced with no fault")


def show_cost(samples: list[dict[str, Usage]], requests: int) -> None:
    measured = requests * (1 - WARM_AT)
    costs = [
        f"{name} {1000 * (samples[-1][name].cpu_seconds - first.cpu_seconds) / measured:.1f}"
        for name, first in samples[0].items()
    ]
    print(f"CPU milliseconds for each request: {', '.join(costs)}")


def check_rest(server: Server, pages: dict[str, int], ledger: Ledger) -> None:
    """With no client left, nothing is held. A recurrent state and its snapshots are pages too."""

    def leaks() -> list[object]:
        system = server.get("/v1/system")
        held = [system["budget"]["request_bytes"], server.get("/v1/jobs")["data"]]
        for worker in system["workers"]:
            blocks = worker["blocks"]
            if blocks["used"] or sum(blocks.values()) != pages[worker["model"]]:
                held.append({worker["model"]: blocks})
        return list(filter(None, held))

    with contextlib.suppress(AssertionError):
        eventually(lambda: not leaks())
    ledger.require(not leaks(), f"still held at the end: {leaks()}")


def check_coverage(statistics: dict[str, Json], ledger: Ledger) -> None:
    """A soak that never drafted, or never read the disk cache, would have shown nothing of them."""
    for model, totals in statistics.items():
        shown = ("completion_tokens", "cached_tokens", "disk_cached_tokens", "preemptions", "loads")
        print(f"{model}: " + ", ".join(f"{totals[name]:,} {name}" for name in shown))
        ledger.require(totals["disk_cached_tokens"], f"{model} never read its disk cache")


def check_drafts(server: Server, ledger: Ledger) -> None:
    """A reply that repeats itself, alone on an idle server, takes fewer steps than tokens."""
    for model in cases.MODELS:
        before = statistics_of(server)[model]["steps"]
        bias = {str(cases.REPEATED_TOKENS[0]): 100}
        server.complete(model=model, max_tokens=64, logit_bias=bias).raise_for_status()
        steps = statistics_of(server)[model]["steps"] - before
        ledger.require(steps < 48, f"{model} does not draft: 64 tokens took {steps} steps")


def statistics_of(server: Server) -> dict[str, Json]:
    return {model["model"]: model["statistics"] for model in server.get("/v1/system")["models"]}


def start(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def soak(server: Server, folder: Path, options: argparse.Namespace, ledger: Ledger) -> None:
    check_drafts(server, ledger)
    workers = server.get("/v1/system")["workers"]
    pages = {worker["model"]: sum(worker["blocks"].values()) for worker in workers}
    numbers = Numbers(options.requests)
    finished = threading.Event()
    began = time.monotonic()
    clients = [
        start(Client(server.port, ledger, numbers.total).run, numbers)
        for _ in range(options.clients)
    ]
    batches = start(BatchClient(server, ledger, numbers.total).run, finished)
    faults = start(cause_faults, Faults(server, folder / "cache", ledger), numbers, ledger)

    samples = []
    for percent in range(1, 101):
        numbers.wait_for(percent / 100)
        if percent >= 100 * WARM_AT:
            samples.append(usage_of(server))
        if percent % 10 == 0:
            print(f"{numbers.taken:,} requests in {time.monotonic() - began:.0f} s", flush=True)
    for thread in (*clients, faults):
        thread.join()
    finished.set()
    batches.join()

    show_cost(samples, numbers.total)
    check_rest(server, pages, ledger)
    check_memory(samples, options.clients, ledger)
    check_coverage(statistics_of(server), ledger)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=105_000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--log", type=Path, help="Where to keep the server's log.")
    options = parser.parse_args()
    common.describe_machine()

    ledger = Ledger()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cases.save_models(folder)
        try:
            with running_server(folder) as server:
                soak(server, folder, options, ledger)
        finally:
            if options.log:
                options.log.write_bytes((folder / "log").read_bytes())
        ledger.require(server.process.returncode == 0, "the server did not exit cleanly")
        ledger.check_against(server.log)

    for outcome, count in sorted(ledger.outcomes.items()):
        print(f"{count:>9,} {outcome}")
    if ledger.failures:
        sys.exit(
            "\n".join([f"FAILED {len(ledger.failures)} checks:", *ledger.failures[:MOST_SHOWN]])
        )
    print("All checks held.")


if __name__ == "__main__":
    main()
