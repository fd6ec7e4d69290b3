"""Damaged files give only named errors. FUZZ_CASES asks for a longer run."""

import json
import os
import subprocess
import sys

import pytest

from tests.formats.test_models import FEW_EXPERTS, dynamic_mixture, mixture, save_mixed_mlx
from tests.support import gguf_files, low_bit, rotated
from tests.support.families import FAMILIES

CASES = int(os.environ.get("FUZZ_CASES", 150))


def save_iq_experts(folder):
    return gguf_files.save(folder, "qwen3_moe", dynamic_mixture, **FEW_EXPERTS)[0]


MAKERS = {
    "K-quants": lambda folder: gguf_files.save(folder, "llama", mixture)[0],
    "IQ types": save_iq_experts,
    "ternary": lambda folder: gguf_files.save(folder, "qwen3", "Q2_0")[0],
    "LFM2": lambda folder: gguf_files.save(folder, "lfm2", "Q8_0")[0],
    "Gemma 3": lambda folder: gguf_files.save(folder, "gemma3", "Q8_0")[0],
    "Qwen3.5-MoE": lambda folder: gguf_files.save(folder, "qwen3_5_moe", "Q8_0")[0],
    "rotated Qwen3.5": lambda folder: rotated.save(folder, "qwen3_5")[0],
    "Gemma 4": lambda folder: gguf_files.save(folder, "gemma4", "Q8_0")[0],
    "gpt-oss": lambda folder: gguf_files.save(folder, "gpt_oss", "MXFP4", intermediate_size=64)[0],
    "Phi-3": lambda folder: gguf_files.save(folder, "phi3", "Q8_0")[0],
    "Ministral 3": lambda folder: gguf_files.save(folder, "ministral3", "Q8_0")[0],
    "Gemma 4's experts": FAMILIES["gemma4_moe"].save,
    "MLX": lambda folder: save_mixed_mlx(folder)[0],
    "FP8": lambda folder: low_bit.save_fp8(folder, [64, 128], "qwen3_moe"),
    "MXFP4": low_bit.save_mxfp4,
    "BitNet": lambda folder: low_bit.save_bitnet(folder, "bitlinear"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_damage(tmp_path, make):
    command = [sys.executable, "-m", "tests.support.fuzz", make(tmp_path), str(CASES)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    ends = json.loads(done.stdout)
    assert ends["CheckpointError"] > CASES / 3, ends
    assert ends["ran"], ends
