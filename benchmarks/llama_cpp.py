"""Beside llama.cpp, on the same GGUF file and threads. As a command, it compares perplexities."""

import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import inferry
from benchmarks import common
from benchmarks.peer import Peer
from inferry.api.speed import Meter
from inferry.system import host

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
