"""Beside llama.cpp, on the same GGUF file and threads. As a command, it compares perplexities."""

import contextlib
import itertools
import json
import random
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import httpx

import inferry
from benchmarks import common
from benchmarks.peer import Peer
from benchmarks.workloads import Workload
from inferry.api.speed import Meter
from inferry.system import host
from tests.support.server import serve

# Tokens of prefill, of decode, and of context before the decode.
PHASES = {"prefill": (512, 0, 0), "decode": (0, 128, 0), "long": (0, 64, 4096)}
FLASH_ATTENTION = ("-fa on", "-fa off")
PERPLEXITY_CHARACTERS = 40000


def in_process(peer: Peer, kind: str, phase: str, runs: int) -> common.Comparison:
    """Our whole request, with sampling, against llama-bench, which does not sample."""
    prefill, decode, depth = PHASES[phase]
    threads = host.usable_cores()
    path = peer.file(kind)

    def theirs(setting: str) -> float:
        sizes = ("-p", prefill, "-n", decode, "-d", depth, "-t", threads, "-r", 1)
        if prefill and "twin" in path.name:  # Warming up would repeat a prefill of many seconds.
            setting += " --no-warmup"
        output, _ = peer.run("llama-bench", "-m", path, *sizes, *setting.split(), "-o", "json")
        return float(json.loads(output)[0]["avg_ts"])

    def ours() -> float:
        measured = meter.prefill(prefill, 1) if prefill else meter.decode(decode, depth, 1, 1)
        return measured.tokens_per_second

    settings = list(FLASH_ATTENTION)
    if depth:
        settings.append("-fa on -ctk q8_0 -ctv q8_0")
    best = common.best_of(settings, theirs)
    with inferry.Session() as session:
        meter = Meter(session, session.text(path))
        comparison = common.interleave(runs, ours, lambda: theirs(best))
    return comparison._replace(setting=best)


def over_http(
    peer: Peer, kind: str, workload: Workload, settings: Sequence[str], runs: int
) -> common.Comparison:
    """Both servers get the same requests in each run, and have seen none of them."""
    path = peer.file(kind)

    @contextlib.contextmanager
    def theirs(setting: str) -> Iterator[httpx.Client]:
        flags = (
            "-m",
            path,
            "-t",
            host.usable_cores(),
            "-c",
            8192,
            "--cache-ram",
            0,
            *setting.split(),
        )
        with peer.serve(*flags) as url, httpx.Client(base_url=url, timeout=600) as client:
            yield client

    def trial(setting: str) -> float:
        with theirs(setting) as client:
            _warm(client)
            return workload(client, random.Random(0))

    best = common.best_of(settings, trial)
    our_seeds, their_seeds = itertools.count(2), itertools.count(2)
    with theirs(best) as client, serve("-m", path, "--preload", "--no-disk-cache") as server:
        _warm(client)
        _warm(server.http)
        comparison = common.interleave(
            runs,
            lambda: workload(server.http, random.Random(next(our_seeds))),
            lambda: workload(client, random.Random(next(their_seeds))),
        )
    return comparison._replace(setting=best)


def _warm(client: httpx.Client) -> None:
    client.post("/v1/completions", json={"prompt": "Warm", "max_tokens": 4})


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("peer", type=Path, help="llama.cpp's source folder")
    parser.add_argument("--quants", nargs="*", default=["f32", "q8", "q4"], help="of safetensors")
    parser.add_argument("--types", nargs="*", default=["Q8_0", "Q4_0"], help="of GGUF files")
    options = parser.parse_args()
    peer = Peer(options.peer, "build", options.model)
    text = "\n".join(topics[name] for name in sorted(topics))[:PERPLEXITY_CHARACTERS]
    with inferry.Session() as session, tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "text")).write_text(text, encoding="utf-8")
        for quant in options.quants:
            print(
                f"{quant}: {session.text(options.model, quant=quant).perplexity(text)}", flush=True
            )
        for kind in options.types:
            ours = session.text(peer.file(kind)).perplexity(text).perplexity
            print(
                f"{kind}: {ours:.3f} against {peer.perplexity(peer.file(kind), path):.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
