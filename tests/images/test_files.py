"""Which of a repository's files are fetched, and what a base install says."""

import shutil

import pytest

import inferry
from inferry.backends import extras
from inferry.backends.choice import open_model, weight_files
from inferry.checkpoints import hub_cache
from inferry.checkpoints.folder import Checkpoint
from inferry.core.options import ModelOptions


def files_of(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_a_download_takes_only_what_is_used(twin, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_cache, "cache_root", lambda: tmp_path)
    repository, used = hub_cache.repository_folder("owner/model"), files_of(twin("sdxl"))
    snapshot = Checkpoint("owner/model", repository / "snapshots" / "1")
    unused = {
        "whole.safetensors",
        "unet/model.onnx",
        "unet/diffusion_pytorch_model.fp16.safetensors",
    }
    snapshot.listing = used | unused | {"vae/diffusion_pytorch_model.bin", "vae_1_0/config.json"}
    options = ModelOptions(source="owner/model", download=False)
    for name in weight_files(snapshot, options):
        (snapshot.folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(twin("sdxl") / name, snapshot.folder / name)
    assert files_of(snapshot.folder) == used

    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("1")
    assert open_model(options, id)[1].kind == "image"
    (snapshot.folder / "unet/diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(inferry.ModelNotFoundError, match="inferry pull"):
        open_model(options, id)


def test_without_the_extra(twin, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: name != "diffusers")
    with pytest.raises(inferry.UnsupportedModelError, match=r"pip install 'inferry\[image\]'"):
        open_model(ModelOptions.of(twin("sd"), {}), id)
