"""What is particular to mixtures of experts: their files' layouts, and what a step costs."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import inferry
from inferry.core.cache_layout import MOST_STEP_TOKENS
from tests.support import twins
from tests.support.families import FAMILIES
from tests.support.in_process import native_logits, open_backend
from tests.support.stepping import logits_alone

TOKENS = [*range(10, 60)]


def change_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_experts_may_be_a_tensor_each_or_stacked(tmp_path):
    folder = FAMILIES["qwen3_moe"].save(tmp_path)
    expected = twins.reference_logits(folder, TOKENS)
    assert "model.layers.0.mlp.experts.6.up_proj.weight" in load_file(folder / "model.safetensors")
    singly = native_logits(folder, TOKENS)
    assert np.abs(singly - expected).max() < 1e-3
    stacked = {key: each.numpy() for key, each in twins.reference(folder).state_dict().items()}
    assert stacked["model.layers.0.mlp.experts.gate_up_proj"].shape == (7, 80, 80)
    save_file(stacked, folder / "model.safetensors")
    assert np.array_equal(native_logits(folder, TOKENS), singly)


@pytest.mark.parametrize(("expert", "words"), [(3, "lacks expert 3"), (6, "implies .7, 40, 80")])
def test_a_missing_expert_is_named(tmp_path, expert, words):
    folder = FAMILIES["qwen3_moe"].save(tmp_path)
    change_tensors(folder, lambda t: t.pop(f"model.layers.0.mlp.experts.{expert}.up_proj.weight"))
    with pytest.raises(inferry.CheckpointError, match=f"model.safetensors.*{words}"):
        open_backend(folder)


def test_a_token_reads_only_its_experts_and_the_estimates_say_so(tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 16}
    backend = open_backend(FAMILIES["granitemoe"].save(tmp_path, **shape))
    backend.load(4, 2, id)
    logits_alone(backend, [5])
    costs = backend.take_profile()
    read = sum(cost.bytes for op, cost in costs.items() if op != "attention")
    of_experts = costs["experts' gate and up"].bytes + costs["experts' down"].bytes
    assert of_experts == 2 * 3 * 3 * 64 * 96 * 4  # Layers, chosen experts, matrices, floats.
    work = backend.step_work
    assert (work.own_bytes, work.bytes_read(1)) == (of_experts, pytest.approx(read))
    assert read + of_experts / 2 < work.bytes_read(2) < read + of_experts
    assert work.bytes_read(512) == pytest.approx(backend.weight_bytes)
    assert backend.weight_bytes > of_experts * 16 / 3


def test_the_budget_has_room_for_a_row_of_each_chosen_expert(tmp_path):
    shape = {"hidden_size": 32, "intermediate_size": 2048, "num_local_experts": 16}
    few, many = (
        open_backend(FAMILIES["granitemoe"].save(tmp_path / str(n), num_experts_per_tok=n, **shape))
        for n in (1, 16)
    )
    hidden_rows = MOST_STEP_TOKENS * 16 * 2048 * 4
    assert few.working_bytes == 0
    assert hidden_rows < many.working_bytes < 2 * hidden_rows
