"""GGUF's block types, beside llama.cpp's own decoders, quantizer and kernels."""

import subprocess
import sys

import gguf
import numpy as np
import pytest

from benchmarks.peer import Peer
from inferry.checkpoints.gguf.header import Header
from tests.formats.test_values import opened
from tests.peer.test_families import FOLDER, our_logprobs, their_logprobs
from tests.support import gguf_blocks, gguf_files

ONLY_IN_PRISMS_FORK = ("old Q2_0", "PQ2_0", "PTQ1_0")
WITH_LEVELS = [kind for kind in gguf_blocks.TYPES if kind.startswith(("IQ", "MX"))]
DECODE = """import sys, gguf, numpy
stored = numpy.load(sys.argv[1])
values = {kind: gguf.dequantize(stored[kind], gguf.GGMLQuantizationType[kind]) for kind in stored}
numpy.savez(sys.argv[2], **values)"""


def test_its_own_gguf_package_decodes_as_our_reference_does(tmp_path):
    rng = np.random.default_rng(0)
    kinds = [kind for kind in gguf_blocks.TYPES if kind not in ONLY_IN_PRISMS_FORK]
    stored = {kind: gguf_blocks.random_rows(kind, (512, 512), rng) for kind in kinds}
    paths = [tmp_path / "blocks.npz", tmp_path / "values.npz"]
    np.savez(paths[0], **stored)
    subprocess.run([sys.executable, "-c", DECODE, *paths], cwd=FOLDER / "gguf-py", check=True)
    with np.load(paths[1]) as values:
        for kind, data in stored.items():
            assert np.array_equal(values[kind], gguf_blocks.decode(kind, data)), kind


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A twin in float32, and the importance matrix that the lowest types need."""
    path, _ = gguf_files.save(folder := tmp_path_factory.mktemp("twin"), "llama", "F32")
    writer = gguf.GGUFWriter(importance := folder / "imatrix.gguf", "imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, tensor in Header(path).tensors.items():
        if len(tensor.shape) == 2:
            writer.add_tensor(f"{name}.in_sum2", np.ones((1, tensor.shape[1]), np.float32))
            writer.add_tensor(f"{name}.counts", np.ones((1, 1), np.float32))
    gguf_files.finish(writer)
    return path, importance


@pytest.mark.parametrize("kind", WITH_LEVELS)
def test_logprobs_are_as_near_the_exact_ones_as_its_own(session, plain, tmp_path, kind):
    """Each engine rounds the activations in its own way, so both are held to the file's floats."""
    peer, (path, importance) = Peer(FOLDER, "build", ""), plain
    quantized, widened = tmp_path / "small.gguf", tmp_path / "wide.gguf"
    options = ["--imatrix", importance, "--tensor-type", f"blk={kind.lower()}"]
    peer.run("llama-quantize", *options, path, quantized, "Q8_0", 1)
    peer.run("llama-quantize", "--allow-requantize", quantized, widened, "F32", 1)
    small, wide = (opened(each) for each in (quantized, widened))
    assert small.quantized_types() == [kind, "Q8_0"]
    for name, tensor in small.stored.items():
        rows = tensor.shape[0]
        assert np.array_equal(small.read(name, 0, rows), wide.read(name, 0, rows)), name
    exact = their_logprobs(peer, widened)
    ours = np.std(our_logprobs(session, quantized) - exact)
    theirs = np.std(their_logprobs(peer, quantized) - exact)
    print(f"{kind}: an error of {ours:.4f} against {theirs:.4f}")
    assert ours < 1.25 * theirs
