"""Twins in the layouts of MLX, BitNet, gpt-oss and FP8."""

import json

import numpy as np
import safetensors.torch
import torch
import transformers

from tests.support import gguf_files, twins


def configure(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def mlx_layer(module, weight, bits, group, dtype, mode="affine"):
    """Its tensors by name, and its values: by MLX, but for 1 bit, which only a fork of MLX has."""
    names = [f"{module}.{part}" for part in ("weight", "scales", "biases")]
    if bits == 1:
        scales = weight.abs().reshape(len(weight), -1, group).mean(2).to(dtype)
        words = np.packbits((weight > 0).numpy(), axis=1, bitorder="little").view(np.uint32)
        values = (2.0 * (weight > 0) - 1) * scales.float().repeat_interleave(group, 1)
        return dict(zip(names, [torch.tensor(words), 2 * scales, -scales], strict=True)), values
    import mlx.core as mx

    coding = {"group_size": group, "bits": bits, "mode": mode}
    words, *factors = mx.quantize(mx.array(weight.numpy()), **coding)
    stored = [torch.tensor(np.array(each)) for each in factors]
    if mode == "affine":
        stored = [each.to(dtype) for each in stored]
        factors = [mx.array(each.float().numpy()) for each in stored]
    values = mx.dequantize(words, *factors, **coding).astype(mx.float32)
    tensors = dict(zip(names, [torch.tensor(np.array(words)), *stored], strict=False))
    return tensors, torch.tensor(np.array(values))


def save_twin(folder, model_type, **options):
    fields = gguf_files.SHAPE | {"initializer_range": 0.05}
    if (
        model_type == "qwen3_moe"
    ):  # A token takes every expert, so that no rounding changes a choice.
        fields |= {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
    return twins.save(folder, model_type, **fields, **options)


def mlx_modules(name, weight):
    """MLX's names for a weight, with views of it. It stacks experts, but fuses no projections."""
    block, _, last = name.rpartition(".experts.")
    if last == "gate_up_proj":
        gate, up = weight.chunk(2, dim=1)
        return {f"{block}.switch_mlp.gate_proj": gate, f"{block}.switch_mlp.up_proj": up}
    return {f"{block}.switch_mlp.{last}" if block else name.removesuffix(".weight"): weight}


def save_mlx(
    folder, bits, group, dtype=torch.float16, overrides=None, mode="affine", model_type="qwen3"
):
    """Gives a model in MLX's layout, and a float twin with the same values."""
    tensors, overrides = {}, overrides or {}
    settings = {"bits": bits, "group_size": group, "mode": mode}

    def store(model):
        for name, parameter in model.named_parameters():
            for module, weight in mlx_modules(name, parameter).items():
                own = overrides.get(module, settings)
                if weight.dim() == 1 or own is False:
                    tensors[name] = weight.clone()
                    continue
                coding = (own["bits"], own["group_size"], dtype, own.get("mode", "affine"))
                stored, values = mlx_layer(module, weight.contiguous(), *coding)
                tensors.update(stored)
                weight.copy_(values)

    twin = save_twin(folder / "twin", model_type, edit=store)
    packed = save_twin(folder / "mlx", model_type)
    safetensors.torch.save_file(tensors, packed / "model.safetensors", {"format": "mlx"})
    configure(packed, quantization=settings | overrides)
    return packed, twin


def save_bitnet(folder, linear_class):
    """Packed by transformers' own function."""
    save_twin(folder, "bitnet")
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    for name, weight in list(tensors.items()):
        if name.endswith("_proj.weight"):
            scale = weight.abs().mean().reshape(1)
            tensors[name] = transformers.integrations.pack_weights(
                (weight / scale).round().clamp(-1, 1)
            )
            tensors[f"{name}_scale"] = 1 / scale if linear_class == "bitlinear" else scale
    safetensors.torch.save_file({k: v.clone() for k, v in tensors.items()}, path, {"format": "pt"})
    settings = {"linear_class": linear_class, "quantization_mode": "offline"}
    configure(folder, quantization_config={"quant_method": "bitnet"} | settings)
    return folder


def save_mxfp4(folder):
    """A gpt-oss whose experts are random MXFP4 blocks."""
    family = gguf_files.family_of("gpt_oss")
    family.save(folder, **gguf_files.SHAPE | family.wide_fields | {"intermediate_size": 96})
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = tensors.pop(name).shape
        shape = (experts, rows, columns // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 123, shape, dtype=torch.uint8)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    configure(folder, quantization_config={"quant_method": "mxfp4"})
    return folder


def fp8_layer(weight, block):
    """Its codes and its scales: one for each block, or with no block, one for each matrix."""
    if block is None:
        scales = weight.abs().amax((-2, -1), keepdim=True) / 448
        return (weight / scales).to(torch.float8_e4m3fn), scales.squeeze((-2, -1))
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    return (weight / spread(scales, block, weight.shape)).to(torch.float8_e4m3fn), scales


def spread(scales, block, shape):
    wide = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return wide[..., : shape[-2], : shape[-1]]


def save_fp8(folder, block, model_type="qwen3"):
    """In Qwen's layout; or, with no block, in Ministral 3's."""
    save_twin(folder, model_type)
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    for name, weight in list(tensors.items()):
        if name.endswith("_proj.weight"):
            tensors[name], tensors[f"{name}_scale_inv"] = fp8_layer(weight, block)
            if block is None:
                tensors[name.replace("weight", "activation_scale")] = torch.tensor(0.02)
    safetensors.torch.save_file({k: v.clone() for k, v in tensors.items()}, path, {"format": "pt"})
    settings = {"weight_block_size": block, "activation_scheme": "dynamic" if block else "static"}
    configure(folder, quantization_config={"quant_method": "fp8"} | settings)
    return folder


def relative_error(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)
