"""Bonsai 2's Hadamard rotation."""

import random
import re

import numpy as np
import pytest

from inferry import CheckpointError, UnsupportedModelError
from tests.support import rotated, twins
from tests.support.in_process import native_logits

TOKENS = random.Random(0).choices(range(600), k=100)


@pytest.mark.parametrize("case", rotated.CASES)
def test_a_rotated_file_gives_the_logits_of_the_plain_model(tmp_path, case):
    path, twin = rotated.save(tmp_path, **rotated.CASES[case])
    assert np.abs(native_logits(path, TOKENS) - twins.reference_logits(twin, TOKENS)).max() < 1e-3


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"version": 3}, UnsupportedModelError, "version = 3"),
        ({"transform": "givens"}, UnsupportedModelError, "transform = givens"),
        ({"axis": "output"}, UnsupportedModelError, "axis = output"),
        ({"sign_mode": "seeded"}, UnsupportedModelError, "sign_mode = seeded"),
        ({"block_size": 48}, UnsupportedModelError, "block_size = 48"),
        ({"passes": 2}, UnsupportedModelError, "passes = 2"),
        ({"weight_names": ["blk.0.ssm_conv1d.weight"]}, UnsupportedModelError, "ssm_conv1d"),
        ({"inverse_weight_names": ["output.weight"]}, UnsupportedModelError, "'output.weight'"),
        ({"weight_names": ["blk.1.attn_k.weight"]}, UnsupportedModelError, "k_proj.* differently"),
        ({"weight_names": ["blk.7.attn_k.weight"]}, CheckpointError, "no matrix 'blk.7"),
        ({"version": None}, CheckpointError, "`version`"),
        ({"version": 2}, CheckpointError, "must go together"),
        ({"tied": True, "version": 1, "tied_output": False}, CheckpointError, "must go together"),
        ({"block_size": 128}, CheckpointError, "blocks of 128 do not fit"),
        ({"sign_widths": [128]}, CheckpointError, "320 signs for 128 columns"),
        ({"sign_widths": [256, 64]}, CheckpointError, "no signs for"),
        ({"sign_widths": [160, 160]}, CheckpointError, "repeated width"),
        ({"sign_values": [0] * 320}, CheckpointError, "sign_values"),
        ({"family": "llama", "weight_names": "all"}, CheckpointError, "weight_names"),
    ],
)
def test_wrong_settings_are_named(tmp_path, settings, error, words):
    path, _ = rotated.save(tmp_path, **{"family": "qwen3_5"} | settings)
    with pytest.raises(error, match=f"{re.escape(str(path))}.*{words}"):
        native_logits(path, TOKENS)
