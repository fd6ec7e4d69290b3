"""The memory that a first load of a quantized file takes."""

import argparse
import os
import tempfile
from pathlib import Path

import inferry
from benchmarks import twin
from benchmarks.peer import Peer
from benchmarks.workloads import PROSE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="llama.cpp's source folder")
    parser.add_argument("-m", "--model", default=twin.QWEN3)
    parser.add_argument("--types", nargs="+", default=["Q1_0", "Q2_0", "Q4_K_M"])
    options = parser.parse_args()
    peer = Peer(options.peer, "build", options.model)
    for kind in options.types:
        path = peer.file(kind)
        with tempfile.TemporaryDirectory() as cache, inferry.Session() as session:
            os.environ["INFERRY_CACHE"] = cache
            model = session.text(path)
            model.load()
            packing = session.status().workers[0].memory.peak_bytes
            model.generate(PROSE[:2500], max_tokens=4)  # It fills a step of 512 tokens.
            memory = session.status().workers[0].memory
        size = path.stat().st_size
        running = memory.peak_bytes - memory.cache_bytes
        print(
            f"{kind}: a file of {size / 1e6:.0f} MB, weights {memory.weight_bytes / size:.2f}x; "
            f"peak {packing / 1e6:.0f} MB in packing, and in running {running / 1e6:.0f} MB "
            f"with {memory.cache_bytes / 1e6:.0f} MB of cache besides"
        )


if __name__ == "__main__":
    main()
