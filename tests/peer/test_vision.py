"""Models that see, as llama.cpp's converter writes them: against transformers, and against it."""

import subprocess
import sys

import httpx
import numpy as np
import pytest

from benchmarks.peer import Peer
from tests.peer.test_families import CONVERT, FOLDER, SHAPE, log_softmax
from tests.support import DOCLING, SMOLVLM, download, image_part, noise, pages, qwen_vision, saved
from tests.support.families import FAMILIES
from tests.vision.seer import Seer
from tests.vision.test_qwen import assert_logits
from tests.vision.test_vision import asking

TOWER = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 16, "initializer_range": 0.05}
PICTURES = {"size": {"shortest_edge": 8 * 32**2, "longest_edge": 4096 * 32**2}}
# llama.cpp leaves a pair unturned where time takes the turn of another axis. Here it takes none.
ROPE = qwen_vision.ROPE | {"mrope_section": [11, 11, 10]}
TEXT_FIELDS = {
    "qwen3_5": FAMILIES["qwen3_5"].wide_fields
    | {"rope_parameters": ROPE | {"partial_rotary_factor": 1.0}},
    "qwen3_5_moe": FAMILIES["qwen3_5_moe"].wide_fields
    | {"rope_parameters": ROPE | {"partial_rotary_factor": 1.0}},
    "qwen3_vl": {"head_dim": 64, "rope_parameters": ROPE},
    "qwen3_vl_moe": {"head_dim": 64, "rope_parameters": ROPE},
}
# Whole tokens, so that the two engines' ways of resizing do not matter.
IMAGES = [noise(160, 96), noise(64, 224, 1)]


@pytest.fixture(scope="module", params=qwen_vision.TWINS)
def converted(request, tmp_path_factory):
    """A twin, and its GGUF file in float32, which has its `mmproj` beside it."""
    folder, files = tmp_path_factory.mktemp("twin"), tmp_path_factory.mktemp("gguf")
    qwen_vision.save(folder, request.param, SHAPE | TEXT_FIELDS[request.param], TOWER, PICTURES)
    settings = folder / "tokenizer_config.json"
    # Or transformers' class for Qwen's tokenizer would add a token for these.
    tokens = '{"unk_token": "<s>", "pad_token": "<s>",'
    settings.write_text(settings.read_text().replace("{", tokens, 1))
    text_flags = ["--no-mtp"] if request.param.startswith("qwen3_5") else []
    for name, flags in {"m.gguf": text_flags, "mmproj.gguf": ["--mmproj"]}.items():
        arguments = [folder, *flags, "--outtype", "f32", "--outfile", files / name, "gpt-2"]
        subprocess.run([sys.executable, "-c", CONVERT, *arguments], cwd=FOLDER, check=True)
    return folder, files / "m.gguf"


def test_converted_files_give_transformers_logits(converted):
    folder, path = converted
    assert_logits(Seer(path), folder, ["See", noise(200, 90), "and", noise(40, 50), "now."])


def test_llama_cpp_agrees(converted):
    """Its merger has the tanh form of GELU, so the two are not quite the same."""
    _, path = converted
    seer = Seer(path)
    messages = asking(IMAGES[0], "and", IMAGES[1], "What are they?")
    ours = log_softmax(seer.logits(messages, [-1])[0].astype(float))
    content = [
        image_part(saved(part["image"])) if "image" in part else part
        for part in messages[0]["content"]
    ]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
    body |= {"logprobs": True, "top_logprobs": 100, "logit_bias": [[seer.tokens("a")[0], 100]]}
    flags = ["-m", path, "--mmproj", path.with_name("mmproj.gguf"), "-t", 1, "-c", 512]
    with Peer(FOLDER, "build", "").serve(*flags, "-fa", "off", "-ctk", "f32", "-ctv", "f32") as url:
        response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=600)
    reply = response.raise_for_status().json()
    assert reply["usage"]["prompt_tokens"] == len(seer.tokens(messages))
    ranked = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    error = max(abs(ours[each["id"]] - each["logprob"]) for each in ranked)
    print(f"The worst difference is {error:.5f}")
    assert error < 0.01


@pytest.mark.parametrize("name", [DOCLING, SMOLVLM])
def test_a_published_model_gives_what_its_safetensors_do(name):
    peer = Peer(FOLDER, "build", name)
    peer.tower("f16")
    from_gguf, original = Seer(peer.file("f16"), "f16"), Seer(download(name), "f16")
    page, _ = pages.picture(pages.table)
    messages = asking(page.crop((0, 100, 1224, 460)), "Convert this page to docling.")
    assert from_gguf.tokens(messages) == original.tokens(messages)
    assert from_gguf.backend.tower.preparation == original.backend.tower.preparation
    assert set(original.model.defaults.ends) <= set(from_gguf.model.defaults.ends)
    logits = [seer.logits(messages, [-3, -1], detail="low") for seer in (from_gguf, original)]
    error = np.abs(logits[0] - logits[1]).max()
    print(f"The worst difference is {error:.5f}")
    assert error < 0.05
