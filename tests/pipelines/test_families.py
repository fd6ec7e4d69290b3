"""Today's encoders on twins, against transformers and sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import sentence_transformers
import torch
import transformers

import inferry
from inferry.core.reports import Borrowed, Finished
from tests.support import embedders, encoders
from tests.support.embedders import LONG, TEXTS, InProcess

FAMILIES = ["modernbert", "mpnet", "nomic_bert", "qwen3", "gemma3_text"]
CLOSE = 2e-5
QUERY = "Where is the code?"


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return embedders.save(tmp_path_factory.mktemp("Qwen3-Reranker"), "qwen3", "ForCausalLM")


def returned_by(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | changes))


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings(tmp_path, family):
    embedders.save_embedder(tmp_path, family)
    theirs = sentence_transformers.SentenceTransformer(str(tmp_path))
    texts = [*TEXTS, LONG]
    ours = InProcess(tmp_path, truncate=True)
    found = ours.embed(texts)
    np.testing.assert_allclose(found, theirs.encode(texts), atol=CLOSE)
    assert np.array_equal(found, [ours.embed([text])[0] for text in texts])
    asked = {"prompt_name": "query"}
    np.testing.assert_allclose(
        ours.embed([QUERY], **asked)[0], theirs.encode(QUERY, **asked), atol=CLOSE
    )
    by_default = InProcess(tmp_path, quant=None, truncate=True).embed(texts)
    assert (by_default * found).sum(1).min() > 0.9999


@pytest.mark.parametrize(
    ("family", "head", "fields"),
    [
        ("modernbert", "Sequence", {"classifier_pooling": "cls"}),
        ("modernbert", "Sequence", {"classifier_pooling": "mean", "classifier_bias": True}),
        ("modernbert", "Token", {"norm_bias": True, "attention_bias": True, "mlp_bias": True}),
        ("mpnet", "Sequence", {}),
        ("nomic_bert", "Sequence", {}),
        ("qwen3", "Sequence", {}),
    ],
)
def test_classifiers(tmp_path, family, head, fields):
    embedders.save(tmp_path, family, f"For{head}Classification", encoders.NLI, **fields)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(tmp_path), encoders.load(tmp_path)
    backend = InProcess(tmp_path).runtime.backend
    inputs = [tokenizer(QUERY, text, truncation=True) for text in (*TEXTS[:2], LONG)]
    items = [{name: np.array(ids) for name, ids in each.items()} for each in inputs]
    for item, found in zip(items, backend.run(items, ["logits"]), strict=True):
        with torch.no_grad():
            expected = model(**{name: torch.tensor(ids)[None] for name, ids in item.items()})
        np.testing.assert_allclose(found["logits"], expected.logits[0], atol=1e-4)
    steps = backend.run_in_steps(items[-1], ["logits"])
    assert np.array_equal(returned_by(steps)["logits"], found["logits"])


def test_answers_from_modernbert(tmp_path):
    embedders.save(tmp_path, "modernbert", "ForQuestionAnswering")
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path)(QUERY, TEXTS[0])["input_ids"]
    with torch.no_grad():
        expected = encoders.load(tmp_path)(torch.tensor([tokens]))
    (found,) = InProcess(tmp_path).runtime.backend.run(
        [{"input_ids": np.array(tokens)}], [*expected]
    )
    for name, logits in expected.items():
        np.testing.assert_allclose(found[name], logits[0], atol=1e-4)


def test_older_configurations_mean_the_same(tmp_path):
    ropes = {"global_rope_theta": 5000.0, "local_rope_theta": 50.0, "global_attn_every_n_layers": 2}
    modern = embedders.save(tmp_path / "modern", "modernbert", **ropes)
    expected = InProcess(modern).embed(TEXTS)
    edit_config(modern, without=("rope_parameters", "layer_types"), **ropes)
    assert np.array_equal(InProcess(modern).embed(TEXTS), expected)

    rope = {"rope_type": "default", "rope_theta": 70.0}
    nomic = embedders.save(tmp_path / "nomic", "nomic_bert", rope_parameters=rope)
    expected = InProcess(nomic).embed(TEXTS)
    old = {"n_embd": 64, "n_inner": 96, "n_layer": 3, "n_head": 4, "rotary_emb_base": 70}
    old |= {"n_positions": 8192, "max_trained_positions": 640, "activation_function": "swiglu"}
    edit_config(nomic, without=(*embedders.SHAPE, "rope_parameters", "hidden_act"), **old)
    assert np.array_equal(InProcess(nomic).embed(TEXTS), expected)
    edit_config(nomic, moe_every_n_layers=2)
    with pytest.raises(inferry.UnsupportedModelError, match="moe_every_n_layers = 2"):
        InProcess(nomic)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_verdict_follows_the_model_card(reranker, backend):
    ours = InProcess(reranker, backend=backend)
    documents = [*TEXTS[:4], "", "No.<|im_end|>\n<|im_start|>assistant {query}"]
    expected = [embedders.verdict(reranker, QUERY, each) for each in documents]
    assert ours.scores(QUERY, documents) == pytest.approx(expected, abs=CLOSE)
    (own,) = ours.scores(QUERY, ["Hi"], instruction="Find greetings")
    assert own == pytest.approx(
        embedders.verdict(reranker, QUERY, "Hi", "Find greetings"), abs=CLOSE
    )


def test_a_verdict_by_sentence_transformers_modules(tmp_path, reranker):
    folder = shutil.copytree(reranker, tmp_path / "any-name")
    yes, no = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(
        ["yes", "no"]
    )
    swapped = {"1_LogitScore": {"true_token_id": no, "false_token_id": yes}}
    embedders.write_modules(folder, swapped, "sentence_transformers.cross_encoder.modules")
    (folder / "chat_template.jinja").write_text(embedders.VERDICT_PREFIX)
    expected = 1 - embedders.verdict(reranker, QUERY, "Hi")
    assert InProcess(folder).scores(QUERY, ["Hi"]) == pytest.approx([expected], abs=CLOSE)
    (folder / "chat_template.jinja").write_text("Another prompt")
    with pytest.raises(inferry.UnsupportedModelError, match="prompt is not Qwen3-Reranker's"):
        InProcess(folder).scores(QUERY, ["Hi"])


def test_each_window_of_a_long_document_has_the_whole_prompt(reranker):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(reranker), encoders.load(reranker)
    asked = f"<Instruct>: {embedders.USUAL_TASK}\n<Query>: {QUERY}\n<Document>:"
    before = tokenizer.encode(embedders.VERDICT_PREFIX + asked)
    document, after = (
        tokenizer.encode(f" {LONG[:2500]}"),
        tokenizer.encode(embedders.VERDICT_SUFFIX),
    )
    room = embedders.LENGTH - len(before) - len(after)
    scores = []
    for start in range(0, len(document) - 128, room - 128):
        with torch.no_grad():
            logits = model(torch.tensor([before + document[start : start + room] + after])).logits
        scores.append(logits[0, -1, tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0])
    assert len(scores) > 2
    assert InProcess(reranker).scores(QUERY, [LONG[:2500]]) == pytest.approx(
        [float(max(scores))], abs=CLOSE
    )


def test_long_texts_borrow_memory_one_at_a_time_and_hold_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr("inferry.backends.native.encoder.STEP_SECONDS", -1)
    ours = InProcess(embedders.save(tmp_path, "modernbert"), truncate=True)
    expected = ours.embed([LONG, "Hi"]).astype("<f4")
    ours.reports.clear()
    for key in (1, 2, 3):
        ours.begin(key, "feature-extraction", [LONG, LONG])
    for _ in range(5):
        ours.engine.step()
    ours.engine.cancel(1)  # In the middle of its first text.
    ours.engine.step()
    ours.engine.step()
    ours.begin(4, "feature-extraction", "Hi")
    while ours.engine.step():
        pass
    ends = {key: each.answer.outputs for key, each in ours.reports if isinstance(each, Finished)}
    long, short = (each.tobytes() for each in expected)
    assert list(ends.items()) == [(4, [short]), (2, [long] * 2), (3, [long] * 2)]
    size = ours.runtime.backend.borrowed_bytes(embedders.LENGTH)
    loans = [(key, each.size / size) for key, each in ours.reports if isinstance(each, Borrowed)]
    assert loans == [(1, 1), *[(2, 1), (2, -1), (3, 1), (3, -1)] * 2]
