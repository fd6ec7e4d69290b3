"""Image generation on twins of FLUX.2 klein: a ternary step's speed, and staged memory."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch

import inferry
from benchmarks import common
from inferry.system import host
from tests.support import diffusion as twins

MIB, IDLE_SECONDS = 2**20, 3
# klein 4B's widths, with a fifth of its 5 double and 20 single blocks.
WIDE = {"attention_head_dim": 128, "num_attention_heads": 24, "num_single_layers": 4}
# About 500 MB each.
MIDDLING = {"attention_head_dim": 128, "num_attention_heads": 8, "num_layers": 3}
MIDDLING |= {"num_single_layers": 11}
ENCODER = {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 128}
ENCODER |= {"num_attention_heads": 8, "num_key_value_heads": 2}


def fastest_float_type() -> torch.dtype:
    rates = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        x, weight, times = torch.randn(512, 3072).to(dtype), torch.randn(3072, 3072).to(dtype), []
        while len(times) < 5 and sum(times) < 2:
            start = time.perf_counter()
            torch.nn.functional.linear(x, weight)
            times.append(time.perf_counter() - start)
        rates[dtype] = 2 * len(x) * weight.numel() / min(times) / 1e9
    print("PyTorch's products:", ", ".join(f"{k} {v:.0f} GFLOP/s" for k, v in rates.items()))
    return max(rates, key=rates.get)


def speed(folder: Path, arguments: argparse.Namespace) -> None:
    """Each run times its second step, which neither loads nor prepares anything."""
    threads = arguments.threads or host.usable_cores()
    torch.set_num_threads(threads)
    dtype, size = fastest_float_type(), (arguments.side, arguments.side)
    floats = twins.save(folder / "floats", twins.klein, torch.bfloat16, transformer=WIDE, blocks=4)
    packed = twins.save_bonsai(folder / "packed", floats, bits=2)
    pipeline, pictures = twins.load(floats, dtype), {}

    def theirs() -> float:
        ends = []
        pictures["theirs"] = twins.draw(
            pipeline,
            seed=1,
            size=size,
            steps=2,
            guidance=1,
            callback_on_step_end=lambda *_: ends.append(time.perf_counter()) or {},
        )
        return 60 / (ends[1] - ends[0])

    with inferry.Session() as session:
        model = session.images(packed, staged=False, threads=threads)

        def ours() -> float:
            job = model.submit(twins.PROMPT, seed=1, size=size, steps=2)
            ends = [time.perf_counter() for each in job if getattr(each, "stage", "") == "denoise"]
            pictures["ours"] = job.result()[0].image
            return 60 / (ends[2] - ends[1])

        result = common.interleave(arguments.runs, ours, theirs)
    print(f"Ternary steps a minute at {size[0]}x{size[1]}, beside diffusers in {dtype}: {result}")
    errors = twins.differences(*pictures.values())
    print(f"The pictures differ by {errors.mean():.2f} of 255 on average, {errors.max()} at most")


def memory(folder: Path, arguments: argparse.Namespace) -> None:
    """The baseline is the worker with its imports, before it has read a weight or run an op."""
    twin = twins.save(
        folder, twins.klein, torch.bfloat16, transformer=MIDDLING, encoder=ENCODER, blocks=4
    )
    sizes = {
        part: sum(path.stat().st_size for path in (twin / part).glob("*.safetensors")) / MIB
        for part in ("text_encoder", "transformer", "vae")
    }
    print("Weights:", ", ".join(f"{part} {size:.0f} MiB" for part, size in sizes.items()))
    for staged in (True, False):
        with inferry.Session(idle_trim=IDLE_SECONDS) as session:
            model = session.images(twin, staged=staged, threads=arguments.threads)
            model.load()
            pid = session.status().workers[0].pid
            baseline, own = host.process_memory(pid)[0], _own_memory(pid)
            after, own_after = [], []
            for run in range(arguments.runs):
                model.generate(f"picture {run}", size=(arguments.side, arguments.side), steps=1)
                after.append((host.process_memory(pid)[0] - baseline) / MIB)
                own_after.append((_own_memory(pid) - own) / MIB)
            peak = (host.process_memory(pid)[1] - baseline) / MIB
            job = model.submit("cancelled", size=(arguments.side, arguments.side), steps=100)
            next(each for each in job if each.stage == "denoise" and each.step)
            job.cancel()
            later = []
            for seconds in (IDLE_SECONDS - 1, 3):
                time.sleep(seconds)
                later.append((host.process_memory(pid)[0] - baseline) / MIB)
        print(
            f"{'Staged' if staged else 'Warm'}: peak {peak:.0f} MiB above the baseline of "
            f"{baseline / MIB:.0f}, {peak / max(sizes.values()):.2f} times the largest stage; "
            f"afterwards {common.spread(after, 0)} MiB above it, of which "
            f"{statistics.median(own_after):.0f} are not mapped files; "
            f"{later[0]:.0f} after a cancel, and {later[1]:.0f} after the idle trim"
        )


def _own_memory(pid: int) -> int:
    found = psutil.Process(pid).memory_info()
    return found.rss - getattr(found, "shared", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--side", type=int, help="of the picture (speed 512, memory 256)")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    arguments.side = arguments.side or {"speed": 512, "memory": 256}[arguments.what]
    common.describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["INFERRY_CACHE"] = folder
        {"speed": speed, "memory": memory}[arguments.what](Path(folder), arguments)


if __name__ == "__main__":
    main()
