"""Every format gives exactly an independent decoder's values, from the file and once packed."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from inferry import _native
from inferry.backends.native.graph import Graph
from inferry.backends.native.loading import load_packed
from inferry.backends.native.panels import padded
from inferry.backends.native.precision import PRECISIONS
from inferry.backends.native.weights import Layout
from inferry.checkpoints import hub
from inferry.checkpoints.readers import open_tensors
from inferry.checkpoints.tensors import Tensors
from inferry.core.options import AS_STORED
from tests.support import gguf_blocks, gguf_files, low_bit


def opened(source):
    return open_tensors(hub.look_inside(hub.open_folder(str(source))))


def save(folder, tensors, **config):
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_gguf(folder, kind, data, shape):
    writer = gguf.GGUFWriter(path := folder / "one.gguf", "qwen3")
    writer.add_key_length(64)
    gguf_blocks.add_rows(writer, "token_embd.weight", kind, data, shape)
    gguf_files.finish(writer)
    return path


def assert_values(tensors, module, expected):
    """An embedding look-up reads the kernels' own copy. Gives the bits that a weight takes."""
    rows, columns = expected.shape
    assert np.array_equal(tensors.read(f"{module}.weight", 3, rows), expected[3:])
    graph, pool = Graph(tensors, PRECISIONS[AS_STORED]), _native.Pool(1)
    graph.embed(module, rows, columns)
    packed = load_packed(Layout(graph.weights.all), tensors, "test", pool, 2**30, id)
    for isa in _native.instruction_sets():
        out = np.empty((rows, padded(columns)), np.float32)
        graph.compile(isa, packed).run(pool, {0: out}, [(range(rows), 0, [], [])])
        assert np.array_equal(out, expected), isa
    return 8 * packed.layout.size / (padded(rows) * columns)


def assert_stack(tensors, name, expected):
    assert tensors.stored[name].shape == expected.shape
    assert np.array_equal(tensors.read(name, 1, 3), expected[1:3].reshape(2, -1))
    matrix = Tensors("test", {"a.weight": tensors.stored[name].as_matrix()})
    assert_values(matrix, "a", expected.reshape(-1, expected.shape[2]))


def documented_bits(kind):
    """In the file, and in memory."""
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text("utf-8")
    row = re.search(rf"^\| (?:[^|]*, )?{kind}(?:, [^|]*)? \| ([\d.]+) \| ([\d.]+) \|", page, re.M)
    return [pytest.approx(float(each), abs=0.0051) for each in row.groups()]


@pytest.mark.parametrize("kind", [*gguf_blocks.FLOATS, *gguf_blocks.TYPES])
def test_gguf(tmp_path, kind):
    data = gguf_blocks.random_rows(kind, shape := (96, 768), np.random.default_rng(0))
    tensors = opened(save_gguf(tmp_path, kind, data, shape))
    in_memory = assert_values(tensors, "token_embd", gguf_blocks.decode(kind, data))
    in_file = 8 * data.size / (96 * 768)
    assert [in_file, in_memory] == documented_bits(kind.replace("old ", "P"))


@pytest.mark.parametrize("kind", [kind for kind in gguf_blocks.TYPES if kind.startswith("IQ")])
def test_every_entry_of_a_grid_and_the_smallest_scales(tmp_path, kind):
    """Among 32,768 random entries, each of a grid's 2,048 occurs."""
    rng, (_, weights, size, _) = np.random.default_rng(0), gguf_blocks.TYPES[kind]
    blocks = rng.integers(0, 256, (1024, size), np.uint8)
    gguf_blocks.set_scales(kind, blocks, 2 ** rng.uniform(-24, 15, (1024, 1)))
    tensors = opened(save_gguf(tmp_path, kind, blocks, (1024, weights)))
    found = tensors.read("token_embd.weight", 0, 1024)
    assert np.array_equal(found, gguf_blocks.decode(kind, blocks))


def test_every_exponent_of_mxfp4(tmp_path):
    blocks = np.full((255, 17), 0x91, np.uint8)
    blocks[:, 0] = range(255)
    tensors = opened(save_gguf(tmp_path, "MXFP4", blocks, (255, 32)))
    found = tensors.read("token_embd.weight", 0, 255)
    assert np.array_equal(found, gguf_blocks.decode("MXFP4", blocks))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("bits", "group"), [(1, 128), (2, 128), (2, 32), (3, 64), (4, 64), (5, 32), (6, 128), (8, 32)]
)
def test_mlx(tmp_path, bits, group, dtype):
    torch.manual_seed(0)
    stored, values = low_bit.mlx_layer("a", torch.randn(70, 256), bits, group, dtype)
    save(tmp_path, stored, quantization={"bits": bits, "group_size": group})
    assert_values(opened(tmp_path), "a", values.numpy())


@pytest.mark.parametrize(
    ("bits", "group", "mode"), [(3, 32, "affine"), (4, 64, "affine"), (4, 32, "mxfp4")]
)
def test_mlxs_experts_in_a_multimodal_checkpoint(tmp_path, bits, group, mode):
    torch.manual_seed(0)
    module = "language_model.model.layers.0.mlp.switch_mlp.up_proj"
    stored, values = low_bit.mlx_layer(
        module, torch.randn(3, 20, 128), bits, group, torch.half, mode
    )
    own = {"bits": bits, "group_size": group, "mode": mode}
    save(tmp_path, stored, quantization={"bits": 8, "group_size": 128, module: own})
    assert_stack(opened(tmp_path), f"{module}.weight", values.numpy())


def test_gpt_oss_mxfp4(tmp_path):
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 20, 4, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (3, 20, 4), dtype=torch.uint8)
    stored = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    tensors = opened(save(tmp_path, stored, quantization_config={"quant_method": "mxfp4"}))
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    assert list(tensors.stored) == ["experts.down_proj"]
    assert_stack(tensors, "experts.down_proj", expected.numpy())


@pytest.mark.parametrize("block", [None, [16, 32]])
@pytest.mark.parametrize("shape", [(48, 64), (40, 70), (3, 40, 70)])
def test_fp8(tmp_path, shape, block):
    """The last blocks of a matrix may be partial."""
    torch.manual_seed(0)
    codes, scales = low_bit.fp8_layer(torch.randn(shape), block)
    stored = {"a": codes, "a_scale_inv": scales, "a_activation_scale": torch.tensor(3.0)}
    settings = {"quant_method": "fp8", "weight_block_size": block}
    tensors = opened(save(tmp_path, stored, text_config={"quantization_config": settings}))
    factors = low_bit.spread(scales, block, shape) if block else scales[..., None, None]
    expected = (codes.float() * factors).numpy().reshape(shape[0], -1)
    assert list(tensors.stored) == ["a"]
    assert np.array_equal(tensors.read("a", 1, shape[0]), expected[1:])


def test_bitnet(tmp_path):
    folder = low_bit.save_bitnet(tmp_path, "autobitlinear")
    stored, module = (
        safetensors.torch.load_file(folder / "model.safetensors"),
        "model.layers.1.mlp.up_proj",
    )
    with torch.compiler.set_stance("force_eager"):
        levels = transformers.integrations.unpack_weights(stored[f"{module}.weight"], torch.float32)
    assert_values(opened(folder), module, (levels * stored[f"{module}.weight_scale"]).numpy())
