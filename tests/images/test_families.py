"""Pixels against diffusers' own pipelines.

These run a worker's runtime in this process, since every new process would spend seconds on
importing PyTorch. test_front_doors.py has real workers.
"""

import io
import json
import queue
import shutil

import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import inferry
from inferry import _native
from inferry.backends.choice import open_model
from inferry.backends.torch.diffusion import packing
from inferry.checkpoints import mlx
from inferry.checkpoints.safetensors_files import list_tensors
from inferry.checkpoints.tensors import Tensors
from inferry.core.images import FinishedImage, Lora
from inferry.core.options import ModelOptions
from inferry.core.reports import Finished
from inferry.protocols.openai.images import image_request
from inferry.service.runtimes import Opened, Services, make_runtime
from inferry.service.wire import Grant
from tests.support import diffusion, low_bit
from tests.support.diffusion import PROMPT, differences, draw, layers, load, save_lora

pytestmark = pytest.mark.filterwarnings("ignore:Already found", "ignore:__array__")

USUAL = {"seed": 7, "size": (48, 32), "steps": 2}


class Model:
    def __init__(self, folder, **options):
        options = ModelOptions.of(folder, options)
        self.runtime = make_runtime(Opened(*open_model(options, id), options, inferry.Limits()))
        self.heard = queue.SimpleQueue()
        services = Services(self._hear, id, None, None)
        self.engine, self.info = self.runtime.load(Grant(0, 0, 1, 0), services)

    def _hear(self, published):
        for report in published.reports:
            self.heard.put(report)

    def prepare(self, prompt=PROMPT, loras=(), **more):
        given = {"negative_prompt": None, "guidance": None, "n": 1} | USUAL | more
        loras = [Lora(path.name, scale, str(path)) for path, scale in loras]
        return self.runtime.prepare(image_request(prompt, loras=loras, **given))

    def draw(self, **options):
        self.prepare(**options).begin(1)
        while not isinstance(report := self.heard.get(timeout=120)[1], Finished):
            if isinstance(report, FinishedImage):
                self.drawn = report
        if report.failure:
            raise report.failure.exception()
        return Image.open(io.BytesIO(self.drawn.png))


def original_layers(family, pipeline):
    """As kohya names them after the first releases: fused projections, and numbered blocks."""
    if family == "sd":
        found = layers(pipeline, "unet", r"attentions|conv1|samplers", "lora_unet_")
        return found | layers(pipeline, "text_encoder", "_proj|fc1", "lora_te_text_model_")
    if family == "sdxl":
        found = {
            "input_blocks_1_0_in_layers_2": (16, 16, 3, 3),
            "input_blocks_3_0_op": (16, 16, 3, 3),
            "input_blocks_4_1_proj_in": (32, 32),
            "input_blocks_5_1_transformer_blocks_0_attn2_to_k": (32, 64),
            "middle_block_1_transformer_blocks_0_attn1_to_out_0": (32, 32),
            "middle_block_2_emb_layers_1": (32, 64),
            "output_blocks_1_1_transformer_blocks_0_ff_net_2": (32, 128),
            "output_blocks_2_2_conv": (32, 32, 3, 3),
            "output_blocks_4_0_skip_connection": (16, 32, 1, 1),
        }
        second = layers(pipeline, "text_encoder_2", "_proj$|fc2", "lora_te2_")
        return {f"lora_unet_{name}": shape for name, shape in found.items()} | second
    width, (wide, inner) = pipeline.transformer.inner_dim, (6, 3) if family == "klein" else (4, 4)
    shapes = {"attn_qkv": (3, 1), "attn_proj": (1, 1), "mlp_0": (wide, 1), "mlp_2": (1, inner)}
    found = {
        f"double_blocks_0_{stream}_{name}": shape
        for name, shape in shapes.items()
        for stream in ("img", "txt")
    }
    found |= {"single_blocks_0_linear2": (1, 1 + inner)}
    if family == "klein":
        found |= {"single_blocks_0_linear1": (9, 1), "time_in_out_layer": (1, 1)}
    else:
        found |= {"double_blocks_0_img_mod_lin": (6, 1), "single_blocks_0_modulation_lin": (3, 1)}
    return {f"lora_unet_{name}": (a * width, b * width) for name, (a, b) in found.items()}


