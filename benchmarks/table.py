"""Makes the speed table and its chart. Rows are kept in build/, so a run may measure only some."""

import argparse
import json
import re
import statistics
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import inferry
from benchmarks import chart, common, encoders, ocr, twin, workloads
from benchmarks.common import Comparison
from benchmarks.llama_cpp import FLASH_ATTENTION, in_process, over_http
from benchmarks.peer import Peer
from inferry import _native
from inferry.backends.native import machine
from inferry.core.options import DEFAULT_MODEL
from tests.support import DOCLING

SHORT_NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m"
STREAMS = [f"-np 8 {cache} {flash}" for cache in ("-kvu", "-no-kvu") for flash in FLASH_ATTENTION]
EXTRACTION = [
    "-np 4 -no-kvu -fa off",
    "-np 8 -kvu -fa on",
    f"-np 4 -no-kvu -fa off {SHORT_NGRAMS} 8",
]
REWRITING = [
    *(f"-np 1 {flash} {SHORT_NGRAMS} 16" for flash in FLASH_ATTENTION),
    *(f"-np 1 -fa off --spec-type ngram-{kind}" for kind in ("simple", "mod", "map-k", "cache")),
]
# Each has prefill's and decode's goal with AVX-512 VNNI, and then without.
GOALS = {
    "Q4_0": [(2.5, 1.6), (1.5, 1.4)],
    "Q8_0": [(3, 1.15), (1.4, 1.1)],
    "Q2_0": [(5, 2.5), (2, 2)],
}
TWIN_GOALS = GOALS | {"Q1_0": [(1.2, 1.2)] * 2, "Q4_K_M": [(1, 1)] * 2}


class Row(NamedTuple):
    name: str
    goals: tuple[float, float]
    measure: Callable[[Peer, int], Comparison]
    model: str = DEFAULT_MODEL


def embeddings(_: Peer, runs: int) -> Comparison:
    with inferry.Session() as session:
        return encoders.against_onnx_runtime(
            session.pipeline("feature-extraction", encoders.MINILM), runs
        )


def all_rows() -> list[Row]:
    def local(kind: str, phase: str) -> Callable[[Peer, int], Comparison]:
        return lambda peer, runs: in_process(peer, kind, phase, runs)

    def served(
        kind: str, workload: workloads.Workload, settings: list[str]
    ) -> Callable[[Peer, int], Comparison]:
        return lambda peer, runs: over_http(peer, kind, workload, settings, runs)

    def phases(
        goals: dict[str, list[tuple[float, float]]],
    ) -> list[tuple[str, str, tuple[float, float]]]:
        return [
            (kind, *each)
            for kind in goals
            for each in zip(("prefill", "decode"), goals[kind], strict=True)
        ]

    alone = [f"-np 1 {flash}" for flash in FLASH_ATTENTION]
    return [
        *(
            Row(f"{kind} {phase}", goals, local(kind, phase))
            for kind, phase, goals in phases(GOALS)
        ),
        *(
            Row(f"{kind} {phase}, HTTP", goals, served(kind, getattr(workloads, phase), alone))
            for kind, phase, goals in phases(GOALS)
        ),
        *(
            Row(f"{kind} {phase}, 1.7B", goals, local(kind, phase), twin.NAME)
            for kind, phase, goals in phases(TWIN_GOALS)
        ),
        Row("Decode at 4,096 tokens", (2, 1.6), local("Q4_0", "long")),
        Row(
            "8 streams, HTTP",
            (2.3, 2),
            served("Q4_0", partial(workloads.decode, streams=8), STREAMS),
        ),
        Row("32 extractions, HTTP", (2.5, 2), served("Q4_0", workloads.extraction, EXTRACTION)),
        Row("Rewriting, HTTP", (2, 1.5), served("Q4_0", workloads.rewriting, REWRITING)),
        Row("OCR page, HTTP", (2, 1.5), ocr.speed, DOCLING),
        Row("MiniLM embeddings", (2, 1.3), embeddings),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="llama.cpp's source folder")
    parser.add_argument("--build", default="build", help="its build folder, within that")
    parser.add_argument("--rows", default="", help="a regular expression for those to measure")
    parser.add_argument("--runs", type=int, default=5)
    options, isa = parser.parse_args(), machine.instruction_set()
    if isa != _native.instruction_sets()[0] and options.build == "build":
        parser.error(f"with {isa} forced, give a build of the peer for it with --build")
    common.describe_machine()
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip()
    (store := Path(f"build/benchmarks/table-{isa}.json")).parent.mkdir(parents=True, exist_ok=True)
    kept = json.loads(store.read_text()) if store.exists() else {}
    for row in all_rows():
        if re.search(options.rows, row.name):
            result = row.measure(Peer(options.peer, options.build, row.model), options.runs)
            print(f"{row.name}: {result}", flush=True)
            kept[row.name] = [f"{commit}, {options.build}, {options.runs} runs", *result]
            store.write_text(json.dumps(kept))

    bars = []
    print(
        "\n| | Inferry | Peer | Ratio | Goal | Bandwidth used | Its best setting |\n"
        + "|---" * 7
        + "|"
    )
    for row in (row for row in all_rows() if row.name in kept):
        result, goal = Comparison(*kept[row.name][1:]), row.goals[isa != "avx512"]
        ratio, share = (
            statistics.median(result.ratios),
            statistics.median(result.bandwidth_shares or [0]),
        )
        bars.append(chart.Bar(row.name, ratio, goal))
        cells = [
            row.name,
            f"{result.ours:.1f}",
            f"{result.theirs:.1f}",
            common.spread(result.ratios),
        ]
        cells += [
            f"{goal:g}" + ", missed" * (ratio < goal and share < 0.9),
            f"{share:.0%}" * bool(share),
        ]
        print("|", " | ".join([*cells, result.setting.replace("--spec-", "")]), "|")
    print("\nFrom:", "; ".join(sorted({each[0] for each in kept.values()})))
    store.with_suffix(".svg").write_text(chart.draw(bars), encoding="utf-8")


if __name__ == "__main__":
    main()
