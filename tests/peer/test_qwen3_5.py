"""Qwen3.5: rotated files on both engines, and llama.cpp's chat template and converted heads."""

import subprocess
import sys

import numpy as np
import pytest

from benchmarks.peer import Peer
from tests.peer.test_families import CONVERT, FOLDER, SHAPE, our_logprobs, their_logprobs
from tests.support import PROSE, heads, rotated, twins
from tests.support.families import FAMILIES
from tests.support.in_process import open_backend


@pytest.mark.parametrize("case", rotated.CASES)
def test_rotated_logprobs(session, tmp_path, case):
    path, _ = rotated.save(tmp_path, **rotated.CASES[case])
    theirs = their_logprobs(Peer(FOLDER, "build", ""), path)
    error = np.abs(our_logprobs(session, path) - theirs).max()
    print(f"The worst difference is {error:.5f}")
    assert error < 0.005


@pytest.mark.parametrize(("family", "is_apart"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_a_converted_prediction_head(tmp_path, family, is_apart):
    twin, kind = tmp_path / "twin", FAMILIES[family]
    head = heads.save(twin, family, **SHAPE | kind.wide_fields)
    expected = head.logits()
    weights = (twin / "model.safetensors").read_bytes()
    kind.prepare_for_peer(twin)
    (twin / "model.safetensors").write_bytes(weights)  # That put in a head of its own.
    files = {"m.gguf": ["--no-mtp"], "mtp-m.gguf": ["--mtp"]} if is_apart else {"m.gguf": []}
    for name, flags in files.items():
        arguments = [twin, *flags, "--outtype", "f32", "--outfile", tmp_path / name, "qwen35"]
        subprocess.run([sys.executable, "-c", CONVERT, *arguments], cwd=FOLDER, check=True)
    logits = heads.drafted_logits(open_backend(tmp_path / "m.gguf"))
    assert np.abs(logits - expected).max() < 1e-3


@pytest.mark.parametrize("thinks", [True, False])
def test_a_next_turn_reuses_the_prompt_although_the_thinking_is_dropped(session, tmp_path, thinks):
    template = (FOLDER / "models/templates/Qwen3.5-4B.jinja").read_text()
    tokenizer = twins.make_tokenizer(
        template=template, added=[*twins.ADDED, "<|im_start|>", "<|im_end|>"]
    )
    twin = FAMILIES["qwen3_5"].save(tmp_path, tokenizer=tokenizer, max_position_embeddings=4096)
    model = session.text(twin)
    settings = {"max_tokens": 200, "ignore_eos": True, "loop_guard": False}
    messages = [{"role": "system", "content": PROSE[:700]}]
    last_prompt = 0
    for turn in range(8):
        messages.append({"role": "user", "content": PROSE[: 50 + 7 * turn]})
        usage = model.generate(
            messages, chat_template_kwargs={"enable_thinking": thinks}, **settings
        ).usage
        print(f"{usage.cached_tokens} of the last prompt's {last_prompt} tokens were reused")
        assert last_prompt - 64 < usage.cached_tokens <= last_prompt
        last_prompt = usage.prompt_tokens
        messages.append({"role": "assistant", "content": "Yes.", "reasoning_content": "Hmm."})