@pytest.mark.parametrize("family", ["klein", "flux", "sd", "sdxl"])
def test_pixels_are_diffusers_own(twin, family, tmp_path):
    pipeline = load(twin(family))
    part = "unet" if "sd" in family else "transformer"
    declared = {f"{part}.r": 4, f"{part}.lora_alpha": 6, f"{part}.target_modules": ["to_q", "to_v"]}
    plain = save_lora(
        tmp_path / "a.safetensors", layers(pipeline, part, "to_[qv]$"), metadata=declared
    )
    kohya = save_lora(tmp_path / "b.safetensors", original_layers(family, pipeline), kohya=True)
    guidance = {"guidance": 1} if family == "klein" else {}
    expected = draw(pipeline, **USUAL, **guidance)
    pipeline.load_lora_weights(plain, adapter_name="plain")
    pipeline.load_lora_weights(kohya, adapter_name="kohya")
    pipeline.set_adapters(["plain", "kohya"], [0.7, -1.2])
    adapted = draw(pipeline, **USUAL, **guidance)
    assert differences(expected, adapted).max() > 20

    for staged in (True, False):
        model = Model(twin(family), staged=staged)
        assert model.info.staged == staged
        first = model.draw()
        assert differences(first, expected).max() <= 2
        assert differences(model.draw(loras=[(plain, 0.7), (kohya, -1.2)]), adapted).max() <= 2
    assert not differences(model.draw(), first).any()


def test_flux_layers_that_diffusers_converts_only_at_the_published_width(twin, tmp_path):
    """The reference is the LoRA merged into the weights."""
    shapes = {"single_blocks.0.linear1": (7 * 32, 32), "final_layer.adaLN_modulation.1": (64, 32)}
    path = save_lora(
        tmp_path / "a.safetensors", {f"diffusion_model.{k}": v for k, v in shapes.items()}
    )
    stored, pipeline = load_file(path), load(twin("flux"))
    fused, last = (
        stored[f"diffusion_model.{name}.lora_B.weight"]
        @ stored[f"diffusion_model.{name}.lora_A.weight"]
        for name in shapes
    )
    block = pipeline.transformer.single_transformer_blocks[0]
    merged = (block.attn.to_q, block.attn.to_k, block.attn.to_v, block.proj_mlp)
    for layer, change in zip(merged, fused.split([32, 32, 32, 128]), strict=True):
        layer.weight.data += change
    shift, scale = last.chunk(2)
    pipeline.transformer.norm_out.linear.weight.data += torch.cat([scale, shift])
    ours = Model(twin("flux")).draw(loras=[(path, 1)])
    assert differences(ours, draw(pipeline, **USUAL)).max() <= 2


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("sd", {"guidance": 0}),
        ("sd", {"negative_prompt": "fog", "guidance": 3}),
        ("sdxl", {"negative_prompt": "fog", "size": (8, 24)}),
    ],
)
def test_guidance_and_negative_prompts(twin, family, options):
    expected = draw(load(twin(family)), **USUAL | options)
    assert differences(Model(twin(family)).draw(**options), expected).max() <= 2


def test_an_undistilled_klein_in_its_own_float_type(tmp_path):
    folder = diffusion.save(tmp_path, diffusion.klein, torch.bfloat16, distilled=False)
    model, expected = Model(folder), draw(load(folder, torch.bfloat16), **USUAL)
    assert model.info.quantization == "bf16"
    assert differences(model.draw(), expected).max() <= 2


def test_tiles_and_a_part_from_another_folder(twin, tmp_path):
    torch.manual_seed(1)
    other = diffusion.vae(sample_size=32).eval()
    other.save_pretrained(tmp_path, variant="fp16", max_shard_size="50KB")
    pipeline = load(twin("sdxl"), vae=other)
    other.enable_tiling()
    model, options = Model(twin("sdxl"), vae=tmp_path, vae_tile=32), USUAL | {"size": (72, 40)}
    assert differences(model.draw(**options), draw(pipeline, **options)).max() <= 2
    assert model.drawn.settings.vae_tile == 32


def rewrite(path, change):
    save_file(change({name: each.clone() for name, each in load_file(path).items()}), path)


def test_an_old_stable_diffusion_with_a_strict_safety_checker(twin, tmp_path):
    folder = shutil.copytree(twin("sd"), tmp_path / "old")
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}

    def aged(name):
        return next((name.replace(new, old[new]) for new in old if new in name), name)

    rewrite(
        folder / "vae/diffusion_pytorch_model.safetensors",
        lambda tensors: {aged(name): each for name, each in tensors.items()},
    )
    rewrite(
        folder / "safety_checker/model.safetensors",
        lambda tensors: tensors | {"concept_embeds_weights": torch.full([17], -1.0)},
    )
    model = Model(folder)
    assert model.draw().getbbox() is None
    assert model.drawn.flagged
    unchecked = Model(folder, safety_checker=False).draw()
    assert differences(unchecked, draw(load(twin("sd")), **USUAL)).max() <= 2


