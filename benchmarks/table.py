"""Measures the speed table. Rows are kept in build/, so a run may measure only some."""

import argparse
import json
import re
import subprocess
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import inferry
from benchmarks import common, drafts, encoders, ocr, twin, workloads
from benchmarks.common import Comparison
from benchmarks.llama_cpp import FLASH_ATTENTION, in_process
from benchmarks.peer import Peer
from benchmarks.servers import compare, inferry_server, peer_server
from inferry import _native
from inferry.backends.native import machine
from inferry.core.options import DEFAULT_MODEL
from tests.support import DOCLING, SMOL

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
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LARGE_SMOL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ALONE = [f"-np 1 {flash}" for flash in FLASH_ATTENTION]
IK_SETTINGS = ["-np 1", "-np 1 -rtr", "-np 1 -fa off", "-np 1 -rtr -fa off"]
OTHER_MODELS = [
    ("Granite MoE", "Q4_K_M", GRANITE),
    ("Qwen3.5 0.8B", "Q4_K_M", twin.QWEN35),
    ("LFM2 1.2B", "Q4_K_M", twin.LFM2),
    ("Gemma 4 E2B", "Q4_K_M", twin.GEMMA4),
    ("Gemma 3 1B", "Q4_0", twin.GEMMA3),
    ("SmolLM2 1.7B", "IQ4_XS", LARGE_SMOL),
]


Measure = Callable[[Peer, int], Comparison]


class Row(NamedTuple):
    name: str
    measure: Measure
    model: str = DEFAULT_MODEL


def embeddings(_: Peer, runs: int) -> Comparison:
    with inferry.Session() as session:
        return encoders.against_onnx_runtime(
            session.pipeline("feature-extraction", encoders.MINILM), runs
        )


def draft_rows() -> list[Row]:
    def with_draft(peer: Peer, draft: str) -> tuple[Path, Path]:
        return peer.file("Q4_K_M"), peer.for_model(draft).file("Q4_0")

    def against_plain(temperature: float, draft: Callable[[], object] = lambda: SMOL) -> Measure:
        def measure(peer: Peer, runs: int) -> Comparison:
            model, small = with_draft(peer, str(draft()))
            ours, plain = inferry_server(model, "--draft", small), inferry_server(model)
            undrafted = drafts.Chats(temperature, drafts=False)
            return compare(ours, plain, drafts.Chats(temperature), runs, their_workload=undrafted)

        return measure

    def against_peer(peer: Peer, runs: int) -> Comparison:
        model, small = with_draft(peer, SMOL)
        drafting = f"-np 1 --spec-type draft-simple -md {small} --spec-draft-n-max"
        settings = [*ALONE, f"{drafting} 2", f"{drafting} 4 --spec-draft-p-min 0.6"]
        ours = inferry_server(model, "--draft", small)
        return compare(ours, peer_server(peer, model), drafts.Chats(), runs, settings)

    return [
        Row("Draft model ÷ llama.cpp", against_peer, LARGE_SMOL),
        Row("Draft model ÷ none", against_plain(0), LARGE_SMOL),
        Row("Draft model at 0.7 ÷ none", against_plain(0.7), LARGE_SMOL),
        Row("Wrong draft model ÷ none", against_plain(0, drafts.never_agreeing), LARGE_SMOL),
    ]


def second_peer_rows(folder: Path | None) -> list[Row]:
    def against_ik(workload: workloads.Workload) -> Measure:
        def measure(peer: Peer, runs: int) -> Comparison:
            model = peer.file("Q4_K_M")
            theirs = peer_server(Peer(_given(folder, "--ik"), "build", ""), model)
            return compare(inferry_server(model), theirs, workload, runs, IK_SETTINGS)

        return measure

    models = {"SmolLM2 1.7B": LARGE_SMOL, "Granite MoE": GRANITE}
    return [
        Row(f"{label} {phase} ÷ ik_llama.cpp", against_ik(getattr(workloads, phase)), model)
        for (label, model), phase in product(models.items(), PHASES)
    ]


def release_rows(python: Path | None) -> list[Row]:
    def against_release(workload: workloads.Workload, *flags: str) -> Measure:
        def measure(peer: Peer, runs: int) -> Comparison:
            model = peer.file("Q4_0")
            theirs = inferry_server(model, python=_given(python, "--release"))
            return compare(inferry_server(model, *flags), theirs, workload, runs)

        return measure

    long_prefill = partial(workloads.prefill, tokens=workloads.LONG_PROMPT)
    return [
        Row("Prefill of 8,000 ÷ 0.1.0", against_release(long_prefill)),
        Row("Decode at 8,000, q8 cache ÷ 0.1.0", against_release(workloads.long_decode, "--kv=q8")),
    ]


def _given(path: Path | None, flag: str) -> Path:
    if path is None:
        raise SystemExit(f"this row needs {flag}; or leave it out with --rows")
    return path.absolute()


def llama_cpp_rows() -> list[Row]:
    def local(kind: str, phase: str) -> Measure:
        return lambda peer, runs: in_process(peer, kind, phase, runs)

    def served(kind: str, workload: workloads.Workload, settings: list[str]) -> Measure:
        def measure(peer: Peer, runs: int) -> Comparison:
            model = peer.file(kind)
            return compare(
                inferry_server(model), peer_server(peer, model), workload, runs, settings
            )

        return measure

    rows = []
    for kind, phase in product(SMALL_TYPES, PHASES):
        rows.append(Row(f"{kind} {phase}", local(kind, phase)))
    for kind, phase in product(SMALL_TYPES, PHASES):
        rows.append(Row(f"{kind} {phase}, HTTP", served(kind, getattr(workloads, phase), ALONE)))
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
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's source folder, with its build")
    parser.add_argument("--release", type=Path, help="a Python that has release 0.1.0 installed")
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
    rows = [*llama_cpp_rows(), *draft_rows(), *second_peer_rows(options.ik)]
    rows += release_rows(options.release)
    for row in rows:
        if re.search(options.rows, row.name):
            result = row.measure(Peer(options.peer, options.build, row.model), options.runs)
            print(f"{row.name}: {result}, with the peer at {result.setting!r}", flush=True)
            kept[row.name] = [f"{commit}, {options.build}, {options.runs} runs", *result]
            store.write_text(json.dumps(kept))

    print("\n| | Inferry | Peer | Ratio |\n|---|---|---|---|")
    for row in rows:
        if row.name in kept:
            result = Comparison(*kept[row.name][1:4])
            spread = common.spread(result.ratios)
            print(f"| {row.name} | {result.ours:.1f} | {result.theirs:.1f} | {spread} |")
    print("\nFrom:", "; ".join(sorted({each[0] for each in kept.values()})))


if __name__ == "__main__":
    main()
