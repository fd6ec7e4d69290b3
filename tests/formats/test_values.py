"""Every format gives exactly an independent decoder's values, from the file and once packed."""

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from inferry import _native
from inferry.backends.native.graph import Graph
from inferry.backends.native.loading import load_packed
from inferry.backends.native.panels import padded
from inferry.backends.native.precision import PRECISIONS
from inferry.backends.native.weights import Layout
from inferry.checkpoints import hub
from inferry.checkpoints.readers import open_tensors
from inferry.core.options import AS_STORED
from tests.support import gguf_blocks, gguf_files, low_bit


def assert_values(source, module, expected):
    """An embedding look-up reads the kernels' own copy."""
    tensors = open_tensors(hub.look_inside(hub.open_folder(str(source))))
    rows, columns = expected.shape
    assert np.array_equal(tensors.read(f"{module}.weight", 3, rows), expected[3:])
    graph, pool = Graph(tensors, PRECISIONS[AS_STORED]), _native.Pool(1)
    graph.embed(module, rows, columns)
    packed = load_packed(layout := Layout(graph.weights.all), tensors, "test", pool, 2**30, id)
    for isa in _native.instruction_sets():
        out = np.empty((rows, padded(columns)), np.float32)
        graph.compile(isa, layout, packed).run(pool, {0: out}, [(range(rows), 0, [], [])])
        assert np.array_equal(out, expected), isa
    return layout.size


@pytest.mark.parametrize("kind", [*gguf_blocks.FLOATS, *gguf_blocks.TYPES])
def test_gguf(tmp_path, kind):
    data = gguf_blocks.random_rows(kind, shape := (96, 768), np.random.default_rng(0))
    writer = gguf.GGUFWriter(path := tmp_path / "one.gguf", "qwen3")
    writer.add_key_length(64)
    gguf_blocks.add_rows(writer, "token_embd.weight", kind, data, shape)
    gguf_files.finish(writer)
    size = assert_values(path, "token_embd", gguf_blocks.decode(kind, data))
    assert size <= data.size * (1.35 if kind in ("TQ1_0", "Q3_K") else 1.15)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("bits", "group"), [(1, 128), (2, 128), (2, 32), (4, 64), (8, 32)])
def test_mlx(tmp_path, bits, group, dtype):
    torch.manual_seed(0)
    *parts, values = low_bit.mlx_layer(torch.randn(70, 256), bits, group, dtype)
    tensors = dict(zip(["a.weight", "a.scales", "a.biases"], parts, strict=True))
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    low_bit.configure(tmp_path, quantization={"bits": bits, "group_size": group})
    assert_values(tmp_path, "a", values.numpy())


def test_bitnet(tmp_path):
    folder = low_bit.save_bitnet(tmp_path, "autobitlinear")
    stored, module = (
        safetensors.torch.load_file(folder / "model.safetensors"),
        "model.layers.1.mlp.up_proj",
    )
    with torch.compiler.set_stance("force_eager"):
        levels = transformers.integrations.unpack_weights(stored[f"{module}.weight"], torch.float32)
    assert_values(folder, module, (levels * stored[f"{module}.weight_scale"]).numpy())
