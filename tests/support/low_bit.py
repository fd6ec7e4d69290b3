"""Twins in MLX's, BitNet's and FP8's layouts."""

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


def save_mlx(folder, bits, group, dtype=torch.float16, overrides=None, mode="affine"):
    """Gives a Qwen3 in MLX's layout, and a float twin with the same values."""
    tensors, overrides = {}, overrides or {}

    def store(model):
        for name, weight in model.named_parameters():
            own = overrides.get(module := name.removesuffix(".weight"), {})
            if weight.dim() == 1 or own is False:
                tensors[name] = weight.clone()
                continue
            coding = own or {"bits": bits, "group_size": group, "mode": mode}
            stored, values = mlx_layer(
                module,
                weight,
                coding["bits"],
                coding["group_size"],
                dtype,
                coding.get("mode", "affine"),
            )
            tensors.update(stored)
            weight.copy_(values)

    fields = gguf_files.SHAPE | {"initializer_range": 0.05}
    twin = twins.save(folder / "twin", "qwen3", edit=store, **fields)
    packed = twins.save(folder / "mlx", "qwen3", **fields)
    safetensors.torch.save_file(tensors, packed / "model.safetensors", {"format": "mlx"})
    configure(packed, quantization={"bits": bits, "group_size": group, "mode": mode} | overrides)
    return packed, twin


def save_bitnet(folder, linear_class):
    """Packed by transformers' own function."""
    twins.save(folder, "bitnet", **gguf_files.SHAPE | {"initializer_range": 0.05})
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


def save_fp8(folder, block):
    """A Qwen3 as Qwen publishes it; or, with no block, in Ministral 3's layout."""
    twins.save(folder, "qwen3", **gguf_files.SHAPE | {"initializer_range": 0.05})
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
