"""Damages a checkpoint in seeded ways, and loads and runs each result.

    python -m tests.support.fuzz PATH CASES

It prints how the cases ended, and fails on any end but success or an error of ours.
"""

import json
import logging
import random
import resource
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from inferry.backends.choice import open_model
from inferry.backends.native.backend import NativeBackend
from inferry.chat.model import TextModel
from inferry.checkpoints.gguf.header import Header
from inferry.core.errors import InferryError
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.requests import TextPrompt
from tests.support.stepping import logits_alone

MEMORY, SECONDS = 3 * 2**30, 30
NUMBERS = [0, 1, 2, 3, 8, 9, 31, 32, 33, 41, 42, 64, 142, 255, 256, 2**16, 2**23, 2**31, 2**32 - 1]
NUMBERS += [2**40, 2**63, 2**64 - 1]
VALUES = [
    *NUMBERS,
    -1,
    0.5,
    1e300,
    None,
    True,
    "",
    "U8",
    "U32",
    "F64",
    "BF16",
    [],
    [0],
    [1, 1, 1],
    {},
]


def damage_gguf(data, rng, header):
    """Mostly the counts, types, shapes and offsets, which follow a name."""
    name = rng.choice([*header.metadata, *header.tensors]).encode()
    after = data.index(len(name).to_bytes(8, "little") + name) + 8 + len(name)
    anywhere = rng.randrange(min(each.start for each in header.tensors.values()))
    at = rng.choice(
        [after + 4 * rng.randrange(7)] * 6 + [after - 1, rng.choice([4, 8, 16]), anywhere]
    )
    size = rng.choice([1, 4, 8])
    old = int.from_bytes(data[at : at + size], "little")
    new = rng.choice([rng.choice(NUMBERS), old + 1, old - 1, old + 32, old * 2, old // 2])
    return data[:at] + (new % 256**size).to_bytes(size, "little") + data[at + size :]


def damage_json(text, rng):
    holder = tree = json.loads(text)
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (holder[key] and isinstance(holder[key], dict | list) and rng.random() < 0.9):
            break
        holder = holder[key]
    old = holder.pop(key) if isinstance(holder, dict) else holder[key]
    near = [old + 1, old * 2, old // 2] if type(old) is int else []
    if rng.random() < 0.9:
        holder[key] = rng.choice(near if near and rng.random() < 0.5 else VALUES)
    return json.dumps(tree).encode()


def damage_safetensors(data, rng):
    end = 8 + int.from_bytes(data[:8], "little")
    header = damage_json(data[8:end], rng)
    if rng.random() < 0.5:  # The same bytes in another shape or type, which the library allows.
        tree = json.loads(data[8:end])
        entry = tree[rng.choice([name for name in tree if name != "__metadata__"])]
        alike = {"U32": "F32", "F32": "U32", "F16": "I16", "U8": "I8", "F8_E4M3": "U8"}
        shape = entry["shape"]
        entry |= rng.choice(
            [{"shape": shape[::-1]}, {"shape": [1, *shape]}, {"dtype": alike[entry["dtype"]]}]
        )
        header = json.dumps(tree).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


def run(source, executor):
    options, limits = (
        ModelOptions(source=str(source), backend="native"),
        Limits(packed_cache_bytes=1),
    )
    checkpoint, choice = open_model(options, id)
    if choice.kind != "text":
        return
    backend = NativeBackend(checkpoint, options, limits)
    model = TextModel(checkpoint, options, backend, 32, limits, executor)
    backend.load(backend.cache_layout.pages_to_run(32), 1, id)
    tokens = model.prompts.encode(TextPrompt("Hello, 東京")).tokens.tolist()
    logits_alone(backend, tokens)


def main(source, cases):
    if "asan" not in Path("/proc/self/maps").read_text():  # A sanitizer reserves terabytes.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    logging.disable()
    header = Header(source) if source.is_file() else None
    paths = [source] if header else [source / "config.json", source / "model.safetensors"]
    ends, executor = Counter(), ThreadPoolExecutor(1)
    for case in range(cases):
        rng = random.Random(case)
        whole = (path := rng.choice(paths)).read_bytes()
        if rng.random() < 0.1:
            damaged = whole[: int(len(whole) * rng.random() ** 4)]
        elif header:
            damaged = damage_gguf(whole, rng, header)
        else:
            damaged = (damage_json if path.suffix == ".json" else damage_safetensors)(whole, rng)
        path.write_bytes(damaged)
        signal.alarm(SECONDS)
        try:
            run(source, executor)
            ends["ran"] += 1
        except InferryError as error:
            ends[type(error).__name__] += 1
        except BaseException as error:
            error.add_note(f"in case {case}")
            raise
        finally:
            path.write_bytes(whole)
    print(json.dumps(ends))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]))
