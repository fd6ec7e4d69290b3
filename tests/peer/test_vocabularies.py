"""GGUF tokenizers, on llama.cpp's own test vocabularies and beside llama-server."""

import os
from pathlib import Path

import pytest

from inferry.checkpoints import hub
from inferry.checkpoints.tokenizer import Tokenizer

FOLDER = Path(os.environ["PEER"])
FILES = {
    path.stem.removeprefix("ggml-vocab-"): path
    for path in sorted(FOLDER.glob("models/ggml-vocab-*.gguf"))
}
SEPARATOR = "\n__ggml_vocab_test__\n"
WITH_CASES = [name for name, path in FILES.items() if Path(f"{path}.inp").exists()]


def open_checkpoint(path):
    return hub.look_inside(hub.open_folder(str(path)))


def cases_of(path):
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    return list(zip(texts, ([*map(int, line.split())] for line in lines), strict=True))


@pytest.mark.parametrize("name", WITH_CASES)
def test_its_own_cases(name):
    tokenizer = Tokenizer(open_checkpoint(FILES[name]))
    for text, tokens in cases_of(FILES[name]):
        assert tokenizer.encode(text, add_special_tokens=False).ids == tokens, text
        if tokenizer.spells_bytes:
            assert tokenizer.decode(tokens) == text
