"""What the server costs: HTTP against in-process decode, two busy models, /health, idle CPU."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

import inferry
from benchmarks import common
from tests.support import SMOL
from tests.support.server import Server, serve

TOKENS = 128
SAMPLING = {"max_tokens": TOKENS, "temperature": 1, "ignore_eos": True}


def prompt(length: int = 1) -> list[int]:
    return random.choices(range(100, 500), k=length)


def stream(server: Server, model: str = "a", length: int = 1, tokens: int = TOKENS) -> None:
    body = SAMPLING | {"max_tokens": tokens}
    server.events("/v1/completions", model=model, prompt=prompt(length), **body)


def main() -> None:
    options = common.parser(__doc__).parse_args()
    common.describe_machine()
    # Two models, so that neither finds its weights in the processor's cache thanks to the other.
    models = ("-m", f"a={options.model}", "-m", f"b={SMOL}")
    with (
        serve(*models, "--preload") as server,
        inferry.Session() as session,
        ThreadPoolExecutor(32) as pool,
    ):
        local = session.text(options.model)
        local.generate(prompt(), max_tokens=1)

        def speed(work, tokens=TOKENS):
            def measure() -> float:
                start = time.perf_counter()
                work()
                return tokens / (time.perf_counter() - start)

            return measure

        over_http = speed(lambda: stream(server))
        in_process = speed(lambda: local.generate(prompt(), **SAMPLING))
        print(
            "decode over HTTP, against in process:",
            common.interleave(options.runs, over_http, in_process),
        )

        def both(mapping):
            counts = (TOKENS, 5 * TOKENS // 2)  # About as long on each.
            return speed(
                lambda: list(mapping(partial(stream, server), "ab", (1, 1), counts)), sum(counts)
            )

        print(
            "two models together, against in turn:",
            common.interleave(options.runs, both(pool.map), both(map)),
        )

        load = [pool.submit(stream, server, "ab"[client % 2], 40) for client in range(32)]
        waits = []
        while not all(each.done() for each in load):
            start = time.perf_counter()
            server.get("/health")
            waits.append(1000 * (time.perf_counter() - start))
            time.sleep(0.05)
        print(f"/health beside 32 streams, ms: {common.spread(waits, 1)} over {len(waits)} calls")

        parent = psutil.Process(server.process.pid)
        processes = [parent, *parent.children()]

        def cpu_seconds() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        time.sleep(1)
        before = cpu_seconds()
        time.sleep(20)
        print(f"CPU in 20 idle seconds, with two models loaded: {cpu_seconds() - before:.2f} s")


if __name__ == "__main__":
    main()
