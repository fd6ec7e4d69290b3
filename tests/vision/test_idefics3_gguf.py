"""SmolVLM's family from a GGUF file and its `mmproj`, against transformers."""

import gguf
import numpy as np
import pytest
import torch

from tests.support import gguf_files, noise, twins
from tests.vision.seer import Seer
from tests.vision.test_vision import asking


def save_text_model(folder, path):
    model, family = twins.vision_reference(folder), gguf_files.family_of("llama")
    writer = gguf.GGUFWriter(path, "llama")
    for key, weight in model.state_dict().items():
        if "vision_model" not in key and "connector" not in key:
            key = key.replace("text_model.", "")
            stored = family.gguf_tensors(key, weight.numpy(), model.config.text_config)
            for name, values in stored.items():
                writer.add_tensor(name, np.ascontiguousarray(values))
    family.write_settings(writer, model.model.text_model)
    tokenizer = twins.reference_tokenizer(folder)
    gguf_files.add_tokenizer(writer, tokenizer)
    kinds = [3 if token in tokenizer.added_tokens_decoder else 1 for token in range(len(tokenizer))]
    writer.kv_data[0]["tokenizer.ggml.token_type"].value = kinds
    writer.kv_data[0]["tokenizer.ggml.add_bos_token"].value = False
    gguf_files.finish(writer)
    return path


def save_projector(folder, path, *, is_early):
    """An early file swaps the names of the MLP's layers, and gives no size for a picture."""
    model = twins.vision_reference(folder)
    config = model.config.vision_config
    writer = gguf.GGUFWriter(path, "clip")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, config.num_hidden_layers)
    for key, weight in model.state_dict().items():
        if "vision_model" in key or "connector" in key:
            if is_early:
                key = key.replace("fc1", "fc2") if "fc1" in key else key.replace("fc2", "fc1")
            writer.add_tensor(names.get_name(key, [".weight", ".bias"]), weight.numpy())
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(model.config.text_config.hidden_size)
    writer.add_vision_projector_scale_factor(model.config.scale_factor)
    writer.add_vision_image_size(config.image_size)
    writer.add_vision_patch_size(config.patch_size)
    writer.add_vision_embedding_length(config.hidden_size)
    writer.add_vision_feed_forward_length(config.intermediate_size)
    writer.add_vision_block_count(config.num_hidden_layers)
    writer.add_vision_head_count(config.num_attention_heads)
    writer.add_vision_image_mean([0.4, 0.5, 0.6])
    writer.add_vision_image_std([0.5, 0.5, 0.5])
    if not is_early:
        writer.add_vision_preproc_image_size(288)
    gguf_files.finish(writer)


@pytest.mark.parametrize("is_early", [False, True])
def test_both_kinds_of_file_give_transformers_logits(seeing, tmp_path, is_early):
    path = save_text_model(seeing, tmp_path / "SmolVLM-F32.gguf")
    save_projector(seeing, tmp_path / "mmproj-SmolVLM-F32.gguf", is_early=is_early)
    images = [noise(100, 40), noise(20, 90)]
    messages = asking("Compare", images[0], "with", images[1], "Well?")
    inputs = twins.reference_inputs(seeing, messages, images)
    with torch.no_grad():
        expected = twins.vision_reference(seeing)(**inputs).logits[0].numpy()
    seer = Seer(path)
    assert seer.tokens(messages) == inputs["input_ids"][0].tolist()
    assert np.abs(seer.logits(messages) - expected).max() < 1e-3
