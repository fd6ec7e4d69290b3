"""Encoders: speed beside ONNX Runtime and sentence-transformers, accuracy, memory and scaling."""

import functools
import json
import random
import re
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import inferry
from benchmarks import common
from inferry import _native
from inferry.backends.native import machine
from inferry.system import host

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
MODERNBERT = "nomic-ai/modernbert-embed-base"
MPNET = "sentence-transformers/all-mpnet-base-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FILES = Path("build/benchmarks")
QUERY = "How do I close a file?"
Embed = Callable[[list[str]], Any]


def sentences(count: int, seed: int) -> list[str]:
    """Of 5 to about 150 tokens."""
    prose = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = [each for each in re.split(r"(?<=\.) ", prose) if 20 < len(each) < 400]
    return random.Random(seed).choices(found, k=count)


def passages(count: int, seed: int) -> list[str]:
    """Of about 250 tokens, as documents are cut for retrieval."""
    parts = sentences(8 * count, seed)
    return [" ".join(parts[start : start + 8]) for start in range(0, len(parts), 8)]


def documents(count: int, seed: int) -> list[str]:
    """Of about 2,000 tokens."""
    parts = passages(8 * count, seed)
    return [" ".join(parts[start : start + 8]) for start in range(0, len(parts), 8)]


@functools.cache
def onnx_session(name: str) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = host.usable_cores()
    if name == MODERNBERT:
        return onnxruntime.InferenceSession(export(name), settings)
    return onnxruntime.InferenceSession(hf_hub_download(name, "onnx/model.onnx"), settings)


def export(name: str) -> Path:
    """The model as a float32 ONNX file, which is kept in build/."""
    path = FILES / f"{Path(name).name}.onnx"
    if path.exists():
        return path
    import torch
    import transformers

    class Vectors(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")

        def forward(self, tokens: Any, mask: Any) -> Any:
            return self.model(input_ids=tokens, attention_mask=mask).last_hidden_state

    tokens = torch.arange(400).reshape(2, -1)
    inputs = {"input_ids": tokens, "attention_mask": (tokens < 390).long()}
    FILES.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    torch.onnx.export(
        Vectors().eval(),
        tuple(inputs.values()),
        unfinished,
        input_names=list(inputs),
        output_names=["last_hidden_state"],
        dynamic_axes={each: {0: "batch", 1: "sequence"} for each in inputs},
        dynamo=False,
    )
    return unfinished.replace(path)


def onnx_runtime(batch: int, name: str = MINILM_ONNX) -> Embed:
    """In this process, with nothing between it and its caller, on batches sorted by length."""
    import tokenizers

    session = onnx_session(name)
    input_names = [each.name for each in session.get_inputs()]
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(texts: list[str]) -> Any:
        ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order = np.argsort(list(map(len, ids)))
        batches = []
        for start in range(0, len(order), batch):
            rows = order[start : start + batch]
            tokens = np.array(
                [ids[row] + [0] * (len(ids[rows[-1]]) - len(ids[row])) for row in rows]
            )
            mask = (tokens != 0).astype(np.int64)
            feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
            vectors = session.run(None, {each: feed[each] for each in input_names})[0]
            sums = (vectors * mask[..., None].astype(np.float32)).sum(1)
            batches.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return np.concatenate(batches)[np.argsort(order)]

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


def modernbert(runs: int) -> None:
    """Texts a second beside ONNX Runtime at float32, which gets its best batch size for each."""
    loads = [(sentences, 128, (8, 16, 32)), (passages, 16, (1, 2, 4)), (documents, 2, (1,))]
    with inferry.Session() as session:
        ours = session.pipeline("feature-extraction", MODERNBERT)
        for make, count, batches in loads:
            texts = make(count, 0)
            peers = {str(batch): onnx_runtime(batch, MODERNBERT) for batch in batches}
            assert (ours(texts[:2]) * peers[str(batches[0])](texts[:2])).sum(1).min() >= 0.999
            rates = {
                name: functools.partial(throughput, each, texts) for name, each in peers.items()
            }
            best = common.best_of(list(rates), lambda name, rates=rates: rates[name]())
            ratio = common.interleave(runs, functools.partial(throughput, ours, texts), rates[best])
            print(f"{make.__name__}/s, its batch {best}: {ratio}", flush=True)


def windows() -> None:
    """What one layer's attention costs a token. With a window, it should not grow with the text."""
    pool = _native.Pool(host.usable_cores())
    for length in (512, 2048, 8192):
        qkv = np.random.default_rng(0).normal(size=(length, 3 * 768)).astype(np.float32)
        arrays = {0: np.empty((length, 768), np.float32), 1: qkv}
        for kind, window in (("local", 65), ("global", None)):
            plan = _native.Plan(machine.instruction_set(), 2)
            plan.attention("attention", 0, 1, -1, None, 16, 12, 12, 64, 1 / 8, window)
            run = functools.partial(plan.run, pool, arrays, [([0] * length, 0, (), ())])
            seconds = min(timeit.repeat(run, number=1, repeat=3))
            print(f"{length} tokens, {kind}: {seconds / length * 1e6:.1f} µs a token")


def memory() -> None:
    """A worker's peak beside the most that the budget held for it, from weights that are packed."""
    for name in (MINILM, MULTILINGUAL, MPNET, MODERNBERT):
        with inferry.Session() as session:
            session.pipeline("feature-extraction", name)
        with inferry.Session() as session, ThreadPoolExecutor(1) as caller:
            ours = session.pipeline("feature-extraction", name, truncate=True)
            longest = " ".join(documents(5, 0))
            for label, texts in (("sentences", sentences(32, 0)), ("the longest text", [longest])):
                call, reserved = caller.submit(ours, texts), 0
                while not call.done():
                    status = session.status()
                    held = status.budget.worker_bytes + status.budget.request_bytes
                    reserved = max(reserved, held)
                    time.sleep(0.01)
                call.result()
                (worker,) = session.status().workers
                _, peak = host.process_memory(worker.pid)
                print(f"{name}, {label}: peak {peak >> 20} MiB of {reserved >> 20}", flush=True)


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
    benchmarks: dict[str, Callable[[], None]] = {
        "speed": lambda: speed(arguments.runs),
        "modernbert": lambda: modernbert(arguments.runs),
        "windows": windows,
        "memory": memory,
        "accuracy": accuracy,
        "scaling": scaling,
    }
    parser.add_argument("what", choices=benchmarks)
    arguments = parser.parse_args()
    common.describe_machine()
    benchmarks[arguments.what]()
