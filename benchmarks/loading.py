"""The memory that a first load of a quantized file takes."""

import argparse
import os
import tempfile
from pathlib import Path

import inferry
from benchmarks import twin
from benchmarks.peer import Peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="llama.cpp's source folder")
    peer = Peer(parser.parse_args().peer, "build", twin.QWEN3)
    for kind in ("Q1_0", "Q2_0", "Q4_K_M"):
        with tempfile.TemporaryDirectory() as cache, inferry.Session() as session:
            os.environ["INFERRY_CACHE"] = cache
            model, size = session.text(path := peer.file(kind)), path.stat().st_size
            model.load()
            packing = session.status().workers[0].memory.peak_bytes
            model.generate("Hello", max_tokens=4)
            memory = session.status().workers[0].memory
        print(
            f"{kind}: a file of {size / 1e6:.0f} MB, weights {memory.weight_bytes / size:.2f}x; "
            f"peak {packing / 1e6:.0f} MB in packing, {memory.peak_bytes / 1e6:.0f} MB in running"
        )


if __name__ == "__main__":
    main()
