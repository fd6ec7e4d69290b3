"""Twins in the GGUF of Ollama's own converter, beside transformers."""

import re

import numpy as np
import pytest

from tests.support import gguf_files, twins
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
    "qwen3_5": ({}, {}, {"ssm_dt.bias": "ssm_dt"}),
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
        writer.add_tensor("v.patch_embd.weight", np.ones((4, 3, 2, 2), np.float16))
        architecture = metadata["general.architecture"]
        architecture.value = architecture.value.replace("-", "")
        if family == "qwen3_5":
            heads = metadata.pop("qwen35.attention.head_count_kv").value
            writer.add_head_count_kv([0, 0, 0, heads])

    path, twin = gguf_files.save(tmp_path, family, "F32", change=as_ollama_writes_it, **fields)
    ollama.add("m:latest", path.read_bytes())
    difference = native_logits("ollama://m", TOKENS) - twins.reference_logits(twin, TOKENS)
    assert np.abs(difference).max() < 1e-3
