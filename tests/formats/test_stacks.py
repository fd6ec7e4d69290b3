"""Views of stacked and fused tensors give the values that slicing the whole array gives."""

import gguf
import numpy as np
import pytest
import safetensors.numpy

import inferry
from inferry.checkpoints import hub
from inferry.checkpoints.readers import open_tensors
from inferry.checkpoints.safetensors_files import list_tensors
from inferry.checkpoints.tensors import Tensors, stack
from tests.support import gguf_blocks, gguf_files

SHAPE = (3, 10, 256)


def assert_same(tensor, expected):
    """Whole, and in ranges that begin and end inside an expert."""
    assert tensor.shape == expected.shape
    tensors, count = Tensors("test", {"a": tensor}), len(expected)
    for start, stop in [(0, count), (1, count), (count // 3, count - 1), (count - 1, count)]:
        found = tensors.read("a", start, stop)
        assert np.array_equal(found.reshape(-1, *expected.shape[1:]), expected[start:stop])


def stored_stack(folder, kind):
    rng = np.random.default_rng(0)
    if kind == "safetensors":
        values = rng.normal(size=SHAPE).astype(np.float16)
        safetensors.numpy.save_file({"a": values}, path := folder / "a.safetensors")
        return list_tensors([path])["a"], values
    data = gguf_blocks.random_rows(kind, (SHAPE[0] * SHAPE[1], SHAPE[2]), rng)
    writer = gguf.GGUFWriter(path := folder / "a.gguf", "qwen3")
    gguf_blocks.add_rows(writer, "a", kind, data, SHAPE)
    gguf_files.finish(writer)
    tensors = open_tensors(hub.look_inside(hub.open_folder(str(path))))
    return tensors.stored["a"], gguf_blocks.decode(kind, data).reshape(SHAPE)


@pytest.mark.parametrize("kind", ["safetensors", "BF16", "Q4_K"])
def test_views(tmp_path, kind):
    tensor, values = stored_stack(tmp_path, kind)
    matrix = values.reshape(30, 256)
    assert_same(tensor, values)
    assert_same(tensor.as_matrix(), matrix)
    assert_same(tensor.as_matrix().rows(7, 22), matrix[7:22])
    assert_same(tensor.as_matrix().reordered(lambda rows: 29 - rows), matrix[::-1])
    assert_same(tensor.reordered(lambda rows: 2 - rows).as_matrix(), values[::-1].reshape(30, -1))
    assert_same(tensor.rows_of_each(5, 10), values[:, 5:])
    assert_same(tensor.rows_of_each(1, 10, 2).as_matrix(), matrix[1::2])
    assert_same(stack(tensor.unstacked()[::-1]).as_stack(3), values[::-1])


def test_views_of_floats(tmp_path):
    tensor, values = stored_stack(tmp_path, "safetensors")
    transposed = tensor.transposed_experts()
    assert_same(transposed.as_matrix(), values.transpose(0, 2, 1).reshape(-1, 10))
    assert_same(tensor.mapped(np.negative).as_matrix(), -values.reshape(30, 256))
    biases = tensor.unstacked()[1]
    assert_same(biases.as_vector(), values[1].reshape(-1))
    assert_same(biases.rows_of_each(0, 256, 2).as_vector(), values[1, :, ::2].reshape(-1))


def test_a_view_reads_only_its_own_rows(tmp_path):
    matrix, asked = stored_stack(tmp_path, "Q4_K")[0].as_matrix(), []

    def read(start, stop):
        asked.append((start, stop))
        return matrix.read(start, stop)

    matrix._replace(read=read).as_stack(3).rows_of_each(5, 10).as_matrix().read(3, 7)
    assert asked == [(8, 10), (15, 17)]


def test_views_that_do_not_fit_name_the_file(tmp_path):
    tensor, _ = stored_stack(tmp_path, "Q4_K")
    matrix = tensor.as_matrix()
    for view in (
        matrix.as_matrix,
        matrix.as_vector,
        tensor.transposed_experts,
        lambda: matrix.as_stack(4),
        lambda: matrix.rows(20, 31),
        lambda: stack([matrix, tensor]),
    ):
        with pytest.raises(inferry.CheckpointError, match=r"a\.gguf has"):
            view()
    with pytest.raises(inferry.UnsupportedModelError, match="Q4_K and Q8_0"):
        stack([matrix, stored_stack(tmp_path, "Q8_0")[0].as_matrix()])


def test_a_change_to_any_experts_shard_changes_the_fingerprint(tmp_path):
    paths = [tmp_path / f"{index}.safetensors" for index in range(2)]
    for path in paths:
        safetensors.numpy.save_file({path.stem: np.ones((2, 2), np.float32)}, path)
    tensors = Tensors("test", {"a": stack(list(list_tensors(paths).values()))})
    before = tensors.fingerprint()
    safetensors.numpy.save_file({"1": np.ones((3, 2), np.float32)}, paths[1])
    assert tensors.fingerprint() != before
