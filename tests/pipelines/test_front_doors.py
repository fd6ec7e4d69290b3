"""Encoder tasks over HTTP and from the command line."""

import json
import select
import subprocess

import numpy as np
import openai
import pytest

from tests.support import HELLO, data_uri, encoders, eventually, saved, specification
from tests.support.encoders import TEXTS
from tests.support.server import INFERRY, inferry, serve


@pytest.fixture(scope="module")
def server(bert, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    vit = encoders.export(encoders.save_seeing(folder / "vit", "vit"))
    models = {"tagger": bert["tagger"], "chat": tiny, "vit": vit} | bert
    tables = [
        f"[models.{name}]\nsource = {json.dumps(str(path))}\n" for name, path in models.items()
    ]
    lenient = f"[models.lenient]\nsource = {json.dumps(str(bert['embedder']))}\n"
    lenient += "truncate = true\naccept_token_ids = true\n"
    (config := folder / "inferry.toml").write_text("".join([*tables, lenient]))
    with serve("--config", config) as server:
        yield server


def test_embeddings_through_the_sdk(server, shared_session, bert):
    ours = shared_session.pipeline("feature-extraction", bert["embedder"])
    texts = TEXTS[:3]
    for options in ({}, {"encoding_format": "float"}):
        reply = server.openai.embeddings.create(model="embedder", input=texts, **options)
        assert np.array_equal(np.float32([each.embedding for each in reply.data]), ours(texts))
    assert reply.usage.prompt_tokens == sum(len(ours.tokenize(text).tokens) for text in texts)
    plain = server.post("/v1/embeddings", input="Hi", dimensions=8, user=None).json()
    specification.validate(plain, "CreateEmbeddingResponse")
    assert plain["model"] == "embedder"  # The first that is for embedding.
    assert np.linalg.norm(plain["data"][0]["embedding"]) == pytest.approx(1)

    ids = ours.tokenize("Hi").tokens
    bare = server.post("/v1/embeddings", input="Hi", add_special_tokens=False).json()
    as_ids = server.post("/v1/embeddings", model="lenient", input=[ids[1:-1]]).json()
    assert (bare["data"], bare["usage"]["prompt_tokens"]) == (as_ids["data"], len(ids) - 2)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        server.openai.embeddings.create(model="embedder", input=[ids])
    with pytest.raises(openai.BadRequestError, match=r"inputs\[1\] has 602.*truncate"):
        server.openai.embeddings.create(model="embedder", input=["a", "a " * 600])
    taken = server.openai.embeddings.create(model="lenient", input=[ids, "a " * 600])
    assert np.array_equal(
        np.float32([each.embedding for each in taken.data]), ours(["Hi", "a " * 126])
    )


def test_rerank_and_pipelines(server, shared_session, bert):
    asked = {"query": "code", "documents": [*TEXTS[:3], "a " * 600]}
    expected = shared_session.pipeline("text-ranking", bert["ranker"])(asked)
    results = server.post("/v1/rerank", **asked).json()["results"]
    assert [(each["index"], each["relevance_score"], "truncated" in each) for each in results] == [
        (each["index"], each["score"], False) for each in expected
    ]
    for path in ("/rerank", "/v2/rerank"):
        assert server.post(path, **asked).json()["results"] == results
    cut = server.post("/v2/rerank", query="a", documents=["a " * 5, "a " * 9], max_tokens_per_doc=5)
    first, second = (each["relevance_score"] for each in cut.json()["results"])
    assert first == pytest.approx(second)
    assert [each["index"] for each in cut.json()["results"] if each.get("truncated")] == [1]
    (best,) = server.post(
        "/v1/rerank", query="a", documents=[{"text": "b"}] * 2, top_n=1, return_documents=True
    ).json()["results"]
    assert best["document"] == {"text": "b"}

    entities = server.post(
        "/v1/pipelines/token-classification", inputs=TEXTS, parameters={"ignore_labels": []}
    )
    assert entities.json()["outputs"] == shared_session.pipeline("ner", bert["tagger"])(
        TEXTS, ignore_labels=[]
    )
    seen = server.post(
        "/v1/pipelines/image-classification", inputs=[data_uri(saved(encoders.photo()))]
    )
    assert len(seen.json()["outputs"][0]) == 5
    assert (
        server.post("/v1/chat/completions", messages=HELLO, max_tokens=1).json()["model"] == "chat"
    )
    tokens = server.post(
        "/tokenize", model="ranker", prompt="a", text_pair="b", details=True
    ).json()
    assert tokens["type_ids"] == [0, 0, 0, 1, 1]
    bare = server.post(
        "/tokenize", model="ranker", prompt="a", text_pair="b", add_special_tokens=False
    ).json()
    assert bare["tokens"] == tokens["tokens"][1::2]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("pipelines/summarization", {"inputs": ["a"]}, 400, "task must be one of"),
        ("pipelines/ner", {"inputs": ["a"], "parameters": {"top_k": 1}}, 400, "'top_k'"),
        ("pipelines/ner", {"inputs": ["a", None]}, 400, "inputs[1]"),
        ("pipelines/image-classification", {"inputs": ["/etc/hostname"]}, 400, "data URI"),
        ("pipelines/object-detection", {"inputs": []}, 404, "none of the served models"),
        ("pipelines/zero-shot-classification", {"inputs": "a"}, 400, "candidate_labels"),
        ("embeddings", {"input": []}, 400, "at least one"),
        ("embeddings", {"input": "a", "model": "chat"}, 400, "it can do text generation"),
        ("embeddings", {"input": [10**6], "model": "lenient"}, 400, "whole number"),
        ("rerank", {"query": "a", "documents": ["b"], "top_n": 0}, 400, "top_n"),
    ],
)
def test_refusals(server, path, body, status, words):
    reply = server.post(f"/v1/{path}", **body)
    assert reply.status_code == status
    assert words in reply.json()["error"]["message"]


