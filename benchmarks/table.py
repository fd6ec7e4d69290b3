"""Makes the speed table and its chart. Rows are kept in build/, so a run may measure only some."""

import argparse
import json
import re
import statistics
import subprocess
from collections.abc import Callable
from functools import partial
from itertools import product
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
SMALL_TYPES = ("Q4_0", "Q8_0", "Q2_0")
TWIN_TYPES = (*SMALL_TYPES, "Q1_0", "Q4_K_M")
PHASES = ("prefill", "decode")
OTHER_MODELS = [
    ("Granite MoE", "Q4_K_M", "ibm-granite/granite-3.1-1b-a400m-instruct"),
    ("Qwen3.5 0.8B", "Q4_K_M", twin.QWEN35),
    ("LFM2 1.2B", "Q4_K_M", twin.LFM2),
    ("Gemma 4 E2B", "Q4_K_M", twin.GEMMA4),
    ("Gemma 3 1B", "Q4_0", twin.GEMMA3),
    ("SmolLM2 1.7B", "IQ4_XS", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
]


class Row(NamedTuple):
    name: str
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

    rows = []
    for kind, phase in product(SMALL_TYPES, PHASES):
        rows.append(Row(f"{kind} {phase}", local(kind, phase)))
    alone = [f"-np 1 {flash}" for flash in FLASH_ATTENTION]
    for kind, phase in product(SMALL_TYPES, PHASES):
        rows.append(Row(f"{kind} {phase}, HTTP", served(kind, getattr(workloads, phase), alone)))
    for kind, phase in product(TWIN_TYPES, PHASES):
        rows.append(Row(f"{kind} {phase}, 1.7B", local(kind, phase), twin.QWEN3))
    for (label, kind, model), phase in product(OTHER_MODELS, PHASES):
        rows.append(Row(f"{kind} {phase}, {label}", local(kind, phase), model))
    return [
        *rows,
        Row("Decode at 4,096 tokens", local("Q4_0", "long")),
        Row("8 streams, HTTP", served("Q4_0", partial(workloads.decode, streams=8), STREAMS)),
        Row("32 extractions, HTTP", served("Q4_0", workloads.extraction, EXTRACTION)),
        Row("Rewriting, HTTP", served("Q4_0", workloads.rewriting, REWRITING)),
        Row("OCR page, HTTP", ocr.speed, DOCLING),
        Row("MiniLM embeddings", embeddings),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="llama.cpp's source folder")
    parser.add_argument("--build", default="build", help="its build folder, within that")
    parser.add_argument("--rows", default="", help="a regular expression for those to measure")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    isa = machine.instruction_set()
    if isa != _native.instruction_sets()[0] and options.build == "build":
        parser.error(f"with {isa} forced, give a build of the peer for it with --build")
    common.describe_machine()
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip()
    store = Path(f"build/benchmarks/table-{isa}.json")
    store.parent.mkdir(parents=True, exist_ok=True)
    kept = json.loads(store.read_text()) if store.exists() else {}
    for row in all_rows():
        if re.search(options.rows, row.name):
            result = row.measure(Peer(options.peer, options.build, row.model), options.runs)
            print(f"{row.name}: {result}, with the peer at {result.setting!r}", flush=True)
            kept[row.name] = [f"{commit}, {options.build}, {options.runs} runs", *result]
            store.write_text(json.dumps(kept))

    ratios = {}
    print("\n| | Inferry | Peer | Ratio |\n|---|---|---|---|")
    for row in all_rows():
        if row.name in kept:
            result = Comparison(*kept[row.name][1:4])
            ratios[row.name] = statistics.median(result.ratios)
            spread = common.spread(result.ratios)
            print(f"| {row.name} | {result.ours:.1f} | {result.theirs:.1f} | {spread} |")
    print("\nFrom:", "; ".join(sorted({each[0] for each in kept.values()})))
    store.with_suffix(".svg").write_text(chart.draw(ratios), encoding="utf-8")


if __name__ == "__main__":
    main()
