"""Short requests from many clients, mixed with disconnects, cancels, bad bodies and killed workers.

It fails unless every request ends exactly once, no block leaks, and memory is flat after warm-up.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks import common
from tests.support import PROSE, SMOL, eventually
from tests.support.server import Server, serve

CHAT = "/v1/chat/completions"
KINDS = {"whole": 30, "stream": 30, "guided": 10, "leave": 10, "cancel": 10, "bad": 10}
CACHE_TOKENS = 4096  # Small enough that the warm-up fills it.
KILLS_AT = (0.1, 0.2, 0.3, 0.4)  # The last worker then lives long enough to show a leak.
WARM_AT = 0.6
MOST_GROWTH = 16e6


def request(server: Server, number: int) -> str:
    """Makes one request, checks that its reply has one ending, and says which."""
    rng, job_id = random.Random(number), f"soak-{number}"
    (kind,) = rng.choices(list(KINDS), KINDS.values())
    start = rng.randrange(100000)
    messages = [{"role": "user", "content": PROSE[start : start + rng.randint(5, 80)]}]
    body = {"messages": messages, "max_tokens": rng.randint(1, 16), "n": rng.choice([1, 1, 2])}
    headers = {"X-Request-Id": job_id}
    if kind == "guided":
        body["guided_regex"] = f"[a-z]{{1,{rng.randint(1, 60)}}}"
    if kind == "bad":
        content = rng.choice(
            [b"{", b"[" * 999, b'{"messages": []}', b'{"messages": 5}', os.urandom(99)]
        )
        return f"bad: {server.http.post(CHAT, content=content, headers=headers).status_code}"
    if kind in ("leave", "cancel"):
        with server.send(
            CHAT, job_id, **body | {"max_tokens": 200, "stream": rng.random() < 0.5}
        ) as socket:
            time.sleep(rng.uniform(0, 1.5))
            if kind == "leave":
                return "leave"
            server.post(f"/v1/jobs/{job_id}/cancel")
            return f"cancel: {socket.recv(12)[-3:].decode()}"
    response = server.http.post(CHAT, json=body | {"stream": kind == "stream"}, headers=headers)
    finishes = len(re.findall(r'"finish_reason":"', response.text))
    errors, closes = response.text.count('{"error":'), response.text.count("data: [DONE]")
    if errors:
        assert (errors, closes, "SIGKILL" in response.text) == (1, 0, True), response.text
        return f"{kind}: killed"
    assert (finishes, closes) == (body["n"], kind == "stream"), response.text
    return f"{kind}: 200"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default=SMOL)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    options = parser.parse_args()
    common.describe_machine()
    flags = ("-m", options.model, "--memory", "4GB", "--cache-tokens", CACHE_TOKENS, "--preload")
    with serve(*flags) as server, ThreadPoolExecutor(options.clients) as pool:
        outcomes: Counter[str] = Counter()
        sizes = []
        kills = {int(share * options.requests) for share in KILLS_AT}
        for number, outcome in enumerate(
            pool.map(lambda n: request(server, n), range(options.requests))
        ):
            outcomes[outcome] += 1
            if number in kills:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(eventually(server.worker)["pid"], signal.SIGKILL)
            if number >= WARM_AT * options.requests and number % 50 == 0:
                system = server.get("/v1/system")
                sizes.append(
                    (
                        system["server"]["resident_bytes"],
                        system["workers"][0]["memory"]["resident_bytes"],
                    )
                )
        time.sleep(2)
        system, jobs = server.get("/v1/system"), server.get("/v1/jobs")["data"]
        logged = Counter(re.findall(r" id=(soak-\d+) ", server.log))
        lines = server.log.count(f"POST {CHAT} ")

    (worker,) = system["workers"]
    totals = worker["statistics"]
    ended = (
        sum(totals[f"{ending}_jobs"] for ending in ("completed", "cancelled", "failed")) - 1
    )  # The preload.
    growth = [max(series) - series[0] for series in zip(*sizes, strict=True)]
    print(dict(sorted(outcomes.items())))
    print(
        f"{lines} log lines; {ended} jobs ended, of {len(logged)}; "
        f"{totals['crashes']} crashes; {worker['blocks']}"
    )
    for name, first, more in zip(("server", "worker"), sizes[0], growth, strict=True):
        print(f"{name}: {first / 1e6:.0f} MB after warm-up; at most {more / 1e6:.1f} MB more later")
    checks = {
        "every request ends once": lines == options.requests
        and ended == len(logged) == logged.total()
        and not jobs,
        "no block leaks": worker["blocks"]["used"] == 0
        and sum(worker["blocks"].values()) * 32 == CACHE_TOKENS,
        "no reservation leaks": system["budget"]["request_bytes"] == 0,
        "bad bodies are 400s": all(
            name == "bad: 400" for name in outcomes if name.startswith("bad")
        ),
        "memory is flat": max(growth) < MOST_GROWTH,
    }
    if failed := [name for name, holds in checks.items() if not holds]:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main()
