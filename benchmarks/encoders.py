"""Encoders: speed beside ONNX Runtime and sentence-transformers, accuracy by precision, scaling."""

import json
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import inferry
from benchmarks import common
from inferry.system import host

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I close a file?"
Embed = Callable[[list[str]], Any]


def sentences(count: int, seed: int) -> list[str]:
    """Of 5 to about 150 tokens."""
    prose = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = [each for each in re.split(r"(?<=\.) ", prose) if 20 < len(each) < 400]
    return random.Random(seed).choices(found, k=count)


def onnx_runtime(batch: int) -> Embed:
    """In this process, with nothing between it and its caller, on batches sorted by length."""
    import onnxruntime
    import tokenizers

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = host.usable_cores()
    session = onnxruntime.InferenceSession(
        hf_hub_download(MINILM_ONNX, "onnx/model.onnx"), settings
    )
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MINILM_ONNX, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(texts: list[str]) -> Any:
        ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort(list(map(len, ids))), np.empty((len(texts), 384), np.float32)
        for start in range(0, len(order), batch):
            rows = order[start : start + batch]
            tokens = np.array(
                [ids[row] + [0] * (len(ids[rows[-1]]) - len(ids[row])) for row in rows]
            )
            mask = (tokens != 0).astype(np.int64)
            feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
            sums = (session.run(None, feed)[0] * mask[..., None].astype(np.float32)).sum(1)
            vectors[rows] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors

    return embed


def throughput(embed: Embed, texts: list[str]) -> float:
    time.sleep(0.3)  # The other's threads may still be spinning.
    start = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - start)


def latency(embed: Embed) -> float:
    """In milliseconds."""
    time.sleep(0.3)
    times = []
    for _ in range(200):
        start = time.perf_counter()
        embed([QUERY])
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def against_onnx_runtime(ours: Embed, runs: int) -> common.Comparison:
    """The peer gets its best batch size."""
    texts = sentences(512, 0)
    peers = [onnx_runtime(batch) for batch in (8, 16, 32)]
    peer = max(peers, key=lambda peer: max(throughput(peer, texts[:256]) for _ in range(2)))
    assert (ours(texts[:64]) * peer(texts[:64])).sum(1).min() >= 0.999
    first, second = ((sentences(512, seed) for seed in range(2, 2 + runs)) for _ in range(2))
    return common.interleave(
        runs, lambda: throughput(ours, next(first)), lambda: throughput(peer, next(second))
    )


def speed(runs: int) -> None:
    from sentence_transformers import SentenceTransformer

    with inferry.Session() as session:
        ours, texts = session.pipeline("feature-extraction", MINILM), sentences(512, 0)
        print("ONNX Runtime, sentences/s:", against_onnx_runtime(ours, runs))
        for name, peer in {
            "ONNX Runtime": onnx_runtime(1),
            "sentence-transformers": (encode := SentenceTransformer(MINILM).encode),
        }.items():
            print(
                f"{name}, ms a query:",
                common.interleave(runs, lambda: latency(ours), lambda p=peer: latency(p)),
            )
        ratio = common.interleave(
            runs, lambda: throughput(ours, texts), lambda: throughput(encode, texts)
        )
        print("sentence-transformers, sentences/s:", ratio)


def accuracy() -> None:
    """The worst of 100 sentences, against transformers at float32."""
    import torch
    import transformers

    texts = sentences(100, 1)
    models = {
        MINILM: ("feature-extraction", ""),
        "FacebookAI/roberta-base": ("feature-extraction", ""),
        "FacebookAI/xlm-roberta-base": ("feature-extraction", ""),
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
            "text-classification",
            "ForSequenceClassification",
        ),
        "dslim/bert-base-NER": ("token-classification", "ForTokenClassification"),
    }
    every_token = {"aggregation_strategy": "none", "ignore_labels": []}
    for name, (task, head) in models.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = getattr(transformers, f"AutoModel{head}").from_pretrained(name)
        with torch.no_grad():
            outputs = [model(**tokenizer(text, return_tensors="pt"))[0][0] for text in texts]
        for quant in ("q16", "f16", "q8"):
            with inferry.Session() as session:
                pipeline = session.pipeline(
                    task, name, quant=quant, **(every_token if "Token" in head else {})
                )
                found = pipeline(texts)
            if head:
                expected = (each.softmax(-1).amax(-1).reshape(-1) for each in outputs)
                scores = np.concatenate(
                    [each[1:-1] if len(each) > 1 else each for each in expected]
                )
                error = np.abs(scores - [label["score"] for each in found for label in each]).max()
                print(f"{name} {quant}: scores within {error:.4f}")
            else:
                means = torch.nn.functional.normalize(
                    torch.stack([each.mean(0) for each in outputs])
                )
                print(f"{name} {quant}: cosine {(found * means.numpy()).sum(1).min():.6f}")


def scaling() -> None:
    for rows in (2000, 20000):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "rows.jsonl")
            source.write_text(
                "".join(json.dumps({"input": text}) + "\n" for text in sentences(rows, 2))
            )
            arguments = [
                "feature-extraction",
                "-m",
                MINILM,
                "-i",
                source,
                "-o",
                Path(folder, "out"),
            ]
            print(f"{rows} rows:", common.measure_command("pipe", *arguments))


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("what", choices=["speed", "accuracy", "scaling"])
    arguments = parser.parse_args()
    common.describe_machine()
    {"speed": lambda: speed(arguments.runs), "accuracy": accuracy, "scaling": scaling}[
        arguments.what
    ]()
