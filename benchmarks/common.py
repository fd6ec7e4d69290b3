"""What the benchmarks share."""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil

from inferry.backends.native import machine
from inferry.core.options import DEFAULT_MODEL
from inferry.system import host


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("-m", "--model", default=DEFAULT_MODEL)
    arguments.add_argument("--runs", type=int, default=5)
    return arguments


def describe_machine() -> None:
    print(f"{host.processor_name()}, {host.usable_cores()} cores, {machine.instruction_set()}")


def spread(values: Sequence[float], digits: int = 2) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


class Comparison(NamedTuple):
    ours: float  # The medians.
    theirs: float
    ratios: list[float]
    setting: str = ""  # The peer's best.

    def __str__(self) -> str:
        return f"{self.ours:.1f} against {self.theirs:.1f}, ratio {spread(self.ratios)}"


def interleave(runs: int, ours: Callable[[], float], theirs: Callable[[], float]) -> Comparison:
    """A machine's speed drifts, so each ratio is of two neighbouring runs, in alternating order."""
    pairs = []
    for run in range(runs):
        order = (ours, theirs) if run % 2 else (theirs, ours)
        results = {measure: measure() for measure in order}
        pairs.append((results[ours], results[theirs]))
    first, second = (statistics.median(each) for each in zip(*pairs, strict=True))
    return Comparison(first, second, [a / b for a, b in pairs])


def best_of(settings: Sequence[str], rate: Callable[[str], float]) -> str:
    """By the median of up to three interleaved rounds; of fewer where they take long."""
    rates: dict[str, list[float]] = {setting: [] for setting in settings}
    deadline = time.monotonic() + 20
    for _ in range(3):
        for setting in settings:
            rates[setting].append(rate(setting))
            print(f"  {setting}: {rates[setting][-1]:.1f}", flush=True)
        if time.monotonic() > deadline:
            break
    return max(settings, key=lambda setting: statistics.median(rates[setting]))


def peak_megabytes(pid: int, is_over: Callable[[], object]) -> list[int]:
    """Watches a process and its children until then. Its own peak comes first."""
    peaks: dict[int, int] = {}
    while not is_over():
        for each in (parent := psutil.Process(pid), *parent.children()):
            peaks[each.pid] = max(peaks.get(each.pid, 0), host.process_memory(each.pid)[1])
        time.sleep(0.1)
    return [round(peak / 1e6) for peak in peaks.values()]


def measure_command(*arguments: object) -> str:
    """Runs `inferry` to its end, and says what that took."""
    began, quiet = time.monotonic(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-m", "inferry", *map(str, arguments)], **quiet) as run:
        peaks = peak_megabytes(run.pid, lambda: run.poll() is not None)
    assert run.returncode == 0
    return f"{time.monotonic() - began:.1f} s, peak MB by process {peaks}"
