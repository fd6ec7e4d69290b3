"""GGUF tokenizers, on llama.cpp's own test vocabularies and beside llama-server."""

import contextlib
import json
import os
import random
import re
from pathlib import Path

import httpx
import pytest

from benchmarks.peer import Peer
from inferry.checkpoints.gguf.header import Header, StoredArray
from inferry.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS
from inferry.checkpoints.tokenizer import Tokenizer
from tests.support import vocabularies
from tests.support.vocabularies import AWKWARD, open_checkpoint, random_texts

FOLDER = Path(os.environ["PEER"])
FILES = {
    path.stem.removeprefix("ggml-vocab-"): path
    for path in sorted(FOLDER.glob("models/ggml-vocab-*.gguf"))
}
SEPARATOR = "\n__ggml_vocab_test__\n"
TEMPLATE = "{% for message in messages %}User: {{ message.content }}\n{% endfor %}Model:"
WITH_CASES = [name for name, path in FILES.items() if Path(f"{path}.inp").exists()]
# llama.cpp only approximates some makers' rules, and we keep to those. These find the texts on
# which that shows.
CAPITAL_IN_A_WORD = r"\w[A-ZΕ]"
APPROXIMATED = {
    "gpt-4o llama4 kanana2 talkie minimax-m2 inkling2 granite-embed-multi-97m tekken pixtral "
    "tekken-num3": r"\wΕ|[^\0-\x7f][A-Z]",  # Only ASCII's letters have a case there.
    "youtu flint": CAPITAL_IN_A_WORD,
    "tiny_aya cohere2moe": rf"{CAPITAL_IN_A_WORD}|\s[\d½²]",
    "afmoe": r"\s[\d½²]",
    "kimi-k2": rf"{CAPITAL_IN_A_WORD}|[\u0301\u0900-\u0e7f]",  # Marks are no part of its words.
    "deepseek-llm deepseek-coder": r"\u3000",
    "bert-bge": r"[\u0900-\u0e7f\uac00-\ud7af]",  # It decomposes and drops marks in its own way.
}


def exact_texts(name, texts):
    for names, pattern in APPROXIMATED.items():
        if name in names.split():
            return [text for text in texts if not re.search(pattern, text)]
    return texts


def keys_of(path):
    keys = {
        key.removeprefix("tokenizer.ggml."): value.read() if type(value) is StoredArray else value
        for key, value in Header(path).metadata.items()
        if key.startswith("tokenizer.ggml.")
    }
    if "precompiled_charsmap" in keys:
        keys["precompiled_charsmap"] = bytes(keys["precompiled_charsmap"])
    return keys


@contextlib.contextmanager
def serve(path, *flags):
    """Gives a function that posts to llama-server."""
    server = Peer(FOLDER, "build", "").serve("-m", path, "-t", 1, "--no-warmup", *flags)
    with server as url, httpx.Client(base_url=url, timeout=60) as client:
        yield lambda route, **body: client.post(route, json=body).raise_for_status().json()


def disagreements(tokenizer, post, texts):
    return [
        text
        for text in texts
        if tokenizer.encode(text, add_special_tokens=True).ids
        != post("/tokenize", content=text, add_special=True)["tokens"]
    ]


def cases_of(path):
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    return list(zip(texts, ([*map(int, line.split())] for line in lines), strict=True))


@pytest.mark.parametrize("name", WITH_CASES)
def test_its_own_cases(name):
    tokenizer = Tokenizer(open_checkpoint(FILES[name]))
    for text, tokens in cases_of(FILES[name]):
        assert tokenizer.encode(text, add_special_tokens=False).ids == tokens, text
        if tokenizer.spells_bytes:
            assert tokenizer.decode(tokens) == text


def test_the_space_before_a_text_is_added_to_its_own():
    tokenizer = Tokenizer(open_checkpoint(FILES["llama-spm"]))
    assert tokenizer.encode(" Hello world", add_special_tokens=False).ids == [29871, 15043, 3186]


@pytest.fixture(scope="module", params=FILES)
def real(request, tmp_path_factory):
    """A vocabulary's name, a tiny model that has it, and llama-server with that model."""
    source = FILES[request.param]
    path = tmp_path_factory.mktemp("real") / "model.gguf"
    name = open_checkpoint(source).own_name
    vocabularies.save(path, keys_of(source), name=name, template=TEMPLATE)
    with serve(path) as post:
        yield request.param, path, post


def test_real_vocabularies_beside_its_server(real):
    name, path, post = real
    tokenizer = Tokenizer(open_checkpoint(path))
    rng = random.Random(0)
    markers = [spelling for _, spelling in sorted(tokenizer.special.items())[:40]]
    texts = AWKWARD + random_texts(150)
    texts += [f"{rng.choice(markers)}{text}{rng.choice(markers)} a" for text in texts[:50]]
    assert disagreements(tokenizer, post, exact_texts(name, texts)) == []


def test_end_tokens_beside_its_server(real):
    _, path, post = real
    checkpoint = open_checkpoint(path)
    ours = set(checkpoint.read_optional("generation_config.json")["eos_token_id"])
    theirs = set()
    for token in ours.union(sorted(Tokenizer(checkpoint).special)[:40]):
        reply = post("/completion", prompt=[0], n_predict=2, logit_bias=[[token, 100]])
        if reply["stop_type"] == "eos":
            theirs.add(token)
    assert ours == theirs


def test_a_chat_beside_its_server_and_under_a_grammar(session, real):
    name, path, post = real
    if name in ("bert-bge", "nomic-bert-moe"):
        pytest.skip("it is an encoder's")
    model, messages = session.text(path), [{"role": "user", "content": "Hello"}]
    text = post("/apply-template", messages=messages)["prompt"]
    expected = post("/tokenize", content=text, add_special=True)["tokens"]
    assert model.tokenize(messages).tokens == expected

    answer = {"città": " <s> 🦙\n\n  <eos>"}
    reply = model.generate(messages, json_schema={"const": answer}, max_tokens=100)
    assert (json.loads(reply.text), reply.finish_reason) == (answer, "stop")


@pytest.fixture(scope="module")
def spanning_merges():
    return vocabularies.byte_level(AWKWARD * 3 + random_texts(3000), 4000)


@pytest.mark.parametrize("name", [name for name, pre in PRE_TOKENIZERS.items() if pre.byte_level])
def test_each_pre_tokenizer_beside_its_server(tmp_path, spanning_merges, name):
    path = vocabularies.save(tmp_path / "model.gguf", spanning_merges | {"pre": name})
    with serve(path) as post:
        texts = exact_texts(name, AWKWARD + random_texts(100))
        assert disagreements(Tokenizer(open_checkpoint(path)), post, texts) == []
