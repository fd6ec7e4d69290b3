"""Twins in the GGUF of Ollama's own converter, beside transformers."""

import base64
import re

import gguf
import numpy as np
import pytest

from inferry.checkpoints import hub
from tests.support import embedders, encoder_gguf, gguf_files, twins
from tests.support.embedders import TEXTS, InProcess
from tests.support.in_process import native_logits

TOKENS = [*range(100)]
# For each family: fields of its twin, new names of keys (None drops one), and of tensors.
DIALECTS = {
    "gemma3": (
        {"max_position_embeddings": 131072},
        {r"rope\.scaling": None, "freq_base_swa": "local.freq_base", r"e\.freq": "e.global.freq"},
        {},
    ),
    "gpt_oss": (
        {},
        {"scaling.type|expert_feed_forward_length": None, "gpt-oss": "gptoss"},
        {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"},
    ),
    "lfm2": ({}, {}, {"token_embd_norm": "output_norm"}),
    "lfm2_moe": ({"routed_scaling_factor": 1.5}, {}, {"token_embd_norm": "output_norm"}),
    "ministral3": (
        {},
        {
            "yarn_beta": "beta",
            "yarn_log_multiplier": "mscale_all_dim",
            "attention.temperature_scale": "rope.scaling_beta",
        },
        {},
    ),
    "qwen3_5": ({}, {"full_attention_interval": None}, {"ssm_dt.bias": "ssm_dt"}),
}


def rename(table, patterns):
    for pattern, new in patterns.items():
        assert any(re.search(pattern, name) for name in table), pattern
        for name in list(table):
            value = table.pop(name)
            if new or not re.search(pattern, name):
                table[re.sub(pattern, new or "", name)] = value


@pytest.mark.parametrize("family", DIALECTS)
def test_ollamas_own_files_give_the_same_logits(ollama, tmp_path, family):
    fields, keys, tensors = DIALECTS[family]

    def as_ollama_writes_it(writer):
        (metadata,) = writer.kv_data
        rename(metadata, keys)
        rename(writer.tensors[0], tensors)
        if family == "lfm2_moe":
            writer.add_expert_weights_scale(fields["routed_scaling_factor"])
        elif family != "gemma3":  # Its scaling is supplied even where there is no tower.
            writer.add_tensor("v.patch_embd.weight", np.ones((4, 3, 2, 2), np.float16))
        architecture = metadata["general.architecture"]
        architecture.value = architecture.value.replace("-", "")
        if family == "qwen3_5":
            heads = metadata.pop("qwen35.attention.head_count_kv").value
            writer.add_head_count_kv([0, heads, 0])

    path, twin = gguf_files.save(tmp_path, family, "F32", change=as_ollama_writes_it, **fields)
    ollama.add("m:latest", path.read_bytes())
    difference = native_logits("ollama://m", TOKENS) - twins.reference_logits(twin, TOKENS)
    assert np.abs(difference).max() < 1e-3


def test_embedding_gemma_with_its_own_name_for_the_last_norm(ollama, tmp_path, monkeypatch):
    def finish_as_ollama(writer, finish=gguf_files.finish):
        rename(writer.tensors[0], {"^output_norm": "norm"})
        finish(writer)

    monkeypatch.setattr(gguf_files, "finish", finish_as_ollama)
    folder = embedders.save(tmp_path / "twin", "gemma3_text")
    ollama.add("m:latest", encoder_gguf.convert(folder, "MEAN", architecture="gemma3").read_bytes())
    expected = InProcess(folder).embed(TEXTS[:4])
    np.testing.assert_allclose(InProcess("ollama://m").embed(TEXTS[:4]), expected, atol=1e-5)


@pytest.mark.parametrize("is_text", [True, False])
def test_a_character_map_as_base64_or_as_bytes(ollama, tmp_path, is_text):
    data = bytes(range(256))
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "bert")
    writer.add_tokenizer_model("t5")
    writer.add_token_list(["<pad>", "</s>", "<unk>"])
    stored = list(base64.b64encode(data).decode()) if is_text else data
    writer.add_array("tokenizer.ggml.precompiled_charsmap", stored)
    gguf_files.finish(writer)
    ollama.add("m:latest", (tmp_path / "m.gguf").read_bytes())
    vocabulary = hub.look_inside(hub.open_local("ollama://m")).read_vocabulary()
    assert bytes(vocabulary.precompiled_charsmap) == data
