"""Prompts for filling in the middle, on real vocabularies and beside llama-server."""

import pytest

from inferry.checkpoints.infill import can_infill
from inferry.core.requests import InfillFile, InfillPrompt
from tests.chat.steered import SteeredModel
from tests.peer.test_vocabularies import FILES, keys_of, serve
from tests.support import vocabularies

CODE_MODELS = ["deepseek-coder", "refact", "starcoder"]
PREFIX = "def área(r):\n    # 🦙 <b>\n\treturn "
SUFFIX = "\n\n\nprint(área(2))\n"
QWEN_MARKERS = [
    "<|fim_prefix|>",
    "<|fim_middle|>",
    "<|fim_suffix|>",
    "<|repo_name|>",
    "<|file_sep|>",
]


def test_which_vocabularies_can():
    able = [name for name, path in FILES.items() if can_infill(vocabularies.open_checkpoint(path))]
    assert able == CODE_MODELS


def assert_same_prompt(path, files):
    model = SteeredModel(path)
    tokens = model.prompt_tokens(InfillPrompt(PREFIX, SUFFIX, files))
    extra = [{"filename": file.name, "text": file.text} for file in files]
    with serve(path, "-b", 256) as post:
        reply = post(
            "/infill", input_prefix=PREFIX, input_suffix=SUFFIX, input_extra=extra, n_predict=1
        )
    assert (reply["prompt"], reply["tokens_evaluated"]) == (
        model.tokenizer.decode(tokens),
        len(tokens),
    )


@pytest.mark.parametrize(("name", "files"), [("deepseek-coder", 0), ("refact", 2)])
def test_the_prompt_beside_its_server(tmp_path, name, files):
    """With no files, llama.cpp still names a repository, and with some, it puts BOS after them."""
    path = vocabularies.save(tmp_path / "model.gguf", keys_of(FILES[name]))
    assert_same_prompt(path, [InfillFile("a.py", "import math\n")] * files)


def test_a_repository_beside_its_server(tmp_path):
    keys = keys_of(FILES["qwen2"])  # It is older than Qwen2.5-Coder, which added the markers.
    keys["tokens"] += QWEN_MARKERS
    keys["token_type"] += [vocabularies.CONTROL] * len(QWEN_MARKERS)
    path = vocabularies.save(tmp_path / "model.gguf", keys)
    assert_same_prompt(path, [InfillFile("a.py", "import math\n"), InfillFile("b/c.py", "x = 1")])
