"""Encoders in GGUF files give what their safetensors give, through every front door."""

import json

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

import inferry
from tests.support import embedders, encoder_gguf
from tests.support.embedders import TEXTS, InProcess
from tests.support.server import inferry as command
from tests.support.server import serve

QUERY = "Where is the code?"


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    """A twin of Qwen3-Reranker, and its GGUF file."""
    folder = embedders.save(tmp_path_factory.mktemp("Qwen3-Reranker"), "qwen3", "ForCausalLM")
    tokens = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["yes", "no"])
    rows = load_file(folder / "model.safetensors")["model.embed_tokens.weight"][tokens]
    return folder, encoder_gguf.convert(folder, "RANK", extra={"cls.output.weight": rows})


@pytest.mark.parametrize(
    ("family", "pooling", "name"),
    [
        ("bert", "CLS", "bge"),
        ("nomic_bert", "MEAN", "nomic-embed-text-v1.5"),
        ("modernbert", None, "Modernbert Embed Base"),
        ("qwen3", None, "Qwen3 Embedding 0.6B"),
    ],
)
def test_embeddings(tmp_path, family, pooling, name):
    folder = embedders.save_embedder(tmp_path / "twin", family)
    ours = InProcess(encoder_gguf.convert(folder, pooling, name))
    np.testing.assert_allclose(ours.embed(TEXTS), InProcess(folder).embed(TEXTS), atol=1e-6)
    if family == "nomic_bert":
        prompted = ours.embed(["Hi"], prompt_name="query")
        assert np.array_equal(prompted, ours.embed(["search_query: Hi"]))


def test_embedding_gemma_with_its_dense_layers_and_without(tmp_path, caplog):
    folder = embedders.save_embedder(tmp_path / "twin", "gemma3_text")
    expected = InProcess(folder).embed(TEXTS)
    dense = [load_file(folder / f"{n}_Dense/model.safetensors")["linear.weight"] for n in (2, 3)]
    layouts = {
        "gemma-embedding": ["dense_2.weight", "dense_3.weight"],
        "gemma3": ["dense.0.weight", "dense.1.weight"],  # Ollama's.
    }
    for architecture, names in layouts.items():
        extra = dict(zip(names, dense, strict=True))
        path = encoder_gguf.convert(folder, "MEAN", extra=extra, architecture=architecture)
        np.testing.assert_allclose(InProcess(path).embed(TEXTS), expected, atol=1e-5)
    assert "dense layers" not in caplog.text
    InProcess(encoder_gguf.convert(folder, "MEAN"))
    assert "lacks EmbeddingGemma's dense layers" in caplog.text


def test_a_cross_encoder(tmp_path):
    head = ("ForSequenceClassification", ["LABEL_0"])
    folder = embedders.save(tmp_path / "twin", "modernbert", *head, classifier_pooling="mean")
    found = InProcess(encoder_gguf.convert(folder, None)).scores(QUERY, TEXTS)
    assert found == pytest.approx(InProcess(folder).scores(QUERY, TEXTS), abs=1e-6)


def test_what_a_file_lacks_or_has_beyond_its_family_is_named(tmp_path):
    folder = embedders.save(tmp_path / "twin", "qwen3")
    with pytest.raises(inferry.UnsupportedModelError, match=r"lacks its cls\.output"):
        InProcess(encoder_gguf.convert(folder, "RANK"))
    with pytest.raises(inferry.UnsupportedModelError, match="'jina-bert-v2'"):
        InProcess(encoder_gguf.convert(folder, "MEAN", architecture="jina-bert-v2"))
    bias = {"blk.0.ffn_down.bias": np.ones(64, np.float32)}
    with pytest.raises(inferry.UnsupportedModelError, match=r"down_proj\.bias"):
        InProcess(encoder_gguf.convert(folder, "LAST", extra=bias))


def test_every_front_door_with_no_pytorch(tmp_path, reranker, monkeypatch):
    embedder = encoder_gguf.convert(embedders.save(tmp_path / "twin", "nomic_bert"), "MEAN")
    expected = InProcess(embedder, quant=None).embed(TEXTS[:2])
    (tmp_path / "torch.py").write_text("raise ImportError('the base install has no PyTorch')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with serve("-m", embedder, "-m", reranker[1], "--threads", 1) as server:
        reply = server.post("/v1/embeddings", input=TEXTS[:2]).json()
        assert np.array_equal([each["embedding"] for each in reply["data"]], expected)
        vectors = server.post("/api/embed", model=reply["model"], input=TEXTS[:2]).json()
        np.testing.assert_allclose(vectors["embeddings"], expected, atol=1e-6)
        asked = {"query": QUERY, "documents": ["Hi"], "instruction": "Find greetings"}
        (result,) = server.post("/v1/rerank", **asked).json()["results"]
    score = embedders.verdict(reranker[0], QUERY, "Hi", "Find greetings")
    assert result["relevance_score"] == pytest.approx(score, abs=2e-3)
    row = command("pipe", "feature-extraction", "-m", embedder, stdin=b'{"input": "Hi"}').stdout
    assert np.array_equal(json.loads(row)["output"], expected[1])