@pytest.mark.parametrize(
    ("bits", "dtype"), [(2, torch.float32), (1, torch.float32), (2, torch.bfloat16)]
)
def test_bonsai_agrees_with_its_expanded_copy(tmp_path, bits, dtype, monkeypatch):
    expanded = diffusion.save(tmp_path / "floats", diffusion.klein, dtype)
    packed = diffusion.save_bonsai(tmp_path / "packed", expanded, bits)
    (packed / "model_index.json").unlink()
    pipeline = load(expanded, dtype)
    lora = save_lora(tmp_path / "a.safetensors", layers(pipeline, "transformer", "blocks"))
    plain = draw(pipeline, **USUAL, guidance=1)
    pipeline.load_lora_weights(lora)
    adapted = draw(pipeline, **USUAL, guidance=1)
    assert differences(plain, adapted).mean() > 5

    model = Model(packed, staged=True)
    assert model.info.quantization.startswith(f"MLX {bits}-bit, MLX 4-bit")
    assert model.info.weight_bytes < Model(expanded).info.weight_bytes * 0.6
    for errors in (
        differences(model.draw(), plain),
        differences(model.draw(loras=[(lora, 1)]), adapted),
    ):
        assert errors.mean() <= 1
        assert errors.max() <= 10
    if dtype == torch.float32:  # A GPU's layers, which round no input.
        monkeypatch.setattr(packing, "runs_natively", lambda _: False)
        assert differences(Model(packed).draw(loras=[(lora, 1)]), adapted).max() <= 2


@pytest.mark.parametrize(("family", "quant", "mean"), [("flux", "q8", 1), ("sdxl", "q4", 8)])
def test_quant_packs_a_float_checkpoint(twin, family, quant, mean):
    model, floats = Model(twin(family), quant=quant), Model(twin(family))
    assert model.info.weight_bytes < floats.info.weight_bytes
    assert 0 < differences(model.draw(), floats.draw()).mean() <= mean


@pytest.mark.parametrize(("bits", "mode"), [(3, "affine"), (5, "affine"), (4, "mxfp4")])
def test_a_gpus_layer_has_mlxs_values(tmp_path, bits, mode, monkeypatch):
    linear = torch.nn.Linear(64, 50, bias=False)
    stored, values = low_bit.mlx_layer("a", linear.weight.data, bits, 32, torch.float32, mode)
    save_file(stored, path := tmp_path / "layer.safetensors")
    settings = {"bits": bits, "group_size": 32, "mode": mode}
    tensors = Tensors(str(path), mlx.join_layers(list_tensors([path]), settings))
    monkeypatch.setattr(packing, "runs_natively", lambda _: False)
    packed = packing.PackedLayers("part", tensors, {"a": "a.weight"}, None, torch.device("cpu"))
    layer = packed.stand_in("a", linear)
    packed.load(packing.LoadContext(_native.Pool(1), 2**30, lambda: None, id))
    torch.testing.assert_close(layer(torch.eye(64)).T, values)


@pytest.mark.parametrize("quant", ["q8", "q4"])
def test_a_gpus_layer_has_the_native_layers_weights(tmp_path, quant, monkeypatch):
    """Rounding to 8 bits leaves a row of the identity as it is."""
    linear, found = torch.nn.Linear(70, 50, bias=False), []
    save_file({"a.0.b.weight": linear.weight.data}, path := tmp_path / "layer.safetensors")
    tensors = Tensors(str(path), list_tensors([path]))
    for natively in (True, False):
        monkeypatch.setattr(packing, "runs_natively", lambda _, answer=natively: answer)
        packed = packing.PackedLayers(
            "part", tensors, {"a.0.b": "a.0.b.weight"}, quant, torch.device("cpu")
        )
        layer = packed.stand_in("a.0.b", linear)
        packed.load(packing.LoadContext(_native.Pool(1), 2**30, lambda: None, id))
        found.append(layer(torch.eye(70)))
    torch.testing.assert_close(*found, rtol=1e-6, atol=0)


def test_files_that_an_editor_saved(twin, tmp_path):
    folder = shutil.copytree(twin("klein"), tmp_path / "edited")
    for path in [*folder.rglob("*.json"), *folder.rglob("*.jinja")]:
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert not differences(Model(folder).draw(), Model(twin("klein")).draw()).any()


