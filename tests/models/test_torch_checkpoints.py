"""The kinds of checkpoint that the torch backend runs, and those that it refuses."""

import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import inferry
from inferry.backends import extras
from inferry.backends.base import BackendState, Chunk
from inferry.backends.choice import refuse_unsupported
from inferry.checkpoints.folder import Checkpoint
from inferry.core.options import ModelOptions
from tests.support import shrunken, twins
from tests.support.bench import Bench, assert_same_as

# A model type for each way to keep a past, with what the load should warn of.
KINDS = {
    "layers that differ and share keys": ("gemma4_text", None),
    "latent attention and experts": ("deepseek_v3", None),
    "a state beside keys in one layer": ("falcon_h1", None),
    "compressed keys": ("deepseek_v32", "take turns"),
    "a state under another name": ("rwkv", "take turns"),
    "a state in its layers": ("recurrent_gemma", "take turns"),
    "no cache": ("openai-gpt", "has no cache"),
    "a tower and no processor": ("gemma4", "text only"),
    "cross-attention to images": ("mllama", "text only"),
}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    save_file(change(tensors), path, {"format": "pt"})


@pytest.mark.parametrize(("model_type", "warning"), KINDS.values(), ids=KINDS)
def test_each_kind_of_past(tmp_path, caplog, model_type, warning):
    folder = shrunken.save(tmp_path, model_type)
    with caplog.at_level(logging.WARNING, "inferry"):
        bench = Bench(folder)
    warnings = [record.getMessage() for record in caplog.records if record.name == "inferry"]
    assert [warning in each for each in warnings] == ([True] if warning else [])
    assert_same_as(shrunken.load(folder, model_type), bench, folder)


def test_positions_that_do_not_begin_at_zero(tmp_path):
    """transformers' `generate` counts them from zero, unlike the model as it was trained."""
    folder = shrunken.save(tmp_path, "camembert")
    assert_same_as(shrunken.load(folder, "camembert"), Bench(folder), folder, generates=False)


@pytest.mark.skipif(extras.installed("vision"), reason="timm is installed")
def test_gemma_3n_runs_as_text_without_the_timm_that_its_tower_needs(tmp_path):
    folder = shrunken.save(tmp_path, "gemma3n_text")
    reference = shrunken.load(folder, "gemma3n_text")
    transformers.Gemma3nConfig(text_config=reference.config.to_dict()).save_pretrained(folder)

    def wrap(tensors):
        wrapped = {
            name.replace("model.", "model.language_model.", 1): each
            for name, each in tensors.items()
        }
        return wrapped | {"model.vision_tower.timm_model.stem.weight": torch.ones(2)}

    (folder / "model.safetensors").rename(folder / "old")  # The reference has it mapped.
    save_file(wrap(load_file(folder / "old")), folder / "model.safetensors", {"format": "pt"})
    assert_same_as(reference, Bench(folder), folder)


def test_tokens_that_the_head_lacks_are_never_chosen(tmp_path):
    folder = shrunken.save(tmp_path, "inkling_text", vocab_size=640)
    (row,) = Bench(folder).backend.forward([Chunk([7, 8], 0, [1], state=BackendState())])
    with torch.no_grad():
        expected = shrunken.load(folder, "inkling_text")(torch.tensor([[7, 8]])).logits[0, 1]
    assert len(row) == 640 > len(expected)
    assert row[: len(expected)] == pytest.approx(expected.numpy(), abs=1e-3)
    assert (row[len(expected) :] == -torch.inf).all()


@pytest.mark.parametrize(("noise", "has_cache"), [(0.15, True), (1, False)])
def test_rounding_does_not_cost_a_model_its_cache(tmp_path, noise, has_cache):
    backend = Bench(twins.save(tmp_path, "llama"), quant="f16").backend

    def disturb_decodes(head, inputs, logits):
        is_decode = lengths.pop() == 1
        return logits + is_decode * noise * logits.std() * torch.randn_like(logits)

    model, lengths = backend._decoder.model, []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[1]))
    model.lm_head.register_forward_hook(disturb_decodes)
    backend._probe()
    assert backend._has_cache == has_cache


def test_a_model_that_reads_in_both_directions_is_refused_by_name(tmp_path):
    with pytest.raises(inferry.UnsupportedModelError, match="bert is not supported"):
        Bench(shrunken.save(tmp_path, "bert", is_decoder=False))


MODELOPT = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("config", "more_files", "words"),
    [
        (MODELOPT, [], "modelopt quantization, which no backend runs"),
        ({"text_config": MODELOPT}, [], "modelopt quantization, which no backend runs"),
        ({}, ["hf_quant_config.json"], "modelopt quantization, which no backend runs"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "awq .*pip install gptqmodel"),
        (
            {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
            [],
            "bitsandbytes .*pip install -U bitsandbytes",
        ),
    ],
)
def test_quantization_is_refused_before_any_weights(tmp_path, backend, config, more_files, words):
    config = config | {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = Checkpoint("some/model", tmp_path)
    checkpoint.listing = {"config.json", "model.safetensors", *more_files}
    with pytest.raises(inferry.UnsupportedModelError, match=words):
        refuse_unsupported(checkpoint, ModelOptions(source="some/model", backend=backend))


def test_quantized_tensors_that_nothing_declares_are_refused(tmp_path):
    folder, name = twins.save(tmp_path, "llama"), "model.layers.1.mlp.up_proj.weight"
    edit_tensors(folder, lambda tensors: tensors | {name: tensors[name].to(torch.float8_e4m3fn)})
    with pytest.raises(inferry.UnsupportedModelError, match=f"{name} of .* is F8_E4M3"):
        Bench(folder)


def test_fp8_becomes_floats(tmp_path):
    folder = twins.save(tmp_path, "llama", hidden_size=64, intermediate_size=96)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rows, columns = tensors[name].shape
            scales = 0.01 + torch.rand(rows // 32, columns // 32) / 100
            spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
            tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
            reference.get_parameter(name).data = tensors[name].float() * spread
        return tensors

    edit_tensors(folder, quantize)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert_same_as(reference, Bench(folder), folder)


def test_mxfp4_becomes_floats_and_is_counted_so(tmp_path):
    folder = shrunken.save(tmp_path, "gpt_oss")
    reference = shrunken.load(folder, "gpt_oss")
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    levels = torch.cat([levels, -levels])

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, columns, rows = tensors.pop(name).shape
            codes = torch.randint(16, (experts, rows, columns // 32, 32))
            exponents = torch.randint(-6, -4, (experts, rows, columns // 32))
            tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            tensors[f"{name}_scales"] = (exponents + 127).byte()
            values = levels[codes] * 2.0 ** exponents[..., None]
            reference.get_parameter(name).data = values.flatten(2).mT.contiguous()
        return tensors

    edit_tensors(folder, quantize)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    bench = Bench(folder)
    assert bench.backend.weight_bytes == 4 * reference.num_parameters()
    assert_same_as(reference, bench, folder)
