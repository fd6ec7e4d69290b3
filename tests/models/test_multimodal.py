"""A multimodal checkpoint loads as its text model where the native backend lacks its tower."""

import base64
import io
import random

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from tests.support import twins
from tests.support.families import FAMILIES
from tests.support.in_process import native_logits, open_backend
from tests.support.server import serve

TOKENS = random.Random(0).choices(range(10, 600), k=100)
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
MARKS = {"boi_token": "<image>", "image_token": "<soft>", "eoi_token": "</image>"}
# By the type of the whole: its text model, and its own fields.
WRAPPERS = {
    "gemma3": (FAMILIES["gemma3"], {"vision_config": TOWER, "mm_tokens_per_image": 4}),
    "qwen3_5": (FAMILIES["qwen3_5"], {"vision_config": TOWER | {"depth": 1, "num_heads": 2}}),
    "gemma4": (FAMILIES["gemma4"], {"vision_config": TOWER | {"num_key_value_heads": 2}}),
    "lfm2_vl": (FAMILIES["lfm2"], {"vision_config": TOWER}),
    "mistral3": (FAMILIES["ministral3"], {"vision_config": TOWER}),
}


@torch.no_grad()
def save(folder, model_type, **more):
    family, fields = WRAPPERS[model_type]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=twins.make_tokenizer().backend_tokenizer,
        bos_token="<s>",
        eos_token="<|end|>",
        extra_special_tokens=MARKS,
    )
    text = twins.SHAPE | family.fields | {"model_type": family.model_type}
    sizes = dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], len(tokenizer))
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text | sizes, **fields | more
    )
    config.image_token_id = tokenizer.image_token_id
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    twins.disturb(model)
    family.adjust(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@torch.no_grad()
def error_against(model, folder):
    assert open_backend(folder).architecture == model.config.model_type
    expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    return np.abs(native_logits(folder, TOKENS) - expected).max()


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_the_text_model_gives_the_logits_of_the_whole(tmp_path, model_type):
    model, _ = save(tmp_path, model_type)
    assert error_against(model, tmp_path) < 1e-3


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_each_naming_with_a_head_of_its_own(tmp_path, prefix):
    model, _ = save(tmp_path, "gemma3", tie_word_embeddings=False)
    tensors = {
        name.replace("model.language_model.", prefix): tensor.clone()
        for name, tensor in model.state_dict().items()
    }
    if prefix.startswith("language_model"):
        tensors["language_model.lm_head.weight"] = tensors.pop("lm_head.weight")
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    assert error_against(model, tmp_path) < 1e-3


def test_the_default_quantization_is_known_before_a_load(tmp_path):
    """With no processor's files, torch could not see either, so the model is native's."""
    save(tmp_path / "whole", "gemma3")
    FAMILIES["phi3"].save(tmp_path / "newer")
    twins.save(tmp_path / "refused", "llama", partial_rotary_factor=0.5)
    names = ("whole", "newer", "refused")
    flags = [flag for name in names for flag in ("-m", f"{name}={tmp_path / name}")]
    with serve(*flags) as server:
        entries = server.get("/v1/models")["data"]
    assert [entry["quantization"] for entry in entries] == ["q8", "q8", None]
    assert [entry["tasks"] for entry in entries] == [["text"]] * 3


def test_it_sees_on_torch_and_says_that_it_cannot_on_native(tmp_path):
    _, tokenizer = save(tmp_path, "gemma3")
    pictures = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(pictures, tokenizer, twins.VISION_TEMPLATE, 4)
    processor.save_pretrained(tmp_path)
    Image.new("RGB", (20, 20), "red").save(png := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

    def ask(*flags):
        with serve("-m", tmp_path, *flags) as server:
            (before,) = server.get("/v1/models")["data"]
            reply = server.post("/v1/chat/completions", messages=messages, max_tokens=2)
            (after,) = server.get("/v1/models")["data"]
        assert before["tasks"] == after["tasks"]
        return reply, after

    reply, entry = ask()
    assert (reply.status_code, entry["backend"]) == (200, "torch")
    assert entry["tasks"] == ["text", "vision"]
    reply, entry = ask("--quant", "q8")
    assert (reply.status_code, entry["backend"], entry["tasks"]) == (400, "native", ["text"])
    assert "runs only its text model" in reply.text
    assert "--backend torch" in reply.text
