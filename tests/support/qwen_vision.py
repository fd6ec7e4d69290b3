"""Twins of Qwen's vision models, their reference, and their GGUF files."""

import functools

import gguf
import numpy as np
import safetensors.torch
import torch
import transformers

from tests.support import gguf_files, twins
from tests.support.families import FAMILIES

MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
TOKEN_KEYS = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
TEMPLATE = twins.VISION_TEMPLATE.replace("<image>", "".join(MARKS[:3]))
TOWER = {
    "depth": 3,
    "hidden_size": 40,
    "intermediate_size": 72,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 36,
    "deepstack_visual_indexes": [],
    "initializer_range": 0.15,
}
PICTURES = {
    "size": {"shortest_edge": 8 * 8**2, "longest_edge": 400 * 8**2},  # A token's side is 8.
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.5, 0.4, 0.3],
}
# Time has the last pairs alone, and a low base makes even those turn.
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [5, 3, 2]}
PLAIN = {"num_hidden_layers": 3, "head_dim": 20, "rope_parameters": ROPE}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DEEPSTACK = {"deepstack_visual_indexes": [0, 2]}
# By `model_type`: the fields of its text model, and of its tower.
TWINS = {
    "qwen3_5": (FAMILIES["qwen3_5"].fields, {}),
    "qwen3_5_moe": (
        FAMILIES["qwen3_5_moe"].fields | {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}},
        {},
    ),
    "qwen3_vl": (PLAIN, DEEPSTACK),
    "qwen3_vl_moe": (PLAIN | EXPERTS, DEEPSTACK),
}


def make_tokenizer():
    tokenizer = twins.make_tokenizer(template=TEMPLATE, added=[])
    tokenizer.backend_tokenizer.post_processor = twins.processors.ByteLevel()
    tokenizer.add_special_tokens({"additional_special_tokens": MARKS})
    return tokenizer


@torch.no_grad()
def save(folder, model_type, text=None, tower=None, pictures=None):
    tokenizer = make_tokenizer()
    own_text, own_tower = TWINS[model_type]
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    text = twins.SHAPE | own_text | sizes | (text or {})
    tower = TOWER | own_tower | {"out_hidden_size": text["hidden_size"]} | (tower or {})
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=tower,
        **dict(zip(TOKEN_KEYS, tokenizer.convert_tokens_to_ids(MARKS), strict=True)),
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    twins.disturb(model)
    FAMILIES["qwen3_5"].adjust(model)
    model.save_pretrained(folder)
    if model_type == "qwen3_vl_moe":
        _transpose_experts(folder / "model.safetensors")
    tokenizer.save_pretrained(folder)
    settings = PICTURES | {"patch_size": tower["patch_size"]} | (pictures or {})
    transformers.Qwen2VLImageProcessorPil(**settings).save_pretrained(folder)
    return folder


def _transpose_experts(path):
    """As the published checkpoints have them, and as llama.cpp's converter expects."""
    tensors = {
        name: tensor.mT.contiguous() if ".experts." in name else tensor.clone()
        for name, tensor in safetensors.torch.load_file(path).items()
    }
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


@functools.cache
def reference(folder):
    kind = transformers.AutoModelForImageTextToText
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


def reference_inputs(folder, messages, images, reply=()):
    """What transformers' processor would give. That itself needs torchvision, for videos."""
    inputs = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(
        images, return_tensors="pt"
    )
    tokenizer = twins.reference_tokenizer(folder)
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    first, *rest = text.split(MARKS[1])
    counts = inputs["image_grid_thw"].prod(-1) // 4
    text = first + "".join(MARKS[1] * n + part for n, part in zip(counts, rest, strict=True))
    tokens = torch.tensor([[*tokenizer.encode(text), *reply]])
    is_image = tokens == tokenizer.convert_tokens_to_ids(MARKS[1])
    return dict(inputs) | {"input_ids": tokens, "mm_token_type_ids": is_image.int()}


@torch.no_grad()
def reference_logits(folder, inputs):
    return reference(folder)(**inputs).logits[0].numpy()


def save_for_gguf(folder):
    """A Qwen3.5 twin with one size for both kinds of DeltaNet head, as GGUF has."""
    return save(folder, "qwen3_5", {"linear_value_head_dim": 24})


def save_gguf(folder, path):
    """The text model of such a twin, in float32."""
    model, family = reference(folder), FAMILIES["qwen3_5"]
    writer = gguf.GGUFWriter(path, family.gguf_architecture)
    for key, weight in model.state_dict().items():
        if "visual" not in key:
            key = key.replace("language_model.", "")
            stored = family.gguf_tensors(key, weight.numpy(), model.config.text_config)
            for name, values in stored.items():
                writer.add_tensor(name, np.ascontiguousarray(values))
    family.write_settings(writer, model.model.language_model)
    tokenizer = make_tokenizer()
    gguf_files.add_tokenizer(writer, tokenizer)
    kinds = [3 if token in tokenizer.added_tokens_decoder else 1 for token in range(len(tokenizer))]
    writer.kv_data[0]["tokenizer.ggml.token_type"].value = kinds
    writer.kv_data[0]["tokenizer.ggml.add_bos_token"].value = False
    gguf_files.finish(writer)
    return path


def save_projector(folder, path, change=id):
    """The tower of a twin with no deepstack, in float32. `change` may add to the writer."""
    model = reference(folder)
    config = model.config.vision_config
    writer = gguf.GGUFWriter(path, "clip")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, config.depth)
    merger = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}
    for key, weight in model.model.visual.state_dict().items():
        module, _, parameter = key.rpartition(".")
        if weight.ndim == 5:
            writer.add_tensor("v.patch_embd.weight", weight[:, :, 0].contiguous().numpy())
            writer.add_tensor("v.patch_embd.weight.1", weight[:, :, 1].contiguous().numpy())
        else:
            name = merger.get(module.removeprefix("merger.")) or names.get_name(f"visual.{module}")
            writer.add_tensor(f"{name}.{parameter}", weight.numpy())
    writer.add_clip_projector_type("qwen3vl_merger")
    writer.add_vision_projection_dim(config.out_hidden_size)
    writer.add_vision_patch_size(config.patch_size)
    writer.add_vision_embedding_length(config.hidden_size)
    writer.add_vision_feed_forward_length(config.intermediate_size)
    writer.add_vision_block_count(config.depth)
    writer.add_vision_head_count(config.num_heads)
    writer.add_vision_image_mean(PICTURES["image_mean"])
    writer.add_vision_image_std(PICTURES["image_std"])
    change(writer)
    gguf_files.finish(writer)
    return path
