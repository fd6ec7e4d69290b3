"""Twins that llama.cpp's own converter and quantizer turn into GGUF, on both engines."""

import os
import random
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from benchmarks.peer import Peer
from tests.models.test_rope import YARN, YARN_KEYS
from tests.support import PROSE, gguf_files, twins
from tests.support.families import FAMILIES

FOLDER = Path(os.environ["PEER"])
TOKENS = random.Random(0).choices(range(10, 600), k=400)
LENGTHS = [1, 2, 3, 40, 70, 71, 150, 222, 300, 400]  # The window is 70.
CONTEXT = 512  # Under the trained length of Phi's twin, so that it takes its short factors.
TEXTS = [PROSE[:3000], " Hello  world\n\n    x = 12345", "東京 🙂 café's", "<s>a<|end|> b"]
SHAPE = {"hidden_size": 256, "intermediate_size": 768, "initializer_range": 0.05}
ROPE_CHANGES = {key: change for key, (change, _) in YARN_KEYS.items()}
# It knows a BPE vocabulary only by a published model's checksum, so it is told this one's kind.
CONVERT = """import runpy, sys
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda self, tokenizer, kind=sys.argv.pop(): kind
runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")"""


@pytest.fixture(scope="module")
def peer():
    return Peer(FOLDER, "build", "")


@pytest.fixture(scope="module", params=FAMILIES)
def converted(request, tmp_path_factory):
    """A twin, and its GGUF file in float32."""
    folder, family = tmp_path_factory.mktemp("twin"), FAMILIES[request.param]
    family.save(folder, **SHAPE | family.wide_fields | family.peer_fields)
    family.prepare_for_peer(folder)
    path = tmp_path_factory.mktemp("gguf") / "f32.gguf"
    arguments = [folder, "--outtype", "f32", "--outfile", path, family.peer_pre_tokenizer]
    subprocess.run([sys.executable, "-c", CONVERT, *arguments], cwd=FOLDER, check=True)
    return folder, path


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def serve(peer, path):
    return peer.serve(
        "-m", path, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", 1, "-c", CONTEXT
    )


def our_logprobs(session, path, **options):
    logits = session.text(path, quant="f32", **options).logits(TOKENS)[np.array(LENGTHS) - 1]
    return log_softmax(logits.astype(float))


def their_logprobs(peer, path):
    body = {"n_predict": 1, "n_probs": 604, "cache_prompt": False, "temperature": 0}
    body["logit_bias"] = [[TOKENS[0], 100]]  # So that it samples a whole character.
    rows = []
    with serve(peer, path) as url:
        for length in LENGTHS:
            reply = httpx.post(f"{url}/completion", json=body | {"prompt": TOKENS[:length]}).json()
            ranked = reply["completion_probabilities"][0]["top_logprobs"]
            rows.append([each["logprob"] for each in sorted(ranked, key=lambda each: each["id"])])
    return np.array(rows)


def test_float_logprobs(session, peer, converted):
    twin, path = converted
    ours = our_logprobs(session, path)
    error = np.abs(ours - their_logprobs(peer, path)).max()
    print(f"The worst difference is {error:.5f}")
    assert error < 0.005
    assert np.abs(ours - twins.reference_logprobs(twin, TOKENS)[np.array(LENGTHS) - 1]).max() < 1e-3


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_quantized_logprobs_are_as_near_the_exact_ones_as_its_own(session, peer, converted, kind):
    """Each engine rounds the activations in its own way, so both are held to the file's floats."""
    _, plain = converted
    quantized, widened = (plain.with_name(f"{name}-{kind}.gguf") for name in ("small", "wide"))
    peer.run("llama-quantize", plain, quantized, kind)
    peer.run("llama-quantize", "--allow-requantize", quantized, widened, "F32")
    exact = their_logprobs(peer, widened)
    ours = np.std(our_logprobs(session, quantized) - exact)
    theirs = np.std(their_logprobs(peer, quantized) - exact)
    print(f"{kind}: an error of {ours:.4f} against {theirs:.4f}")
    assert ours < 1.25 * theirs


@pytest.mark.parametrize("change", ROPE_CHANGES.values(), ids=ROPE_CHANGES)
def test_rope_keys(session, peer, tmp_path, change):
    path, _ = gguf_files.save(tmp_path, "qwen3", "F32", change=change, rope_parameters=YARN)
    assert np.abs(our_logprobs(session, path) - their_logprobs(peer, path)).max() < 0.005


def test_longrope_with_a_long_context(session, peer, tmp_path):
    path, _ = gguf_files.save(
        tmp_path, "phi3", "F32", original_max_position_embeddings=100, sliding_window=None
    )
    ours = our_logprobs(session, path, context=CONTEXT)
    assert np.abs(ours - their_logprobs(peer, path)).max() < 0.005


def test_tokens(session, peer, converted):
    _, path = converted
    with serve(peer, path) as url:
        for text in TEXTS:
            reply = httpx.post(f"{url}/tokenize", json={"content": text, "add_special": True})
            assert session.text(path).tokenize(text).tokens == reply.json()["tokens"]
