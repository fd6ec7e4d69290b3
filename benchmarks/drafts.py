"""Replies with nothing to copy from, for measuring draft models."""

import random
import shutil
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
import safetensors.torch

from benchmarks.workloads import PLAIN, timed_stream
from tests.support import SMOL, download

# Each run takes the next four, which are a mix of chat, code and reasoning.
PROMPTS = [
    "Why do leaves change colour in autumn?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Think step by step.",
    "Suggest a plan for a rainy weekend with two small children.",
    "Write a short story about a lighthouse keeper who finds a map.",
    "Show how to read a CSV file and sum one column in JavaScript.",
    "Three friends share a bill of 87 euros, and one pays twice as much. Work out each share.",
    "What should I check before I buy a used bicycle?",
    "Explain the difference between a virus and a bacterium.",
    "Write an SQL query that finds the five best customers of last year, and explain it.",
    "Is it better to pay off a loan at 4% or to save at 3%? Give your reasons.",
    "Write a C function that reverses a linked list.",
    "Draft a polite email that asks a landlord to repair the heating.",
    "Write a shell script that backs up a folder every night.",
    "All squares are rectangles. Does it follow that some rectangles are squares? Explain why.",
    "How does a refrigerator work?",
    "Give me a recipe for lentil soup.",
    "Write a Python class for a queue with a fixed capacity.",
    "How many ways are there to seat five people in a row? Show your working.",
    "Describe the causes of the industrial revolution.",
]
PROMPTS_A_RUN = 4
REPLY_TOKENS = 96


class Chats:
    """A workload: tokens a second after each reply's first, which is a decode's speed."""

    def __init__(self, temperature: float = 0, *, drafts: bool = True) -> None:
        self._options = PLAIN | {"temperature": temperature, "drafts": drafts, "ignore_eos": False}
        self._asked: Counter[httpx.Client] = Counter()

    def __call__(self, client: httpx.Client, rng: random.Random) -> float:
        tokens, seconds = 0, 0.0
        for _ in range(PROMPTS_A_RUN):
            prompt = PROMPTS[self._asked[client] % len(PROMPTS)]
            self._asked[client] += 1
            body = self._options | {
                "messages": [{"role": "user", "content": prompt}],
                "max_tokens": REPLY_TOKENS,
                "seed": rng.randrange(2**31),
            }
            timed = timed_stream(client, "chat/completions", body)
            tokens += timed.tokens - 1
            seconds += timed.seconds
        return tokens / seconds


def never_agreeing() -> Path:
    """SmolLM2-135M with its vocabulary shuffled, so that it costs the same and is always wrong."""
    folder = Path("build/benchmarks/SmolLM2-135M-shuffled").resolve()
    if not folder.exists():
        shutil.copytree(download(SMOL), folder)
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        embedding = tensors["model.embed_tokens.weight"]
        order = np.random.default_rng(0).permutation(len(embedding))
        tensors["model.embed_tokens.weight"] = embedding[order]
        safetensors.torch.save_file(tensors, folder / "shuffled", {"format": "pt"})
        (folder / "shuffled").replace(folder / "model.safetensors")
    return folder
