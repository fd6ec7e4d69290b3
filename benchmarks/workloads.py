"""Requests that any OpenAI-compatible server takes. Each makes new prompts, and gives a rate."""

import difflib
import json
import random
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import httpx

Workload = Callable[[httpx.Client, random.Random], float]
PROSE = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
SENTENCES = [
    each for each in re.split(r"(?<=\.) ", PROSE) if re.fullmatch(r"[A-Za-z ,]{60,160}\.", each)
]
# The peer's defaults would filter the tokens.
PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True, "drafts": False}
LONG_PROMPT = 8000
ORDER = {
    "type": "object",
    "properties": {
        "product": {"type": "string", "maxLength": 60},
        "quantity": {"type": "integer"},
        "destination_city": {"type": "string", "maxLength": 40},
        "order_number": {"type": "string", "maxLength": 20},
        "urgent": {"type": "boolean"},
    },
    "required": ["product", "quantity", "destination_city", "order_number", "urgent"],
    "additionalProperties": False,
}
PRODUCTS = ["steel garden chairs", "blue wool blankets", "oak picture frames", "copper tea kettles"]
CITIES = ["Lisbon", "Nairobi", "Osaka", "Toronto", "Helsinki", "Santiago", "Adelaide"]


def _post(client: httpx.Client, route: str, **body: Any) -> Any:
    return client.post(f"/v1/{route}", json=body).raise_for_status().json()


def _tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(1000, 40000), k=count)


class Timed(NamedTuple):
    tokens: int
    seconds: float  # From the first text to the end.


def timed_stream(client: httpx.Client, route: str, body: dict[str, Any]) -> Timed:
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    first_text_at = None
    with client.stream("POST", f"/v1/{route}", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if not line.startswith("data: {"):
                continue
            chunk = json.loads(line.removeprefix("data: "))
            for choice in chunk["choices"]:
                has_text = choice.get("text") or choice.get("delta", {}).get("content")
                if has_text and first_text_at is None:
                    first_text_at = time.perf_counter()
    assert first_text_at is not None, chunk
    return Timed(chunk["usage"]["completion_tokens"], time.perf_counter() - first_text_at)


def prefill(client: httpx.Client, rng: random.Random, tokens: int = 512) -> float:
    prompt = _tokens(rng, tokens)
    start = time.perf_counter()
    _post(client, "completions", prompt=prompt, max_tokens=1, temperature=0, cache_prompt=False)
    return tokens / (time.perf_counter() - start)


def decode(client: httpx.Client, rng: random.Random, streams: int = 1, tokens: int = 128) -> float:
    def stream(prompt: list[int]) -> None:
        body = PLAIN | {"prompt": prompt, "max_tokens": tokens}
        assert timed_stream(client, "completions", body).tokens == tokens

    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(stream, [_tokens(rng, 4) for _ in range(streams)]))
    return streams * tokens / (time.perf_counter() - start)


def long_decode(client: httpx.Client, rng: random.Random) -> float:
    """After 8,000 tokens, all but the last few of which are cached from the second run on."""
    prompt = _tokens(random.Random(0), LONG_PROMPT - 4) + _tokens(rng, 4)
    timed = timed_stream(client, "completions", PLAIN | {"prompt": prompt, "max_tokens": 128})
    return (timed.tokens - 1) / timed.seconds


def extraction(client: httpx.Client, rng: random.Random) -> float:
    """Requests a minute, of 32 that are sent at once."""
    notes = f"Shop {rng.randrange(10**6)}. Notes: {' '.join(rng.sample(SENTENCES, 60))}"
    ids = client.post("/tokenize", json={"prompt": notes, "content": notes}).json()["tokens"][:480]
    text = client.post("/detokenize", json={"tokens": ids}).json()
    system = f"{text.get('prompt') or text['content']}\nExtract the order in the message as JSON."

    def extract(message: str) -> None:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": message}]
        form = {
            "type": "json_schema",
            "json_schema": {"name": "order", "schema": ORDER, "strict": True},
        }
        reply = _post(
            client,
            "chat/completions",
            messages=messages,
            response_format=form,
            temperature=0,
            max_tokens=200,
        )
        assert list(json.loads(reply["choices"][0]["message"]["content"])) == ORDER["required"]

    orders = [
        f"Order {rng.randrange(10**5)}: please send {rng.randrange(2, 99)} {rng.choice(PRODUCTS)} "
        f"to our warehouse in {rng.choice(CITIES)}. {rng.choice(['It is urgent.', 'No hurry.'])}"
        for _ in range(32)
    ]
    start = time.perf_counter()
    with ThreadPoolExecutor(len(orders)) as pool:
        list(pool.map(extract, orders))
    return 60 * len(orders) / (time.perf_counter() - start)


def rewriting(client: httpx.Client, rng: random.Random) -> float:
    """Tokens a second, with the prefill, for three passages of ten sentences with typing errors."""
    tokens, start = 0, time.perf_counter()
    for _ in range(3):
        words = (passage := " ".join(rng.sample(SENTENCES, 10))).split()
        for at in rng.sample([at for at, word in enumerate(words) if len(word) > 5 and at > 4], 4):
            words[at] = words[at][:2] + words[at][3:]
        typed, begun = " ".join(words), " ".join(words[:4])
        prompt = f"Text with typos:\n{typed}\n\nThe same text, corrected:\n{begun}"
        reply = _post(
            client, "completions", prompt=prompt, temperature=0, max_tokens=300, stop=["\n"]
        )
        tokens += reply["usage"]["completion_tokens"]
        likeness = difflib.SequenceMatcher(
            None, passage.split()[4:], reply["choices"][0]["text"].split()
        )
        print(f"    {likeness.ratio():.0%} of the words are the clean passage's", flush=True)
    return tokens / (time.perf_counter() - start)
