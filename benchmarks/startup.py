"""Start-up times with a warm disk cache, and a worker's memory beyond its weights and cache."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

import inferry
from benchmarks import common

INFERRY = Path(sys.executable).with_name("inferry")


def timed(*arguments: str) -> tuple[float, bytes]:
    start = time.perf_counter()
    output = subprocess.run([INFERRY, *arguments], capture_output=True, check=True).stdout
    return time.perf_counter() - start, output


def beyond_prefill(model: str) -> float:
    """The whole command for one token, with its exit."""
    seconds, output = timed("run", "-m", model, "--max-tokens", "1", "--json", "Hello")
    return seconds - float(json.loads(output)["timings"]["prefill"])


def overhead(model: str) -> float:
    """After the work that takes the most: a full batch, scored prompts and a grammar."""
    with inferry.Session() as session:
        handle = session.text(model)
        tokens = random.choices(range(handle.load().vocab_size), k=512)
        job, cache = handle.submit(tokens, max_tokens=8, n=64, temperature=1, logprobs=20), 0
        for _ in job:  # The choices' blocks are free again once they end.
            cache = max(cache, session.status().workers[0].memory.cache_bytes)
        handle.generate(tokens, max_tokens=0, prompt_logprobs=True)
        handle.generate("Describe a cat", max_tokens=20, json_schema={"type": "object"})
        memory = session.status().workers[0].memory
    return (memory.peak_bytes - memory.weight_bytes - cache) / 1e6


def main() -> None:
    options = common.parser(__doc__).parse_args()
    common.describe_machine()
    beyond_prefill(options.model)
    runs = range(options.runs)
    print("--help, s:", common.spread([timed("--help")[0] for _ in runs]))
    print(
        "first token beyond its prefill, s:",
        common.spread([beyond_prefill(options.model) for _ in runs]),
    )
    print(f"peak memory beyond weights and the fullest cache: {overhead(options.model):.0f} MB")


if __name__ == "__main__":
    main()