def test_bad_requests_are_refused_before_any_weight_is_read(twin, tmp_path):
    def lora(name, shape, **more):
        path = save_lora(tmp_path / f"{name}.safetensors", {name: shape})
        rewrite(path, lambda tensors: tensors | more)
        return {"loras": [(path, 1)]}

    stray = {"transformer.nowhere.lora_A.weight": torch.ones(4, 4)}
    klein, sd = Model(twin("klein")), Model(twin("sd"))
    for model, options, words in [
        (klein, {"size": "100x64"}, "multiples of 8; the nearest is 96x64 or 104x64"),
        (klein, {"guidance": 4}, "distilled"),
        (klein, {"negative_prompt": "fog"}, "negative_prompt means nothing"),
        (klein, {"prompt": "é " * 512}, "reads 512"),
        (klein, lora("unet.conv_in", (4, 4)), "matches no layer"),
        (klein, lora("transformer.proj_out", (16, 64)), "layer is 16×128"),
        (klein, lora("proj_out", (16, 128), **stray), "that this model lacks: transformer.nowhere"),
        (klein, lora("x_embedder", (128, 16), dora_scale=torch.ones(1)), "dora_scale"),
        (klein, {"loras": [(tmp_path / "absent", 1)]}, "no safetensors file"),
        (sd, {"negative_prompt": "x" * 76}, "negative_prompt has 78 tokens"),
        (sd, {"negative_prompt": "fog", "guidance": 1}, "needs guidance above 1"),
        (sd, {"guidance": 0.5}, "above 1"),
        (sd, {"steps": 1000}, "cannot take 1000 steps"),
    ]:
        with pytest.raises(inferry.InferryError, match=words):
            model.prepare(**options)
    assert Model(twin("sd"), truncate=True).prepare("x" * 100)


def test_damaged_checkpoints_are_refused_by_name(twin, tmp_path):
    def edit(path, **changes):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    weights = "vae/diffusion_pytorch_model.safetensors"
    for at, (name, damage, words) in enumerate([
        (weights, lambda path: path.write_bytes(path.read_bytes()[:-1]), f"{weights} is truncated"),
        (weights, lambda path: path.rename(path.with_suffix(".bin")), "pickles are never loaded"),
        (weights, lambda path: rewrite(path, lambda x: dict([x.popitem()])), "vae of .* lacks"),
        ("text_encoder/model.safetensors", lambda path: path.unlink(), "safetensors is missing"),
        ("tokenizer/tokenizer.json", lambda path: path.unlink(), "tokenizer.json is missing"),
        ("unet/config.json", lambda path: edit(path, cross_attention_dim=8), "implies"),
        ("vae/config.json", lambda path: edit(path, _class_name="Other"), "holds a Other"),
        ("model_index.json", lambda path: edit(path, _class_name="Wan"), "is a Wan; supported"),
        ("model_index.json", lambda path: edit(path, scheduler=["os", "exit"]), "diffusers lacks"),
    ]):  # fmt: skip
        folder = shutil.copytree(twin("sd"), tmp_path / str(at))
        damage(folder / name)
        with pytest.raises(inferry.InferryError, match=words):
            Model(folder)
    with pytest.raises(inferry.UnsupportedModelError, match="holds a qwen3"):
        Model(twin("sd"), text_encoder=twin("klein"))


@pytest.mark.parametrize("saver", ["peft", "the transformer", "the pipeline"])
def test_loras_as_the_libraries_save_them(twin, tmp_path, saver):
    pipeline = load(twin("flux"))
    config = peft.LoraConfig(
        r=4,
        lora_alpha=32,
        alpha_pattern={r"single_transformer_blocks\..*\.to_v": 1},
        target_modules=["to_q", "to_v"],
        init_lora_weights=False,
    )
    if saver == "peft":
        peft.get_peft_model(pipeline.transformer, config).save_pretrained(tmp_path)
    else:
        pipeline.transformer.add_adapter(config)
    if saver == "the transformer":
        pipeline.transformer.save_lora_adapter(tmp_path)
    elif saver == "the pipeline":
        weights = peft.get_peft_model_state_dict(pipeline.transformer)
        pipeline.save_lora_weights(
            tmp_path, weights, transformer_lora_adapter_metadata=config.to_dict()
        )
    ours = Model(twin("flux")).draw(loras=[(tmp_path, 1)])
    assert differences(ours, draw(pipeline, **USUAL)).max() <= 2


def test_xlabs_names(twin, tmp_path):
    torch.manual_seed(0)
    tensors = {
        f"double_blocks.0.processor.{name}_lora{stream}.{role}.weight": torch.randn(shape) / 4
        for name, rows in {"qkv": 96, "proj": 32}.items()
        for stream in (1, 2)
        for role, shape in {"down": (4, 32), "up": (rows, 4)}.items()
    }
    save_file(tensors, path := tmp_path / "x.safetensors")
    (pipeline := load(twin("flux"))).load_lora_weights(tensors)
    assert (
        differences(Model(twin("flux")).draw(loras=[(path, 1)]), draw(pipeline, **USUAL)).max() <= 2
    )
