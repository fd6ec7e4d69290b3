"""The option `draft`: what it may name, what it costs, and what a worker then reports."""

import json
import re
import shutil

import pytest

import inferry
from inferry.backends.choice import open_model
from inferry.core.cache_layout import DRAFT_CONTEXT
from inferry.core.options import ModelOptions
from inferry.server.config import read_config
from tests.support import gguf_files, twins
from tests.support.in_process import open_backend
from tests.support.server import serve


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    tokenizer = twins.make_tokenizer("sentencepiece")
    return twins.save(tmp_path_factory.mktemp("foreign"), "llama", tokenizer=tokenizer)


def test_padding_added_tokens_and_the_kind_of_file_may_differ(tiny, seeing, tmp_path):
    padded = twins.save(tmp_path / "padded", "qwen2", vocab_size=1024)
    lone, _ = gguf_files.save(tmp_path / "gguf", "llama", "Q4_0")
    for draft in (padded, seeing, lone):
        assert open_backend(tiny, draft=str(draft)).drafter.name == str(draft)
    assert open_backend(lone, draft=str(tiny)).drafter.name == str(tiny)


def test_an_unfit_draft_model_is_refused(tiny, foreign, tmp_path):
    encoder = shutil.copytree(tiny, tmp_path / "encoder")
    config = {"model_type": "bert", "architectures": ["BertModel"]}
    (encoder / "config.json").write_text(json.dumps(config))
    cases = {
        foreign: r"cannot draft for .* vocabularies differ in \d+ of 604 tokens",
        encoder: "the draft model cannot be used: .* generates no text",
        tmp_path / "absent": "the draft model cannot be used: there is no folder",
        "off": "for no draft model, give 'none'",
    }
    for draft, words in cases.items():
        with pytest.raises(inferry.InferryError, match=words) as caught:
            open_backend(tiny, draft=str(draft), download=False)
        assert caught.value.param == "draft"
    with pytest.raises(inferry.InvalidRequestError, match="a file or 'none'"):
        ModelOptions.of(tiny, {"draft": False})


@pytest.mark.parametrize("option", ["kv", "draft"])
def test_only_the_native_backend_takes_them(tiny, tmp_path, option):
    given = {"kv": "q8"} if option == "kv" else {"draft": tiny}
    assert open_model(ModelOptions.of(tiny, given), id)[1].backend == "native"
    other = shutil.copytree(tiny, tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"model_type": "olmo"}))
    for model, more in [(tiny, {"backend": "torch"}), (tiny, {"device": "cuda"}), (other, {})]:
        with pytest.raises(inferry.InvalidRequestError, match=f"{option} is only for the native"):
            open_model(ModelOptions.of(model, given | more), id)
    assert open_model(ModelOptions.of(other, {"draft": "none"}), id)[1].backend == "torch"


def test_its_weights_and_cache_are_counted(tiny):
    plain, drafting = open_backend(tiny, "q8"), open_backend(tiny, "q8", draft=str(tiny))
    layout = plain.cache_layout
    cache_bytes = layout.pages_to_keep(2 * DRAFT_CONTEXT) * layout.page_bytes
    assert drafting.weight_bytes == 2 * plain.weight_bytes
    assert drafting.working_bytes > plain.working_bytes + cache_bytes


def test_a_path_in_the_configuration_starts_at_its_file(tmp_path):
    path = tmp_path / "inferry.toml"
    path.write_text(
        'version = 1\n[models.a]\nsource = "o/a"\ndraft = "./small.gguf"\nkv = "q8"\n'
        '[models.b]\nsource = "o/b"\ndraft = "hf.co/o/small:Q4_0"\n'
        '[models.c]\nsource = "o/c"\ndraft = "none"\n'
    )
    models = read_config(path, [], {}, {}, []).models
    drafts = [each.draft_source for each in models.values()]
    assert drafts == [str(tmp_path / "small.gguf"), "o/small:Q4_0", None]
    assert models["a"].kv == "q8"


def test_a_server_reports_what_it_drafted(tiny):
    """The reply repeats one token, so looking back drafts for it whatever the clock says."""
    with serve("-m", tiny, "--draft", tiny, "--kv", "q8") as server:
        body = {"prompt": [7] * 20, "max_tokens": 60, "logit_bias": {"7": 100}}
        on = server.post("/v1/completions", **body).json()
        off = server.post("/v1/completions", **body, drafts=False).json()
        assert on["choices"] == off["choices"]
        assert on["usage"]["completion_tokens"] == 60
        assert "completion_tokens_details" not in off["usage"]
        details = on["usage"]["completion_tokens_details"]
        assert 0 < details["accepted_prediction_tokens"] <= details["drafted_tokens"] < 60
        assert f"q8 cache, drafts from {tiny}" in server.log
        metrics = server.http.get("/metrics").text
        for name, key in [("drafted", "drafted"), ("accepted", "accepted_prediction")]:
            count = re.search(rf"^inferry_{name}_tokens_total\S* (\S+)$", metrics, re.MULTILINE)[1]
            assert float(count) == details[f"{key}_tokens"]
