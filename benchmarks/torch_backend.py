"""The torch backend's speed on twins, beside transformers' own `generate`. It downloads nothing."""

import argparse
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers

import inferry
from benchmarks import common
from inferry.api.speed import Meter
from tests.support import twins

# Wide enough that a GPU's time is not all overhead, and shallow enough for two cores.
SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "initializer_range": 0.02,
}
# Tokens of a prompt, tokens of a reply, and streams.
CASES = {"prefill": (512, 1, 1), "decode": (1, 32, 1), "8 streams": (1, 32, 8)}


def ours(meter: Meter, prompt: int, reply: int, streams: int) -> float:
    measured = meter.prefill(prompt, 1) if reply == 1 else meter.decode(reply, 0, streams, 1)
    return measured.tokens_per_second


def theirs(model: transformers.PreTrainedModel, prompt: int, reply: int, streams: int) -> float:
    tokens = [random.choices(range(model.config.vocab_size), k=prompt)] * streams
    lengths = {"min_new_tokens": reply, "max_new_tokens": reply}
    start = time.perf_counter()
    model.generate(torch.tensor(tokens, device=model.device), do_sample=True, **lengths).cpu()
    return max(prompt, reply) * streams / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    common.describe_machine()
    on_gpu = options.device != "cpu"
    print(f"On {torch.cuda.get_device_name() if on_gpu else 'the CPU'}, in tokens a second:")
    transformers.logging.set_verbosity_error()
    dtype = torch.bfloat16 if on_gpu else torch.float32
    with tempfile.TemporaryDirectory() as scratch, inferry.Session() as session:
        folder = twins.save(Path(scratch), "qwen3", dtype, **SHAPE)
        meter = Meter(session, session.text(folder, backend="torch", device=options.device))
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        reference.to(options.device)
        for name, case in CASES.items():
            measures = partial(ours, meter, *case), partial(theirs, reference, *case)
            common.interleave(1, *measures)  # A first run chooses kernels.
            print(f"{name}: {common.interleave(options.runs, *measures)}", flush=True)


if __name__ == "__main__":
    main()
