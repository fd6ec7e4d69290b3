"""Batch files, and what became of them."""

import json

from tests.support import ENDLESS


def row(custom_id, prompt=None, url="/v1/completions", **body):
    if url == "/v1/completions":
        body = {"prompt": prompt or f"Row {custom_id}", "max_tokens": 2, "temperature": 0} | body
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}


def endless_row(custom_id):
    return row(custom_id, **ENDLESS)


def as_jsonl(rows):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in rows).encode()


def write_rows(path, rows):
    path.write_bytes(as_jsonl(rows))
    return path


def records(data):
    """An output file's records by their custom ids, none of which may come twice."""
    found = [json.loads(line) for line in data.decode().splitlines()]
    assert len({each["custom_id"] for each in found}) == len(found)
    return {each["custom_id"]: each for each in found}


def texts(data):
    return {
        custom_id: each["response"]["body"]["choices"][0]["text"]
        for custom_id, each in records(data).items()
        if not each["error"]
    }


def change_one_weight(folder):
    """Puts a file of the same size, with one bit changed, in the place of a model's weights."""
    path = folder / "model.safetensors"
    data = bytearray(path.read_bytes())
    data[-4] ^= 1
    path.unlink()
    path.write_bytes(data)
