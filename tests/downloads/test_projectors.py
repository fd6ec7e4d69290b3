"""Downloading a GGUF model's vision tower."""

from tests.support import qwen_vision
from tests.support.in_process import open_backend


def test_one_projector_comes_with_a_model_that_can_use_it(hub, q4, tmp_path):
    twin = qwen_vision.save_for_gguf(tmp_path / "twin")
    model = qwen_vision.save_gguf(twin, tmp_path / "model.gguf").read_bytes()
    projector = qwen_vision.save_projector(twin, tmp_path / "mmproj.gguf").read_bytes()
    sidecars = dict.fromkeys(["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"], projector)
    hub.publish("o/qwen", {"m-Q4_K_M.gguf": model} | sidecars)
    hub.publish("o/llama", {"llama-Q4_0.gguf": q4} | sidecars)
    assert open_backend("o/llama").tower is None
    assert open_backend("o/qwen").tower
    assert hub.downloaded == ["llama-Q4_0.gguf", "m-Q4_K_M.gguf", "mmproj-F16.gguf"]
    assert open_backend("o/qwen", download=False).tower
