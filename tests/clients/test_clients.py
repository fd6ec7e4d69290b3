"""Other people's clients, unchanged, against a real server."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pydantic
import pytest
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from sentence_transformers import SentenceTransformer

from tests.support import SMOL, download, twins
from tests.support.server import serve

PROGRAMS = Path(sys.executable).parent
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a large dog"], "label": 0},
    {"text": "Two and two make", "choices": ["five, or thereabouts", "four"], "label": 1},
    {
        "text": "Grüße aus Köln heißt auf Englisch",
        "choices": ["greetings from Cologne", "東京"],
        "label": 0,
    },
]
TASK = """task: local
dataset_path: json
dataset_kwargs: {{data_files: {{test: "{data}"}}}}
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: label
metric_list: [{{metric: acc}}]
"""


@pytest.fixture(scope="module")
def server(smol):
    with serve("-m", SMOL, "--quant", "f32") as running:
        yield running


@pytest.mark.parametrize("tokenizer_backend", ["huggingface", "remote"])
def test_lm_evaluation_harness(server, smol, tmp_path, tokenizer_backend):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    (tmp_path / "local.yaml").write_text(TASK.format(data=tmp_path / "data.jsonl"))
    arguments = f"model={SMOL},base_url={server.url}/v1/completions,tokenizer={smol}"
    command = [PROGRAMS / "lm_eval", "--model", "local-completions", "--tasks", "local"]
    command += ["--model_args", f"{arguments},tokenizer_backend={tokenizer_backend}"]
    command += [
        "--include_path",
        tmp_path,
        "--output_path",
        tmp_path,
        "--log_samples",
        "--batch_size",
        "2",
    ]
    offline = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    subprocess.run(command, check=True, env=os.environ | offline)

    tokenizer = twins.reference_tokenizer(smol)
    samples = list(map(json.loads, next(tmp_path.rglob("samples_*")).read_text().splitlines()))
    assert len(samples) == len(QUESTIONS)
    for sample in samples:
        context = len(tokenizer.encode(sample["doc"]["text"]))
        for choice, (found, _) in zip(
            sample["doc"]["choices"], sample["filtered_resps"], strict=True
        ):
            tokens = tokenizer.encode(f"{sample['doc']['text']} {choice}")
            scores = twins.reference_logprobs(smol, tokens)[
                range(context - 1, len(tokens) - 1), tokens[context:]
            ]
            assert abs(float(found) - scores.sum()) < 1e-3 * len(scores)


def test_langchain(server):
    class Capital(pydantic.BaseModel):
        city: str

    @tool
    def weather(city: str) -> str:
        """The weather in a city."""
        return f"Sunny in {city}"

    chat = ChatOpenAI(
        base_url=f"{server.url}/v1", api_key="none", model=SMOL, temperature=0, max_tokens=60
    )
    question = "What is the capital of France?"
    pieces = [chunk.content for chunk in chat.stream(question)]
    assert len(pieces) > 3
    assert "".join(pieces) == chat.invoke(question).content

    asked = [("user", "What is the weather in Paris?")]
    reply = chat.bind_tools([weather], tool_choice="weather", strict=True).invoke(asked)
    assert [(call["name"], call["args"]) for call in reply.tool_calls] == [
        ("weather", {"city": "Paris"})
    ]
    assert chat.invoke([*asked, reply, weather.invoke(reply.tool_calls[0])]).content

    assert chat.with_structured_output(Capital).invoke(question) == Capital(city="Paris")


def test_schemathesis_finds_no_server_error(tiny, tmp_path):
    # With its name, requests pass the catalog and reach the worker.
    with serve("-m", f"tiny={tiny}", "--context", 128) as server:
        document = server.get("/openapi.json")
        for schema in document["components"]["schemas"].values():
            if "model" in schema["properties"]:
                schema["properties"]["model"] = {"const": "tiny"}
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        command = [
            PROGRAMS / "schemathesis",
            "run",
            "openapi.json",
            "--url",
            server.url,
            "--seed",
            "1",
        ]
        command += [
            "--checks",
            "not_a_server_error",
            "--max-examples",
            "200",
            "--suppress-health-check",
            "all",
        ]
        subprocess.run(command, check=True, cwd=tmp_path)
        assert server.get("/v1/system")["models"][0]["statistics"]["completion_tokens"] > 0


def test_langchain_embeddings():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat sat.", "Tax law is long."]
    expected = SentenceTransformer(str(download(name))).encode(texts)
    with serve("-m", name) as server:
        address = {"model": name, "base_url": f"{server.url}/v1", "api_key": "unused"}
        client = OpenAIEmbeddings(**address, check_embedding_ctx_length=False)
        np.testing.assert_allclose(client.embed_documents(texts), expected, atol=1e-3)
        np.testing.assert_allclose(client.embed_query(texts[0]), expected[0], atol=1e-3)
        # By default it sends tiktoken's ids, whose table would need a download.
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            client.client.create(model=name, input=[[32, 8415, 7731]])
