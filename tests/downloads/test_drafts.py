"""Downloading draft models and prediction heads."""

import pytest

import inferry
from inferry.backends.choice import open_model
from inferry.cli.pull import pull
from inferry.core.options import ModelOptions
from tests.support import heads, twins
from tests.support.in_process import open_backend


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_pull_fetches_a_draft_model_which_then_opens_offline(hub, tiny, q4):
    hub.publish("o/large", files_of(tiny))
    hub.publish("o/small", {"small-Q4_0.gguf": q4})
    pull(names=["o/large"], **dict.fromkeys(["quant", "backend", "onnx_file"]), draft="o/small")
    assert open_backend("o/large", draft="o/small", download=False).drafter.name == "o/small"
    assert hub.downloaded.count("small-Q4_0.gguf") == 1


def test_another_vocabulary_is_refused_before_either_models_weights_come(hub, q4, tmp_path):
    foreign = twins.save(
        tmp_path / "twin", "llama", tokenizer=twins.make_tokenizer("sentencepiece")
    )
    hub.publish("o/folder", files_of(foreign))
    hub.publish("o/file", {"m.gguf": q4})
    for main, draft in [("o/folder", "o/file"), ("o/file", "o/folder")]:
        with pytest.raises(inferry.InvalidRequestError, match=f"{draft} cannot draft for {main}"):
            open_model(ModelOptions.of(main, {"draft": draft}), id)
    assert not {"m.gguf", "model.safetensors"} & set(hub.downloaded)


def test_one_head_comes_with_a_model_that_can_use_it(hub, q4, tmp_path):
    model, head = (
        heads.save_gguf(tmp_path / part, "qwen3_5", [part])[0].read_bytes()
        for part in ("model", "head")
    )
    sidecars = {"MTP/mtp-m-BF16.gguf": head, "MTP/mtp-m-Q8_0.gguf": head}
    hub.publish("o/qwen", {"m-Q4_K_M.gguf": model} | sidecars)
    hub.publish("o/llama", {"llama-Q4_0.gguf": q4} | sidecars)
    assert open_backend("o/llama").drafter is None
    assert open_backend("o/qwen").drafter.name == "prediction head"
    assert hub.downloaded == ["llama-Q4_0.gguf", "m-Q4_K_M.gguf", "MTP/mtp-m-Q8_0.gguf"]
    assert open_backend("o/qwen", download=False).drafter.name == "prediction head"
    named = open_backend("o/qwen", draft="o/qwen:MTP/mtp-m-BF16.gguf")
    assert named.drafter.name == "prediction head"
