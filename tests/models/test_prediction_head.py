"""Qwen3.5's prediction head: its logits, where it is found, and when it is left out."""

import shutil

import numpy as np
import pytest
import torch

import inferry
from tests.support import heads
from tests.support.heads import TOKENS, chunk_in, drafted_logits
from tests.support.in_process import open_backend
from tests.support.stepping import logits_alone


def error_of(path, head, **options):
    return np.abs(drafted_logits(open_backend(path, **options)) - head.logits()).max()


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return heads.save(tmp_path_factory.mktemp("dense"), "qwen3_5", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """A GGUF model, its head's file in another folder, and the reference for that head."""
    model, head = heads.save_gguf(tmp_path_factory.mktemp("model"), "qwen3_5", ["model"])
    sidecar, _ = heads.save_gguf(tmp_path_factory.mktemp("head"), "qwen3_5", ["head"])
    return model, sidecar, head


@pytest.fixture(scope="module")
def other_sidecar(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    return heads.save_gguf(folder, "qwen3_5", ["head"], hidden_size=96)[0]


def test_safetensors(dense, tmp_path):
    assert error_of(dense.twin, dense) < 1e-3
    assert error_of(tmp_path, heads.save(tmp_path, "qwen3_5_moe")) < 1e-3


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_gguf(tmp_path, family):
    assert error_of(*heads.save_gguf(tmp_path, family, ["model", "head"])) < 1e-3


def test_a_sidecar_is_found_or_named(apart, other_sidecar, tmp_path):
    model, sidecar, head = apart
    assert open_backend(model).drafter is None
    assert error_of(model, head, draft=str(sidecar)) < 1e-3
    assert error_of(head.twin, head, draft=str(sidecar)) < 1e-3  # For safetensors too.

    beside = shutil.copy(model, tmp_path / "small-F32.gguf")
    shutil.copy(other_sidecar, tmp_path / "mtp-small-F32.gguf")  # It has the likeliest name.
    (tmp_path / "mtp-small-Q8_0.gguf").write_bytes(sidecar.read_bytes()[:-999])
    shutil.copy(sidecar, tmp_path / "mtp-any.gguf")
    assert error_of(beside, head) < 1e-3
    assert open_backend(beside, draft="none").drafter is None


def test_another_models_head_is_refused_where_it_is_named(apart, other_sidecar):
    with pytest.raises(inferry.CheckpointError, match=r"head of a model with .* width 96"):
        open_backend(apart[0], draft=str(other_sidecar))


@pytest.mark.parametrize("quant", ["q4", "q8", "f32"])
def test_giving_states_changes_no_logit_and_no_stored_prompt(dense, quant):
    plain, drafting = (open_backend(dense.twin, quant, draft=each) for each in ("none", None))
    for backend in (plain, drafting):
        backend.load(backend.cache_layout.pages_to_keep(len(TOKENS)), 1, id)
    expected = logits_alone(plain, TOKENS)
    assert np.array_equal(logits_alone(drafting, TOKENS), expected)
    all_states = np.zeros((len(TOKENS), 80), np.float32)
    last_states = np.zeros((9, 80), np.float32)
    for states, positions in [(all_states, []), (last_states, [2, 40, 44])]:
        fields = {"logit_positions": positions, "hidden_out": states}
        logits = drafting.forward([chunk_in(drafting.cache_layout, TOKENS, 0, **fields)])
        assert np.array_equal(logits, expected[positions])
    assert np.array_equal(all_states[-9:], last_states)
    assert plain.cache_memory().identity == drafting.cache_memory().identity


def test_it_packs_only_its_own_weights(dense):
    plain, drafting = (open_backend(dense.twin, draft=each) for each in ("none", None))
    embedding_bytes = 608 * 96 * 4
    unpadded = 4 * sum(tensor.numel() for tensor in dense.tensors().values())
    assert unpadded < drafting.weight_bytes - plain.weight_bytes < unpadded + embedding_bytes


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda tensors: tensors.pop("mtp.fc.weight"), "lacks the tensor"),
        (lambda tensors: tensors.update({"mtp.fc.weight": torch.zeros(3, 3)}), "in the shape"),
        (lambda tensors: tensors["mtp.fc.weight"].fill_(torch.nan), "not finite"),
    ],
)
def test_a_damaged_head_is_left_out(dense, tmp_path, caplog, edit, words):
    heads.save(tmp_path, "qwen3_5", edit, tie_word_embeddings=True)
    damaged, plain = open_backend(tmp_path), open_backend(dense.twin, draft="none")
    for backend in (damaged, plain):
        backend.load(backend.cache_layout.pages_to_keep(len(TOKENS)), 1, id)
    assert damaged.drafter is None
    assert words in caplog.text
    assert np.array_equal(logits_alone(damaged, TOKENS), logits_alone(plain, TOKENS))
