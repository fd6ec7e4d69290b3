"""The soak's models, and what it asks them."""

import functools
import random
from pathlib import Path
from typing import NamedTuple

from tests.support import PROSE

MODELS = ("plain", "hybrid")
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}<|start|>{{ message.role }}
{{ message.content }}<|end|>
{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant
{% endif %}"""
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 2048}
HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
KINDS = {"greedy": 60, "seeded": 25, "guided": 8, "repeating": 5, "long": 2}
LONG_PREFIXES = 8
LONG_CHARACTERS = 2800  # Over 1,024 tokens, from which a prefix goes to the disk cache.
REPEATED_TOKENS = (300, 301)


class Case(NamedTuple):
    """A question whose reply must be the same at any time, and through any route."""

    model: str
    prompt: str
    max_tokens: int
    seed: int | None = None  # With none, the reply is greedy.
    regex: str | None = None
    repeats: bool = False  # Whether a bias makes its reply repeat itself, so that it is drafted.


def save_models(folder: Path) -> None:
    """A Llama, and a Qwen3.5 with a recurrent layer, both tiny and random."""
    from tests.support import twins  # Slow to import.

    tokenizer = twins.make_tokenizer(template=TEMPLATE, added=[])
    twins.save(folder / "plain", "llama", tokenizer=tokenizer, **SHAPE)
    twins.save(folder / "hybrid", "qwen3_5_text", tokenizer=tokenizer, **SHAPE, **HYBRID)


@functools.cache
def numbered(number: int) -> Case:
    rng = random.Random(f"case {number}")
    (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
    start = rng.randrange(100_000)
    prompt = f"Say: {PROSE[start : start + rng.randint(5, 160)]}."
    case = Case(rng.choice(MODELS), prompt, rng.randint(1, 12))
    if kind == "seeded":
        return case._replace(seed=number)
    if kind == "guided":
        return case._replace(regex=f"[a-z]{{1,{rng.randint(1, 60)}}} and so on")
    if kind == "repeating":
        return case._replace(repeats=True, max_tokens=32)
    if kind == "long":
        start = LONG_CHARACTERS * rng.randrange(LONG_PREFIXES)
        return case._replace(prompt=f"Read: {PROSE[start : start + LONG_CHARACTERS]}{prompt}")
    return case
