"""OCR with granite-docling: accuracy beside transformers, speed beside llama-server, and memory."""

import argparse
import itertools
import re
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks import common
from benchmarks.peer import Peer
from inferry import Session
from inferry.batch import Client, Item
from inferry.documents import doctags
from inferry.documents.confidence import Confidence
from inferry.system import host
from tests.support import DOCLING, download, image_part, pages, saved
from tests.support.replies import finished_reply
from tests.support.server import serve

PROMPT = "Convert this page to docling."
KINDS = [pages.prose, pages.columns, pages.table, pages.small_print, pages.typewritten]
TILE_TOKENS = 64
SEEDS = itertools.count(100)  # No page is shown twice.


def distance(a: str, b: str) -> int:
    row = list(range(len(b) + 1))
    for i, letter in enumerate(a, 1):
        corner, row[0] = row[0], i
        for j, other in enumerate(b, 1):
            corner, row[j] = row[j], min(row[j] + 1, row[j - 1] + 1, corner + (letter != other))
    return row[-1]


def words(text: str) -> str:
    reply = finished_reply(text)
    return " ".join(
        " ".join(block.text for block in doctags.read_blocks(text, Confidence(reply))).split()
    )


def accuracy() -> None:
    from tests.support import twins

    cases = {kind.__name__: pages.picture(kind, seed) for seed, kind in enumerate(KINDS)}
    image, blocks = pages.picture(pages.prose, len(KINDS))
    cases["skewed scan"] = (pages.scanned(image), blocks)
    with Session() as session:
        ours = Client(session, profile="doctags").run([Item(image) for image, _ in cases.values()])
    folder = download(DOCLING)
    reference, tokenizer = twins.vision_reference(folder), twins.reference_tokenizer(folder)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
    rows = []
    for (name, (image, blocks)), result in zip(cases.items(), ours, strict=True):
        inputs = twins.reference_inputs(folder, messages, [image])
        output = reference.generate(**inputs, max_new_tokens=1024, do_sample=False, use_cache=True)
        theirs = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])
        truth = " ".join(block.text for block in blocks)
        rows.append([len(truth), *(distance(truth, words(text)) for text in (result.text, theirs))])
        print(f"{name}: characters, our errors, transformers' errors: {rows[-1]}", flush=True)
    length, *errors = map(sum, zip(*rows, strict=True))
    print("character error rate: {:.2%} against {:.2%}".format(*(each / length for each in errors)))


def speed(peer: Peer, runs: int) -> common.Comparison:
    """Pages a minute, without drafts. A tint makes each page's blank tiles new to our cache."""
    prompt_tokens = []

    def rate(url: str, seed: int) -> float:
        image, blocks = pages.picture(pages.full, seed)
        tinted = image_part(saved(image.point(lambda level: level * (255 - seed) // 255)))
        messages = [{"role": "user", "content": [tinted, {"type": "text", "text": PROMPT}]}]
        body = {"messages": messages, "temperature": 0, "max_tokens": 2000, "drafts": False}
        body["skip_special_tokens"] = False
        start = time.perf_counter()
        reply = (
            httpx.post(f"{url}/v1/chat/completions", json=body, timeout=900)
            .raise_for_status()
            .json()
        )
        seconds, usage = time.perf_counter() - start, reply["usage"]
        text = " ".join(re.sub("<[^>]*>", " ", reply["choices"][0]["message"]["content"]).split())
        errors = distance(truth := " ".join(block.text for block in blocks), text)
        print(
            f"  {seconds:.1f} s, {usage['total_tokens']} tokens in all, {errors} errors",
            flush=True,
        )
        prompt_tokens.append(usage["prompt_tokens"])
        assert errors < len(truth) / 10, "the page was misread"
        assert max(prompt_tokens) - min(prompt_tokens) < TILE_TOKENS, "the tiles differ"
        return 60 / seconds

    def serving(setting: str):
        tower, *flags = setting.split()
        files = ("-m", peer.file("Q8_0"), "--mmproj", peer.tower(tower))
        return peer.serve(*files, *flags, "--special", "-c", 8192, "-t", host.usable_cores())

    def trial(setting: str) -> float:
        with serving(setting) as url:
            return rate(url, 0)

    best = common.best_of(["f16 -fa on", "f16 -fa off", "q8_0 -fa on"], trial)
    ours, theirs = itertools.count(1), itertools.count(1)
    with serving(best) as url, serve("-m", DOCLING, "--preload", "--no-disk-cache") as server:
        comparison = common.interleave(
            runs, lambda: rate(server.url, next(ours)), lambda: rate(url, next(theirs))
        )
    return comparison._replace(setting=f"tower {best}")


def second_question() -> None:
    with serve("-m", DOCLING, "--preload", "--no-disk-cache") as server:
        image, waits = image_part(saved(pages.picture(pages.table, next(SEEDS))[0])), []
        for question in (PROMPT, "Convert this table to OTSL."):
            messages = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
            start = time.perf_counter()
            server.post("/v1/chat/completions", messages=messages, max_tokens=1).raise_for_status()
            waits.append(time.perf_counter() - start)
    print(f"first token of two questions: {waits[0]:.1f} s, then {waits[1]:.2f} s")


def memory() -> None:
    """Each page has one short paragraph, so most of its tiles are blank and cost nothing."""

    def slip(sheet: pages.Sheet) -> None:
        sheet.write(f"Note {next(SEEDS)}. {sheet.sentences(2)}", 30, 60, 115)

    for count in (5, 50):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "in.pdf")).write_bytes(pages.make_pdf(*[slip] * count)[0])
            print(f"{count} pages:", common.measure_command("ocr", path, "-o", folder))


def main() -> None:
    rows = {row.__name__: row for row in (accuracy, second_question, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=rows)
    row = rows[parser.parse_args().row]
    common.describe_machine()
    row()


if __name__ == "__main__":
    main()