def test_pipe_gives_each_bad_row_its_own_record(shared_session, bert, tmp_path):
    good = [
        {"id": 1, "input": "a\u2028b"},
        {"input": {"text": "東京", "text_pair": "c"}, "error": "old"},
    ]
    lines = [
        json.dumps(good[0], ensure_ascii=False),
        "",
        "{oops",
        '{"id": 4}',
        json.dumps({"input": "a " * 600}),
    ]
    (source := tmp_path / "in.jsonl").write_bytes(
        "\r\n".join([*lines, json.dumps(good[1])]).encode("utf-16")
    )
    command = ["pipe", "text-classification", "-m", bert["classifier"], "-p", "top_k=2"]
    done = inferry(*command, "-i", source)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    expected = shared_session.pipeline("text-classification", bert["classifier"])(
        [row["input"] for row in good], top_k=2
    )
    assert [rows[0], rows[-1]] == [
        good[0] | {"output": expected[0]},
        {"input": good[1]["input"], "output": expected[1]},
    ]
    assert [(row["error"]["line"], row["error"]["code"]) for row in rows[1:-1]] == [
        (3, "invalid_request"),
        (4, "invalid_request"),
        (5, "context_length_exceeded"),
    ]
    assert (done.returncode, rows[2]["id"]) == (1, 4)

    done = inferry(*command, "--truncate", "-o", tmp_path / "out", stdin=lines[4].encode())
    assert done.returncode == 0
    assert len(json.loads((tmp_path / "out").read_text())["output"]) == 2
    done = inferry(*command, "--format", "csv", stdin="id;text;text_pair\n1;東京;c".encode())
    assert json.loads(done.stdout) == {"id": "1", **good[1]["input"], "output": expected[1]}
    done = inferry(*command, "-i", source, "-o", source)
    assert done.returncode == 2
    assert "same file" in done.stderr
    assert source.stat().st_size > 0


def test_pipe_answers_a_producer_that_waits(bert):
    command = [*INFERRY, "pipe", "feature-extraction", "-m", bert["embedder"], "-p", "prompt=2024"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as run:
        for number in range(3):
            run.stdin.write(b'{"id": %d, "input": "a"}\n' % number)
            assert eventually(lambda: select.select([run.stdout], [], [], 0)[0], 120)
            assert json.loads(run.stdout.readline())["id"] == number
    assert run.returncode == 0
