"""Twins in MLX's and BitNet's layouts."""

import json

import numpy as np
import safetensors.torch
import torch
import transformers

from tests.support import gguf_files, twins


def configure(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def mlx_layer(weight, bits, group, dtype):
    """Its three tensors and its values: by MLX, but for 1 bit, which only a fork of MLX has."""
    if bits == 1:
        scales = weight.abs().reshape(len(weight), -1, group).mean(2).to(dtype)
        words = np.packbits((weight > 0).numpy(), axis=1, bitorder="little").view(np.uint32)
        values = (2.0 * (weight > 0) - 1) * scales.float().repeat_interleave(group, 1)
        return torch.tensor(words), 2 * scales, -scales, values
    import mlx.core as mx

    words, *factors = mx.quantize(mx.array(weight.numpy()), group, bits)
    factors = [torch.tensor(np.array(each)).to(dtype) for each in factors]
    wide = (mx.array(each.float().numpy()) for each in factors)
    values = mx.dequantize(words, *wide, group, bits)
    return torch.tensor(np.array(words)), *factors, torch.tensor(np.array(values))


def save_mlx(folder, bits, group, dtype=torch.float16, overrides=None):
    """Gives a Qwen3 in MLX's layout, and a float twin with the same values."""
    tensors, overrides = {}, overrides or {}

    def store(model):
        for name, weight in model.named_parameters():
            own = overrides.get(module := name.removesuffix(".weight"), {})
            if weight.dim() == 1 or own is False:
                tensors[name] = weight.clone()
                continue
            *parts, values = mlx_layer(
                weight, own.get("bits", bits), own.get("group_size", group), dtype
            )
            tensors.update(zip([name, f"{module}.scales", f"{module}.biases"], parts, strict=True))
            weight.copy_(values)

    fields = gguf_files.SHAPE | {"initializer_range": 0.05}
    twin = twins.save(folder / "twin", "qwen3", edit=store, **fields)
    packed = twins.save(folder / "mlx", "qwen3", **fields)
    safetensors.torch.save_file(tensors, packed / "model.safetensors", {"format": "mlx"})
    configure(packed, quantization={"bits": bits, "group_size": group} | overrides)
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


def relative_error(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)
