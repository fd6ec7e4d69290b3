"""Batches: memory by the number of rows, speed beside the engine's own, and giving way."""

import random
import tempfile
import time
from pathlib import Path

import inferry
from benchmarks import common, workloads
from benchmarks.encoders import MINILM, sentences
from tests.support import SMOL, eventually
from tests.support.rows import as_jsonl, row, write_rows
from tests.support.server import Server, serve


def start(server: Server, rows: list[dict]) -> str:
    file = server.openai.files.create(file=as_jsonl(rows), purpose="batch")
    return server.post("/v1/batches", input_file_id=file.id, endpoint=rows[0]["url"]).json()["id"]


def memory(folder: Path, _: int) -> None:
    for count in (1000, 10_000):
        rows = [
            row(n, url="/v1/embeddings", input=text) for n, text in enumerate(sentences(count, 0))
        ]
        source, output = write_rows(folder / "in.jsonl", rows), folder / f"{count}.jsonl"
        print(f"{count} rows:", common.measure_command("batch", source, "-o", output, "-m", MINILM))
        with serve("-m", MINILM) as server:
            path = f"/v1/batches/{start(server, rows)}"
            peaks = common.peak_megabytes(
                server.process.pid, lambda path=path: server.get(path)["status"] == "completed"
            )
        print(f"{count} rows over HTTP: peak MB by process {peaks}")


def speed(folder: Path, runs: int) -> None:
    """Rows a second: of a file, and of the same prompts as one list in memory."""
    settings, seeds = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}, iter(range(999))
    with inferry.Session() as session:
        (model := session.text(SMOL)).load()

        def rate(as_file: bool) -> float:
            prompts = [
                f"{seed} {text[:60]}" for seed in [next(seeds)] for text in sentences(256, seed)
            ]
            source = write_rows(
                folder / "in", [row(*each, **settings) for each in enumerate(prompts)]
            )
            (output := folder / "out").unlink(missing_ok=True)
            began = time.perf_counter()
            session.batch(source, output) if as_file else model.generate(
                prompts, raw=True, **settings
            )
            return len(prompts) / (time.perf_counter() - began)

        print("rows/s:", common.interleave(runs, lambda: rate(True), lambda: rate(False)))


def priority(_: Path, runs: int) -> None:
    """An interactive decode's tokens a second: beside a batch that fills the engine, and alone."""
    rng = random.Random(0)
    rows = [
        row(n, text, max_tokens=200, ignore_eos=True) for n, text in enumerate(sentences(999, 0))
    ]
    with serve("--preload") as server:

        def beside() -> float:
            path = f"/v1/batches/{start(server, rows)}"
            eventually(
                lambda: sum(job["state"] == "decode" for job in server.get("/v1/jobs")["data"]) > 8
            )
            rate = workloads.decode(server.http, rng)
            server.post(f"{path}/cancel")
            eventually(lambda: server.get(path)["status"] == "cancelled")
            time.sleep(1)  # The worker's last step.
            return rate

        print(
            "tokens/s:", common.interleave(runs, beside, lambda: workloads.decode(server.http, rng))
        )


if __name__ == "__main__":
    measures = {each.__name__: each for each in (memory, speed, priority)}
    parser = common.parser(__doc__)
    parser.add_argument("what", choices=measures)
    arguments = parser.parse_args()
    common.describe_machine()
    with tempfile.TemporaryDirectory() as name:
        measures[arguments.what](Path(name), arguments.runs)
