"""A file is known by its first bytes, whatever its name and whatever links lead to it."""

import gzip
import io
import os
import pickle
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch

import inferry
from inferry.backends.choice import open_model
from inferry.checkpoints.onnx_file import OnnxFile
from inferry.checkpoints.readers import open_tensors
from inferry.core.options import ModelOptions, locate
from tests.support import encoders


def opened(source):
    return open_model(ModelOptions.of(source, {}), id)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


@pytest.mark.parametrize("name", ["sha256-" + "ab" * 32, "MODEL.GGUF", "m.bin", "m.onnx", "mmproj"])
def test_a_gguf_file_opens_under_any_name(tmp_path, q4, name):
    (tmp_path / name).write_bytes(q4)
    for path in (tmp_path / name, link(tmp_path / "links" / "current", tmp_path / name)):
        assert len(opened(path)[0].tensors) == 21


def test_links_into_the_hub_cache_run(hub, parts, session, tmp_path):
    hub.publish("o/m", parts)
    first = opened("o/m")[0].path
    assert first.resolve().parent.name == "blobs"
    second = first.with_name(list(parts)[1])
    paths = [second, link(tmp_path / "mine.gguf", second), link(tmp_path / "folder", first.parent)]
    assert [opened(path)[0].path for path in paths] == [first] * 3
    assert np.array_equal(*(session.text(each).logits([5, 6, 7]) for each in ("o/m", paths[1])))


def test_parts_that_lie_on_several_disks_open_by_their_links(tmp_path, parts):
    for disk, (name, data) in enumerate(parts.items()):
        (tmp_path / str(disk)).mkdir()
        (tmp_path / str(disk) / name).write_bytes(data)
        last = link(tmp_path / "links" / name, tmp_path / str(disk) / name)
    assert len(opened(last)[0].tensors) == 21


def test_a_link_to_a_named_file_stands_for_that_file(tmp_path):
    (tmp_path / "v1.gguf").touch()
    assert locate(link(tmp_path / "now.gguf", tmp_path / "v1.gguf")) == locate(tmp_path / "v1.gguf")


def test_an_onnx_file_opens_by_a_link_beside_its_configuration_or_by_its_bytes(hub, tmp_path):
    folder = encoders.save(tmp_path / "bert")
    encoders.export(folder)
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".safetensors"]
    hub.publish("o/m", {path.relative_to(folder).as_posix(): path.read_bytes() for path in files})
    path = opened("o/m")[0].folder / "onnx/model.onnx"
    checkpoint, choice = opened(link(tmp_path / "mine", path))
    assert (choice.backend, checkpoint.config["model_type"]) == ("onnx", "bert")
    assert opened(path.resolve())[1].backend == "onnx"


def saved_by_torch():
    file = io.BytesIO()
    torch.save({"weight": torch.zeros(2)}, file)
    return file.getvalue()


OTHER_KINDS = {
    "a web page": b"\xef\xbb\xbf\r\n<!DOCTYPE html>\n<html>Sign in</html>",
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\n",
    "JSON text": b'{"error":"Invalid username or password."}',
    "plain text": b"Entry not found",
    "a pickle": saved_by_torch(),
    "a pickle,": pickle.dumps({}),
    "an archive": gzip.compress(b"GGUF"),
    "a GGML file": b"tjgg\x03\0\0\0",
    "UTF-16 text": "GGUF\3".encode("utf-16"),
    "blank at its start": bytes(1000),
    "a safetensors file": safetensors.numpy.save({"weight": np.zeros(2)}),
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_an_error_says_what_a_file_is(tmp_path, tiny, kind):
    for name in ("gguf/m.gguf", "onnx/m.onnx", "blob"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(OTHER_KINDS[kind])
        with pytest.raises(inferry.InferryError, match=f"{name} is {kind}"):
            opened(tmp_path / name)
    with pytest.raises(inferry.CheckpointError, match=f"m.gguf is {kind}"):
        opened(tmp_path / "gguf")
    with pytest.raises(inferry.CheckpointError, match=f"m.onnx is {kind}"):
        OnnxFile(opened(tmp_path / "onnx")[0], ModelOptions(source=""))
    if kind != "a safetensors file":
        folder = shutil.copytree(tiny, tmp_path / "model")
        (folder / "model.safetensors").write_bytes(OTHER_KINDS[kind])
        with pytest.raises(inferry.CheckpointError, match=f"model.safetensors is {kind}"):
            open_tensors(opened(folder)[0])


def test_what_cannot_be_read_is_named(tmp_path):
    with pytest.raises(inferry.ModelNotFoundError, match=r"m\.gguf, only a link to .*blob"):
        opened(link(tmp_path / "m.gguf", tmp_path / "blob"))
    with pytest.raises(inferry.ModelNotFoundError, match=r"loop\.gguf"):
        opened(link(tmp_path / "loop.gguf", tmp_path / "loop.gguf"))
    os.mkfifo(tmp_path / "pipe.gguf")
    with pytest.raises(inferry.UnsupportedModelError, match="no regular"):
        opened(tmp_path / "pipe.gguf")
