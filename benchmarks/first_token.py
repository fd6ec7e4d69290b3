"""A page's time to its first token, over HTTP, on a twin of Surya's shape beside llama.cpp."""

import argparse
import contextlib
import random
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import httpx
import pypdfium2

from benchmarks import common, twin
from benchmarks.peer import Peer
from benchmarks.servers import compare, inferry_server, peer_server
from tests.support import image_part, pages, saved

# The type of the peer's tower, and its flags. Without flash attention, a page takes it 9 GB more.
SETTINGS = ["q8_0 -fa on", "bf16 -fa on", "f16 -fa on", "q8_0 -fa off"]
TOKEN_SIDE = 32
MOST_TEXT_TOKENS = 40  # In a prompt, beside the page's.


def pages_an_hour(dpi: int, client: httpx.Client, rng: random.Random) -> float:
    """Each Letter page is new to both engines' caches."""
    document, _ = pages.make_pdf(pages.full, seed=rng.randrange(2**31))
    picture = pypdfium2.PdfDocument(document)[0].render(scale=dpi / 72).to_pil().convert("RGB")
    content = [image_part(saved(picture)), {"type": "text", "text": "Read this page."}]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 1}
    start = time.perf_counter()
    reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    seconds = time.perf_counter() - start
    tokens = reply["usage"]["prompt_tokens"]
    print(f"  {seconds:.2f} s for {tokens} tokens", flush=True)
    page_tokens = round(picture.width / TOKEN_SIDE) * round(picture.height / TOKEN_SIDE)
    assert 0 < tokens - page_tokens <= MOST_TEXT_TOKENS, "the page was resized"
    return 3600 / seconds


def measure(peer: Peer, kind: str, dpi: int, runs: int, settings: list[str]) -> common.Comparison:
    """Both read the same text model. We find its float16 tower, and pack that in 8 bits."""
    model = peer.file(kind)
    peer.tower("f16")

    @contextlib.contextmanager
    def theirs(setting: str) -> Iterator[httpx.Client]:
        tower, flags = setting.split(maxsplit=1)
        with peer_server(peer, model)(f"--mmproj {peer.tower(tower)} -np 1 {flags}") as client:
            yield client

    return compare(inferry_server(model), theirs, partial(pages_an_hour, dpi), runs, settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="llama.cpp's source folder")
    parser.add_argument("--build", default="build", help="its build folder, within that")
    parser.add_argument("--type", default="Q8_0", help="the text model's; Surya's own is f16")
    parser.add_argument("--dpi", type=int, default=192)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--setting", action="append", help=f"in place of {SETTINGS}")
    options = parser.parse_args()
    common.describe_machine()
    peer = Peer(options.peer, options.build, twin.SURYA)
    result = measure(peer, options.type, options.dpi, options.runs, options.setting or SETTINGS)
    shares = common.spread([1 / ratio for ratio in result.ratios])
    print(
        f"{3600 / result.ours:.1f} s against {3600 / result.theirs:.1f} s, which is {shares} of "
        f"the peer's time, with the peer at {result.setting!r}"
    )


if __name__ == "__main__":
    main()
