"""Beside llama.cpp itself, on files that its own tools make: `make test-peer PEER=FOLDER`."""

import os
from pathlib import Path

import numpy as np
import pytest

from benchmarks.peer import Peer
from inferry.checkpoints import hub
from inferry.checkpoints.readers import open_tensors
from tests.support import PROSE, SMOL, twins

FOLDER = Path(os.environ["PEER"])
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def peer():
    return Peer(FOLDER, "build", SMOL)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M", "Q2_K", "IQ4_XS"])
def test_smollm2(session, smol, peer, tmp_path, kind):
    model, text = session.text(path := peer.file(kind)), PROSE[:12000]
    assert model.tokenize(PROSE[:30000]).tokens == twins.reference_tokenizer(smol).encode(
        PROSE[:30000]
    )
    reply = model.generate(QUESTION, max_tokens=200, temperature=0)
    assert "Paris" in reply.text
    if kind != "IQ4_XS":  # In that type the model rambles, on llama.cpp too.
        assert reply.finish_reason == "stop"
    (tmp_path / "text").write_text(text, encoding="utf-8")
    ours, theirs = model.perplexity(text).perplexity, peer.perplexity(path, tmp_path / "text")
    print(f"{kind}: {ours:.3f} against {theirs:.3f}")
    assert ours == pytest.approx(theirs, rel=0.01)


def test_its_split_files(peer, tmp_path):
    peer.run(
        "llama-gguf-split", "--split-max-size", "60M", whole := peer.file("Q8_0"), tmp_path / "m"
    )
    first, second = (
        open_tensors(hub.look_inside(hub.open_folder(str(each.resolve()))))
        for each in (whole, tmp_path)
    )
    assert len(list(tmp_path.iterdir())) > 1
    assert all(
        np.array_equal(first.read(name, 0, 8), second.read(name, 0, 8)) for name in first.stored
    )
