"""Speed, memory and perplexity beside llama.cpp, on the same model, threads and bit width."""

import json
import re
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import inferry
from benchmarks import common
from benchmarks.peer import TYPES, Peer
from inferry.api.speed import Meter
from inferry.backends.native import machine
from inferry.core import host
from inferry.core.checks import format_size

# Tokens of prefill, of decode, and of context before the decode.
ROWS = {"prefill": (512, 0, 0), "decode": (0, 128, 0), "long": (0, 64, 4096)}
PERPLEXITY_CHARACTERS = 40000


def compare_speed(peer: Peer, model: str, quant: str, row: str, threads: int, runs: int) -> None:
    prefill, decode, depth = ROWS[row]
    speeds = []

    def theirs(flash_attention: str) -> float:
        sizes = ("-p", prefill, "-n", decode, "-d", depth, "-t", threads, "-r", 1)
        output, _ = peer.run(
            "llama-bench", "-m", peer.file(quant), *sizes, "-fa", flash_attention, "-o", "json"
        )
        return float(json.loads(output)[0]["avg_ts"])

    def ours() -> float:
        phase = meter.prefill(prefill, 1) if prefill else meter.decode(decode, depth, 1, 1)
        speeds.append(phase.tokens_per_second)
        return phase.tokens_per_second

    best = max(("on", "off"), key=lambda setting: max(theirs(setting) for _ in range(2)))
    with inferry.Session() as session:
        meter = Meter(session, session.text(model, quant=quant, threads=threads))
        result = common.interleave(runs, ours, lambda: theirs(best))
        peak = session.status().workers[0].memory.peak_bytes
    print(f"{quant} {row}, tokens/s: {result}; its flash attention {best}")
    print(f"  peak memory {format_size(peak)} against {format_size(peer.peak_bytes)}")
    if row == "decode":
        read = statistics.median(speeds) * meter.info.weight_bytes / 1e9
        print(
            f"  weights read at {read:.1f} GB/s; "
            f"the machine reads {machine.read_bandwidth(threads) / 1e9:.1f}"
        )


def compare_perplexity(peer: Peer, model: str, quants: list[str], threads: int) -> None:
    text = "\n".join(topics[name] for name in sorted(topics))[:PERPLEXITY_CHARACTERS]
    with inferry.Session() as session, tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "text")).write_text(text, encoding="utf-8")
        print(f"f32 perplexity: {session.text(model, quant='f32').perplexity(text)}")
        for quant in quants:
            ours = session.text(model, quant=quant).perplexity(text).perplexity
            arguments = (
                "-m",
                peer.file(quant),
                "-f",
                path,
                "-c",
                512,
                "-t",
                threads,
                "--no-escape",
            )
            (theirs,) = re.findall(
                r"PPL = ([\d.]+)", "".join(peer.run("llama-perplexity", *arguments))
            )
            print(f"{quant} perplexity: {ours:.4f} against {theirs}")


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("peer", type=Path, help="llama.cpp's source folder")
    parser.add_argument("--build", default="build", help="its build folder, within that")
    parser.add_argument("--quants", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument(
        "--rows", nargs="+", choices=[*ROWS, "perplexity"], default=["prefill", "decode"]
    )
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    options = parser.parse_args()
    peer = Peer(options.peer, options.build, options.model)
    common.describe_machine()
    for row in options.rows:
        if row == "perplexity":
            compare_perplexity(peer, options.model, options.quants, options.threads)
            continue
        for quant in options.quants:
            compare_speed(peer, options.model, quant, row, options.threads, options.runs)


if __name__ == "__main__":
    main()
