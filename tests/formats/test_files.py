"""Choosing among GGUF files, and refusing those that we cannot run."""

import shutil

import gguf
import numpy as np
import pytest

import inferry
from inferry.backends.choice import open_model
from inferry.checkpoints import hub_cache
from inferry.checkpoints.gguf.header import Header
from inferry.core.options import ModelOptions
from tests.support import gguf_blocks, gguf_files


def opened(source, **options):
    return open_model(ModelOptions(source=str(source), download=False, **options), id)[0]


def write(path, kind, shape, data=None, architecture="qwen3", **metadata):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        writer.add_string(key, value)
    data = gguf_blocks.random_rows(kind, shape, np.random.default_rng(0)) if data is None else data
    gguf_blocks.add_rows(writer, "token_embd.weight", kind, data, shape)
    gguf_files.finish(writer)
    return path


@pytest.mark.parametrize(("kind", "block"), [("Q2_0", 64), ("old Q2_0", 128)])
def test_type_42_is_told_by_its_size_and_not_its_name(tmp_path, kind, block):
    path = write(tmp_path / "model-PQ2_0-g64-g128.gguf", kind, (32, 256))
    assert Header(path).tensors["token_embd.weight"].type.block == block


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"kind": "Q2_0", "shape": (1, 128)}, "ambiguous"),
        ({"kind": 40, "shape": (1, 256), "data": np.zeros(144, np.uint8)}, "as NVFP4"),
        ({"kind": 77, "shape": (1, 256), "data": np.zeros(136, np.uint8)}, "type 77"),
        ({"kind": "Q1_0", "shape": (1, 128), "prism.hadamard.block": "128"}, "prism.hadamard"),
        ({"kind": "Q1_0", "shape": (1, 128), "qwen3.pooling_type": "3"}, "pooling_type"),
        ({"kind": "Q1_0", "shape": (1, 128), "architecture": "rwkv7"}, "'rwkv7'"),
    ],
)
def test_what_is_unsupported_is_named(tmp_path, arguments, words):
    with pytest.raises(inferry.UnsupportedModelError, match=words):
        opened(write(tmp_path / "model.gguf", **arguments))


def test_an_unknown_tokenizer_is_named(session, tmp_path):
    path, _ = gguf_files.save(
        tmp_path, "llama", "Q4_0", change=lambda w: w.add_tokenizer_pre("novel")
    )
    with pytest.raises(inferry.UnsupportedModelError, match="'novel'"):
        session.text(path).load()


def test_a_split_file_opens_by_any_part_or_its_folder_and_needs_them_all(tmp_path):
    first, _ = gguf_files.save(tmp_path, "llama", "Q4_0", split=8)
    parts = sorted(first.parent.iterdir())
    assert {len(opened(each).tensors) for each in [*parts, first.parent]} == {21}
    parts[1].unlink()
    with pytest.raises(inferry.CheckpointError, match=f"{parts[1].name} is missing"):
        opened(first)


def test_a_hub_name_picks_its_quantization(tmp_path, monkeypatch):
    path, _ = gguf_files.save(tmp_path, "llama", "Q4_0")
    monkeypatch.setattr(hub_cache.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = hub_cache.repository_folder("owner/m-GGUF")
    (snapshot := repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    for name in ("m-Q2_K_L", "m-Q2_K", "m.q4_k_m", "m-PQ2_0", "mmproj-Q8_0"):
        shutil.copy(path, snapshot / f"{name}.gguf")
    for suffix, name in {"": "m.q4_k_m", ":q2_k": "m-Q2_K", ":Q2_K_L": "m-Q2_K_L"}.items():
        assert opened(f"owner/m-GGUF{suffix}").file == f"{name}.gguf"
    for absent in ("Q8_0", "Q2_0", "K_M"):
        with pytest.raises(inferry.ModelNotFoundError, match=r"there are: m-PQ2_0\.gguf"):
            opened(f"owner/m-GGUF:{absent}")
    shutil.copy(path, snapshot / "other-Q2_K.gguf")
    with pytest.raises(inferry.InvalidRequestError, match=r"several.*m-Q2_K\.gguf, other-Q2_K"):
        opened("owner/m-GGUF:Q2_K")
    assert opened("owner/m-GGUF:other-Q2_K").file == "other-Q2_K.gguf"
    with pytest.raises(inferry.UnsupportedModelError, match="only the native backend"):
        opened("owner/m-GGUF", backend="torch")
