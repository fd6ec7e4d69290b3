"""An encoder that is known only by its name is a text model too."""

import numpy as np
import pytest
import torch
import transformers

from tests.support import embedders, encoder_gguf, encoders
from tests.support.server import serve

QUERY = "Where is the code?"


def their_logits(folder, text):
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    with torch.no_grad():
        return encoders.load(folder)(torch.tensor([tokens])).logits[0].numpy()


def test_an_early_gguf_file_of_qwen3_embedding_gives_logits(session, tmp_path):
    folder = embedders.save(tmp_path / "twin", "qwen3", "ForCausalLM")
    model = session.text(encoder_gguf.convert(folder, None, "Qwen3 Embedding"), quant="f32")
    assert model.load().tasks == ["text"]
    found = model.logits(QUERY)
    np.testing.assert_allclose(found, their_logits(folder, QUERY), atol=1e-4)


def test_a_served_reranker_generates_and_ranks_by_turns(tmp_path):
    folder = embedders.save(tmp_path / "Qwen3-Reranker-0.6B", "qwen3", "ForCausalLM")
    other = embedders.save(tmp_path / "other", "bert")
    likeliest = torch.tensor(their_logits(folder, QUERY)[-1]).log_softmax(0).max()
    with serve("-m", folder, "-m", other, "--quant", "f32", "--threads", 1) as server:
        reply = server.complete(prompt=QUERY, max_tokens=1, temperature=0, logprobs=1).json()
        (logprob,) = reply["choices"][0]["logprobs"]["token_logprobs"]
        (result,) = server.post("/v1/rerank", query=QUERY, documents=["Hi"]).json()["results"]
    assert logprob == pytest.approx(float(likeliest), abs=1e-4)
    score = embedders.verdict(folder, QUERY, "Hi")
    assert result["relevance_score"] == pytest.approx(score, abs=1e-4)
