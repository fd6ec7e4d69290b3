"""Published models at their default precision, against the libraries that they were made for."""

import numpy as np
import pytest
import sentence_transformers
import torch
import transformers

from tests.support import download, encoders
from tests.support.encoders import SENTENCES, assert_same

pytestmark = pytest.mark.slow
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [*SENTENCES[:6], "I loved it.", "It was fine, I guess, but too long.", "Élan in 東京 🙂"]
PEOPLE = "Ada Lovelace met Charles Babbage in London, and wrote to the Royal Society. "
COSINE, SCORE = 0.999, 0.02


def test_embeddings_on_every_backend(session):
    texts = [*TEXTS, " ".join(SENTENCES[:8]), " ".join(SENTENCES[:60])]  # Past 128 tokens, and 256.
    expected = sentence_transformers.SentenceTransformer(str(download(MINILM))).encode(texts)
    for model, asked, backend in [
        (MINILM, None, "native"),
        ("Xenova/all-MiniLM-L6-v2", None, "onnx"),
        (MINILM, "torch", "torch"),
    ]:
        with session.pipeline("feature-extraction", model, backend=asked, context=256) as ours:
            assert ours.backend == backend
            found = ours(texts, truncate=True)
            assert (found * expected).sum(1).min() >= COSINE
            assert np.abs(ours(texts[6]) - found[6]).max() <= (0 if backend == "native" else 1e-5)


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_every_token_of_roberta(session, name):
    found = session.pipeline("feature-extraction", name)(TEXTS, pooling="none")
    expected = transformers.pipeline("feature-extraction", str(download(name)))(
        TEXTS, return_tensors=True
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.cosine_similarity(torch.tensor(ours), theirs[0]).min() >= COSINE


@pytest.mark.parametrize(
    ("task", "name", "inputs", "settings"),
    [
        (
            "text-classification",
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            TEXTS,
            {"top_k": None},
        ),
        (
            "token-classification",
            "dslim/bert-base-NER",
            [PEOPLE, "東京 and Paris", PEOPLE * 40],
            {"aggregation_strategy": "simple", "stride": 128},
        ),
        ("image-classification", "google/vit-base-patch16-224", ["china.jpg", "flower.jpg"], {}),
        ("image-classification", "microsoft/resnet-50", ["china.jpg", "flower.jpg"], {}),
    ],
    ids=["sst-2", "ner", "vit", "resnet"],
)
def test_labels_spans_and_scores(session, task, name, inputs, settings):
    inputs = list(map(encoders.photo, inputs)) if "image" in task else inputs
    with session.pipeline(task, name) as ours:
        found = ours(inputs, **settings)
    assert_same(
        found, transformers.pipeline(task, str(download(name)))(inputs, **settings), SCORE, ["word"]
    )


def test_ranking(session):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    asked = {
        "query": "Who met Babbage?",
        "documents": [*TEXTS[:3], PEOPLE, "Babbage was an engineer."],
    }
    found = session.pipeline("text-ranking", name)(asked)
    ranked = sentence_transformers.CrossEncoder(
        str(download(name)), activation_fn=torch.nn.Sigmoid()
    ).rank(**asked)
    assert_same(
        found, [{"index": each["corpus_id"], "score": each["score"]} for each in ranked], SCORE
    )


def test_an_answer_far_into_a_long_context(session):
    folder = download(name := "distilbert/distilbert-base-cased-distilled-squad")
    asked = {"question": "Whom did Ada meet?", "context": " ".join([*SENTENCES[:24], PEOPLE])}
    (found,) = session.pipeline("question-answering", name)(asked)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert len(tokenizer(asked["context"]).input_ids) > 384
    assert_same(found, encoders.best_answer(encoders.load(folder), tokenizer, **asked), SCORE)
    assert found["answer"] == "Charles Babbage"
