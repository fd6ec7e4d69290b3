"""Encoders that llama.cpp's own converter turns into GGUF, on both engines and as safetensors."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
import transformers
from huggingface_hub import hf_hub_download

import inferry
from benchmarks.peer import Peer
from tests.pipelines.test_families import edit_config
from tests.support import download, embedders
from tests.support.embedders import InProcess

FOLDER = Path(os.environ["PEER"])
QUERY = "Where is the code?"
# SentencePiece drops a final space, which XLM-RoBERTa's tokenizer.json keeps as a token.
TEXTS = [text.strip() for text in embedders.TEXTS]
XLM = "FacebookAI/xlm-roberta-base"
# It knows a BPE vocabulary only by a published model's checksum, so it is told the twins' kind.
# One process converts them all, because it is slow to start.
CONVERT = """import runpy, sys
from conversion.base import TextModel
known = TextModel.get_vocab_base_pre
TextModel.get_vocab_base_pre = lambda self, tokenizer: (
    known(self, tokenizer) if len(tokenizer) > 10000 else "gpt-2"
)
for folder in sys.argv[1:]:
    sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", f"{folder}.gguf"]
    sys.argv.append("--sentence-transformers-dense-modules")
    runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")"""
# The converter requires these keys of Nomic's own configurations.
NOMIC = {
    "n_positions": 8192,
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    "causal": False,
    "prenorm": False,
    "qkv_proj_bias": False,
    "mlp_fc1_bias": False,
    "mlp_fc2_bias": False,
    "rotary_emb_interleaved": False,
}
PUBLISHED = {"minilm": "sentence-transformers/all-MiniLM-L6-v2"}
EMBEDDERS = [
    "bert",
    "distilbert",
    "xlm-roberta",
    "nomic_bert",
    "modernbert",
    "qwen3",
    "gemma3_text",
]
RERANKERS = ["Qwen3-Reranker", "xlm-ranker", "modernbert-cls", "modernbert-mean"]


def save_xlm(folder, *head):
    tokenizer = transformers.AutoTokenizer.from_pretrained(XLM)
    shape = {"type_vocab_size": 1, "max_position_embeddings": embedders.LENGTH + 2}
    embedders.save(folder, "xlm-roberta", *head, tokenizer=tokenizer, **shape)
    shutil.copy(hf_hub_download(XLM, "tokenizer.json"), folder)
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Each model's folder, and beside it its GGUF file in float32."""
    root = tmp_path_factory.mktemp("encoders")
    for family in set(EMBEDDERS) - {"xlm-roberta"}:
        embedders.save_embedder(root / family, family)
    edit_config(root / "nomic_bert", **NOMIC)
    mean = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True}
    embedders.write_modules(save_xlm(root / "xlm-roberta"), {"1_Pooling": mean, "2_Normalize": {}})
    ranks = ("ForSequenceClassification", ["LABEL_0"])
    save_xlm(root / "xlm-ranker", *ranks)
    embedders.save(root / "bert-ranker", "bert", *ranks)
    embedders.save(root / "Qwen3-Reranker", "qwen3", "ForCausalLM")
    for pooling in ("cls", "mean"):
        folder = root / f"modernbert-{pooling}"
        embedders.save(folder, "modernbert", *ranks, classifier_pooling=pooling)
    for folder in root.glob("modernbert*"):  # The converter reads only this older key.
        edit_config(folder, layer_norm_eps=1e-5)
    for name, source in PUBLISHED.items():
        shutil.copytree(download(source), root / name)
    subprocess.run([sys.executable, "-c", CONVERT, *root.iterdir()], cwd=FOLDER, check=True)
    return root


@pytest.fixture(scope="module")
def peer():
    return Peer(FOLDER, "build", "")


def ask(peer, path, route, *flags, **body):
    exact = ("-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", 1, "-np", 1)
    with peer.serve("-m", path, *exact, "-c", 1024, "-b", 1024, "-ub", 1024, *flags) as url:
        return httpx.post(url + route, json=body, timeout=300).raise_for_status().json()


def their_vectors(peer, path, texts):
    reply = ask(peer, path, "/v1/embeddings", "--embeddings", input=texts)
    return np.array([each["embedding"] for each in reply["data"]])


@pytest.mark.parametrize("name", [*EMBEDDERS, *PUBLISHED])
def test_embeddings(peer, root, name):
    texts = [*TEXTS[:4], embedders.LONG[:900].strip()]
    ours = InProcess(root / f"{name}.gguf").embed(texts)
    np.testing.assert_allclose(ours, InProcess(root / name).embed(texts), atol=1e-5)
    cosine = (ours * their_vectors(peer, root / f"{name}.gguf", texts)).sum(1).min()
    print(f"{name}: the worst cosine is {cosine:.6f}")
    assert cosine > 0.9999


@pytest.mark.parametrize("name", ["modernbert", "qwen3", "gemma3_text", "minilm"])
def test_quantized_embeddings_are_as_near_the_exact_ones_as_its_own(peer, root, name):
    small = root / f"{name}-Q8_0.gguf"
    peer.run("llama-quantize", root / f"{name}.gguf", small, "Q8_0", 1)
    exact, ours = InProcess(root / name).embed(TEXTS[:4]), InProcess(small, quant=None)
    assert ours.info.quantization == "Q8_0"
    our_error = np.linalg.norm(ours.embed(TEXTS[:4]) - exact)
    their_error = np.linalg.norm(their_vectors(peer, small, TEXTS[:4]) - exact)
    print(f"{name}: our error is {our_error:.4f}, and its own {their_error:.4f}")
    assert our_error < 1.5 * their_error


@pytest.mark.parametrize("name", RERANKERS)
def test_scores(peer, root, name):
    documents = TEXTS[:4]
    ours = InProcess(root / f"{name}.gguf").scores(QUERY, documents)
    assert ours == pytest.approx(InProcess(root / name).scores(QUERY, documents), abs=1e-5)
    reply = ask(
        peer, root / f"{name}.gguf", "/rerank", "--rerank", query=QUERY, documents=documents
    )
    results = sorted(reply["results"], key=lambda each: each["index"])
    theirs = np.array([each["relevance_score"] for each in results])
    if name != "Qwen3-Reranker":  # It gives a cross-encoder's logit.
        theirs = 1 / (1 + np.exp(-theirs))
    assert ours == pytest.approx(theirs, abs=2e-3)


def test_a_bert_classifier_that_lost_its_pooler_is_refused(root):
    with pytest.raises(inferry.UnsupportedModelError, match="lacks the pooler"):
        InProcess(root / "bert-ranker.gguf")
