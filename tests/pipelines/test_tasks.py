"""Each task and backend on twins, against transformers and sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

import inferry
from tests.support import encoders, saved
from tests.support.encoders import SENTENCES, TEXTS, assert_same

CLOSE = 1e-4
LONG = " ".join(SENTENCES[:14])
EXACT = [{"backend": "native", "quant": "f32"}, {"backend": "onnx"}]
backends = pytest.mark.parametrize("options", EXACT, ids=["native", "onnx"])


def reference(task, folder, **options):
    return transformers.pipeline(task, str(folder), **options)


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_native_architectures_and_their_heads(session, tmp_path, model_type):
    folder = encoders.save(tmp_path, model_type, "ForSequenceClassification", encoders.NLI)
    texts = [*TEXTS, "a [PAD] b"]
    found = session.pipeline("text-classification", folder, quant="f32")(texts, top_k=None)
    assert_same(found, reference("text-classification", folder)(texts, top_k=None), CLOSE)
    vectors = session.pipeline("feature-extraction", folder, quant="f32")(texts, pooling="none")
    for ours, theirs in zip(vectors, reference("feature-extraction", folder)(texts), strict=True):
        np.testing.assert_allclose(ours, theirs[0], atol=CLOSE)
    assert len(session.status().workers) == 1


@backends
def test_pairs_scoring_and_zero_shot(shared_session, bert, options):
    ours = shared_session.pipeline("text-classification", bert["classifier"], **options)
    theirs = reference("text-classification", bert["classifier"])
    pairs = [
        {"text": a, "text_pair": b}
        for a, b in [TEXTS[:2], (LONG, "Hi"), ("Hi", LONG), (LONG, LONG[9:])]
    ]
    for scoring in ("softmax", "sigmoid", "none"):
        settings = {"top_k": 2, "function_to_apply": scoring, "truncation": True}
        assert_same(ours(pairs, **settings), theirs(pairs, **settings), CLOSE)
    assert_same(ours("Hi"), theirs("Hi"), CLOSE)

    ours = shared_session.pipeline(
        "zero-shot-classification", bert["classifier"], truncate=True, **options
    )
    theirs = reference("zero-shot-classification", bert["classifier"])
    for settings in (
        {"candidate_labels": ["code", "law", "food"]},
        {"candidate_labels": "code, law", "multi_label": True, "hypothesis_template": "On {}!"},
        {"candidate_labels": ["code"]},
    ):
        assert_same(ours([TEXTS[0], LONG], **settings), theirs([TEXTS[0], LONG], **settings), CLOSE)


def test_multi_label_on_torch_for_an_architecture_that_native_lacks(session, tmp_path):
    problem = {"problem_type": "multi_label_classification", "embedding_size": 40}
    folder = encoders.save(tmp_path, "electra", "ForSequenceClassification", list("abc"), **problem)
    ours = session.pipeline("text-classification", folder, top_k=None)
    assert ours.backend == "torch"
    assert "electra" in ours.metadata().model.reason
    assert_same(ours(TEXTS), reference("text-classification", folder)(TEXTS, top_k=None), CLOSE)


@backends
@pytest.mark.parametrize("strategy", ["none", "simple", "first", "average", "max"])
def test_entities(shared_session, bert, options, strategy):
    ours = shared_session.pipeline("ner", bert["tagger"], aggregation_strategy=strategy, **options)
    theirs = reference("token-classification", bert["tagger"], aggregation_strategy=strategy)
    skip = () if strategy == "none" else ("word",)  # Ours is the text itself.
    texts = [text for text in SENTENCES[:20] if text.isascii()]
    assert_same(ours(texts), theirs(texts), CLOSE, skip)
    ignored = {"ignore_labels": ["PER", "B-LOC"]}
    assert_same(ours(texts[0], **ignored), theirs(texts[0], **ignored), CLOSE, skip)
    words = ["the", "unusual", "case", "."]
    split = {"is_split_into_words": True, "ignore_labels": []}
    assert_same([ours(words, **split)], theirs([words], **split), CLOSE, skip)
    if strategy == "simple":
        plain = LONG.encode("ascii", "ignore").decode()
        assert_same(ours(plain, stride=20), theirs(plain, stride=20), CLOSE, skip)
        text = "東京 and 🙂 Élan"
        found = ours(text, ignore_labels=[])
        assert "".join(text[each["start"] : each["end"]] for each in found).replace(
            " ", ""
        ) == text.replace(" ", "")
        assert ours("") == []


@backends
def test_ranking(shared_session, bert, options):
    ours = shared_session.pipeline("text-ranking", bert["ranker"], **options)
    documents = [*TEXTS[:6], LONG]
    theirs = sentence_transformers.CrossEncoder(str(bert["ranker"]))
    scores = [*theirs.predict([("the code", each) for each in TEXTS[:6]])]
    scores.append(encoders.best_window(bert["ranker"], "the code", LONG))
    expected = [{"index": index, "score": score} for index, score in enumerate(scores)]
    expected.sort(key=lambda each: -each["score"])
    asked = {"query": "the code", "documents": documents}
    assert_same(ours(asked), expected, CLOSE)
    assert_same(ours(asked, top_n=2), expected[:2], CLOSE)
    assert len(ours(asked, threshold=float(expected[2]["score"] + expected[3]["score"]) / 2)) == 3
    assert ours.statistics().filtered_results == 5 + 4
    assert ours({"query": "x", "documents": []}) == []
    with pytest.raises(inferry.ContextLengthError, match=r"the query.*truncate"):
        ours({"query": LONG, "documents": ["Hi"]})
    assert ours({"query": LONG, "documents": ["Hi"]}, truncate=True)[0]["truncated"]
    most = "a " * (ours.metadata().max_length - 8)
    found = [ours({"query": most, "documents": ["a " * count]})[0] for count in (5, 999)]
    assert found[1] == found[0] | {"truncated": True}
    cut = ours({"query": "the code", "documents": ["a " * 999, "a " * 9]}, max_tokens_per_doc=3)
    (short,) = ours({"query": "the code", "documents": ["a " * 3]})
    assert [each["score"] for each in cut] == pytest.approx([short["score"]] * 2, abs=CLOSE)


def test_embeddings_without_special_tokens(shared_session, bert):
    ours = shared_session.pipeline("feature-extraction", bert["embedder"], **EXACT[0])
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert["embedder"])
    model = transformers.AutoModel.from_pretrained(bert["embedder"])
    tokens = tokenizer(TEXTS[0], add_special_tokens=False, return_tensors="pt")
    expected = model(**tokens).last_hidden_state[0].detach().numpy()
    found = ours(TEXTS[0], pooling="none", add_special_tokens=False)
    np.testing.assert_allclose(np.reshape(found, expected.shape), expected, atol=CLOSE)


def test_declared_tokenizer_settings(shared_session, bert, tmp_path):
    folder = shutil.copytree(bert["embedder"], tmp_path / "model")
    settings = {"tokenizer_args": {"do_lower_case": False, "truncation_side": "left"}}
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    pooling = sentence_transformers.sentence_transformer.modules.Pooling(40)
    (folder / "pool").mkdir()
    pooling.save(str(folder / "pool"))
    kinds = {"": "Transformer", "pool": "Pooling"}
    modules = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in kinds.items()
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    texts = ["Hello World", LONG]
    expected = sentence_transformers.SentenceTransformer(str(folder)).encode(texts)
    found = shared_session.pipeline("feature-extraction", folder, quant="f32")(texts, truncate=True)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@backends
def test_answers_in_sliding_windows(shared_session, bert, options):
    ours = shared_session.pipeline("question-answering", bert["answerer"], **options)
    model = encoders.load(bert["answerer"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert["answerer"])
    for context in (SENTENCES[3], LONG):
        asked = {"question": "What is it?", "context": context}
        found = ours(asked, top_k=3, max_seq_len=64, doc_stride=16)
        assert_same(
            found[0], encoders.best_answer(model, tokenizer, *asked.values(), 64, 16), CLOSE
        )
        assert len({(each["start"], each["end"]) for each in found}) == 3
    short = {"question": "What?", "context": "the code"}
    answers = ours(short, top_k=9, handle_impossible_answer=True)
    assert sorted(each["answer"] for each in answers) == ["", "code", "the", "the code"]
    with pytest.raises(inferry.ContextLengthError, match="no room"):
        ours({"question": LONG, "context": "Hi"})
    with pytest.raises(inferry.InvalidRequestError, match="doc_stride is 500"):
        ours(asked, doc_stride=500)


@pytest.mark.parametrize(
    ("pooling", "include_prompt", "last"),
    [
        ("cls", True, ["Normalize"]),
        (("max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"), False, []),
        ("mean", True, ["Dense", "Normalize"]),
    ],
)
def test_embeddings_follow_the_models_modules(
    session, bert, tmp_path, pooling, include_prompt, last
):
    torch.manual_seed(0)
    steps = [
        modules.Transformer(str(bert["embedder"]), max_seq_length=100),
        modules.Pooling(40, pooling, include_prompt),
    ]
    steps += [modules.Dense(40, 24) if name == "Dense" else modules.Normalize() for name in last]
    prompts = {"query": "find this: ", "document": "text: "}
    theirs = sentence_transformers.SentenceTransformer(
        modules=steps, prompts=prompts, default_prompt_name="document"
    )
    theirs.save(str(tmp_path), create_model_card=False)
    ours = session.pipeline("feature-extraction", tmp_path, quant="f32", truncate=True)
    assert (ours.metadata().max_length, ours.metadata().dimensions) == (
        100,
        theirs.encode("a").size,
    )
    texts = [*TEXTS, LONG]
    for settings in ({}, {"prompt_name": "query"}, {"prompt": "say: "}):
        np.testing.assert_allclose(
            ours(texts, **settings), theirs.encode(texts, **settings), atol=CLOSE
        )
    short = theirs.encode(texts, truncate_dim=8)
    short /= np.linalg.norm(short, axis=1, keepdims=True) if last else 1
    np.testing.assert_allclose(ours(texts, dimensions=8), short, atol=CLOSE)


def test_an_unknown_module_is_refused(session, tmp_path):
    listed = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_CNN", "CNN")]
    recipe = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in listed
    ]
    (encoders.save(tmp_path) / "modules.json").write_text(json.dumps(recipe))
    with pytest.raises(inferry.UnsupportedModelError, match=r"models\.CNN"):
        session.pipeline("feature-extraction", tmp_path)
    assert session.status().workers == []


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bare_vocabulary_tokenizes_as_transformers_does(session, tmp_path, saved_as):
    theirs = transformers.AutoTokenizer.from_pretrained(encoders.save(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_bytes(
        "\r\n".join([*encoders.word_pieces(), ""]).encode(saved_as)
    )
    found = session.pipeline("feature-extraction", tmp_path).tokenize(TEXTS[-1], LONG)
    expected = theirs(TEXTS[-1], LONG).encodings[0]
    assert (found.tokens, found.pieces) == (expected.ids, expected.tokens)
    for field in ("offsets", "word_ids", "type_ids", "attention_mask", "special_tokens_mask"):
        assert getattr(found, field) == getattr(expected, field)


@pytest.mark.parametrize(
    ("family", "backend"),
    [("vit", "onnx"), ("resnet", "onnx"), ("detr", "onnx"), ("detr", "torch")],
)
def test_pictures(session, tmp_path, family, backend):
    folder = encoders.save_seeing(tmp_path, family)
    if backend == "onnx":
        encoders.export(folder)
    if family == "detr":
        task, settings = "object-detection", {"threshold": 0}
    else:
        task, settings = "image-classification", {"top_k": 3}
    pictures = [encoders.photo(), encoders.photo("flower.jpg").crop((100, 0, 400, 427))]
    expected = reference(task, folder)(pictures, **settings)
    assert all(expected)
    ours = session.pipeline(task, folder, **settings)
    assert ours.backend == backend
    assert_same(ours([pictures[0], saved(pictures[1])]), expected, CLOSE)
    with pytest.raises(
        inferry.InvalidRequestError, match=r"inputs\[1\] is a text file, and no PNG"
    ):
        ours([pictures[0], b"not a picture"])
