"""A truncated or inconsistent file of each type gets an error that names the file."""

import numpy as np
import pytest
import torch

import inferry
from tests.formats.test_values import opened, save, save_gguf
from tests.support import gguf_blocks, low_bit

SHAPE = (32, 512)


def read_all(source):
    tensors = opened(source)
    for name, tensor in tensors.stored.items():
        tensors.read(name, 0, tensor.shape[0])


@pytest.mark.parametrize("kind", gguf_blocks.TYPES)
def test_gguf(tmp_path, kind):
    data = gguf_blocks.random_rows(kind, SHAPE, np.random.default_rng(0))
    path = save_gguf(tmp_path, kind, data, SHAPE)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(inferry.CheckpointError, match=r"one\.gguf is truncated or damaged"):
        read_all(path)
    for shape in [(33, 512), (64, 240)]:  # Too many rows; and rows that end inside a block.
        with pytest.raises(inferry.CheckpointError, match=r"one\.gguf is truncated or damaged"):
            read_all(save_gguf(tmp_path, kind, data, shape))
    data[-1] = 255  # In every type, this makes a scale that is no number.
    with pytest.raises(inferry.CheckpointError, match=r"one\.gguf is damaged: token_embd"):
        read_all(save_gguf(tmp_path, kind, data, SHAPE))


def layer(kind):
    """A stack's tensors, its configuration, and the name of its scales."""
    weight = torch.randn(2, 32, 128, generator=torch.Generator().manual_seed(0))
    if kind == "FP8":
        codes, scales = low_bit.fp8_layer(weight, [16, 32])
        settings = {"quant_method": "fp8", "weight_block_size": [16, 32]}
        return {"a": codes, "a_scale_inv": scales}, settings, "a_scale_inv"
    if kind == "MXFP4":
        scales = torch.full((2, 32, 4), 127, dtype=torch.uint8)
        stored = {"a_blocks": torch.ones(2, 32, 4, 16, dtype=torch.uint8), "a_scales": scales}
        return stored, {"quant_method": "mxfp4"}, "a_scales"
    bits, mode = (4, "mxfp4") if kind == "MLX MXFP4" else (3, "affine")
    stored, _ = low_bit.mlx_layer("a", weight, bits, 32, torch.half, mode)
    return stored, {"bits": bits, "group_size": 32, "mode": mode}, "a.scales"


DAMAGES = {
    "absent": lambda scales: None,
    "short": lambda scales: scales[..., 1:],
    "of fewer experts": lambda scales: scales[1:],
    "transposed": lambda scales: scales.transpose(1, 2),
    "flat": lambda scales: scales.flatten(),
    "of another type": lambda scales: scales.to(torch.int16),
    "no numbers": lambda scales: scales * torch.nan if scales.is_floating_point() else scales | 255,
}


@pytest.mark.parametrize("kind", ["FP8", "MXFP4", "MLX MXFP4", "MLX 3-bit"])
def test_safetensors(tmp_path, kind):
    stored, settings, name = layer(kind)
    read_all(save(tmp_path, stored, quantization_config=settings))
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(inferry.CheckpointError, match=r"model\.safetensors is truncated"):
        read_all(tmp_path)
    for damage in DAMAGES.values():
        damaged = stored | {name: damage(stored[name])}
        kept = {key: each.contiguous() for key, each in damaged.items() if each is not None}
        with pytest.raises(inferry.InferryError, match=r"model\.safetensors .*\ba\b"):
            read_all(save(tmp_path, kept, quantization_config=settings))


def test_a_file_that_is_cut_after_it_was_opened(tmp_path):
    stored, settings, _ = layer("MXFP4")
    tensors = opened(save(tmp_path, stored, quantization_config=settings))
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(inferry.CheckpointError, match=r"model\.safetensors changed"):
        tensors.read("a", 0, 2)


def test_an_mlx_width_that_we_lack_is_named(tmp_path):
    stored, settings, _ = layer("MLX MXFP4")
    with pytest.raises(inferry.UnsupportedModelError, match="mxfp4 mode, with 7 bits"):
        opened(save(tmp_path, stored, quantization=settings | {"bits": 7}))
