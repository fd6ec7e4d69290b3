"""GGUF files from the `gguf` package's writer, with random blocks of any type."""

import json

import gguf
import numpy as np
import torch

from tests.support import twins

# Each type's id, weights and bytes a block, and where its float16 numbers lie.
TYPES = {
    "Q4_0": (2, 32, 18, [0]),
    "Q4_1": (3, 32, 20, [0, 2]),
    "Q5_0": (6, 32, 22, [0]),
    "Q5_1": (7, 32, 24, [0, 2]),
    "Q8_0": (8, 32, 34, [0]),
    "Q2_K": (10, 256, 84, [80, 82]),
    "Q3_K": (11, 256, 110, [108]),
    "Q4_K": (12, 256, 144, [0, 2]),
    "Q5_K": (13, 256, 176, [0, 2]),
    "Q6_K": (14, 256, 210, [208]),
    "TQ1_0": (34, 256, 54, [52]),
    "TQ2_0": (35, 256, 66, [64]),
    "Q1_0": (41, 128, 18, [0]),
    "Q2_0": (42, 64, 18, [0]),
    "old Q2_0": (42, 128, 34, [0]),
    "PQ2_0": (142, 128, 34, [0]),
}
FLOATS = {"F32": 0, "F16": 1, "BF16": 30}
PAIRED_ROWS = ("llama", "granite", "smollm3")  # Their queries and keys are stored in pairs.
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
# Rounding to 8 bits leaves each of a twin's nine products about 0.6% off; attention magnifies that.
ROUNDED_ACTIVATIONS = 0.03


def decode(kind, data):
    """By the `gguf` package; or, for the types that its release lacks, by their description."""
    if kind in FLOATS or TYPES[kind][0] < 41:
        return gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    blocks = data.reshape(-1, TYPES[kind][2])
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = 2 * bits - 1 if kind == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (blocks[:, :2].copy().view(np.float16) * levels).reshape(len(data), -1)


def random_rows(kind, shape, rng):
    """Their bytes. The weights have a root mean square of about 0.05."""
    if kind in FLOATS:
        values = rng.normal(0, 0.05, shape).astype(np.float32)
        return gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)
    _, weights, size, places = TYPES[kind]
    blocks = rng.integers(0, 256, (shape[0] * shape[1] // weights, size), np.uint8)
    factors = rng.uniform(0.5, 1.5, (len(blocks), len(places))) * rng.choice(
        [-1, 1], (len(blocks), 1)
    )
    for _ in range(2):
        for place, column in zip(places, factors.T, strict=True):
            blocks[:, place : place + 2] = column.astype(np.float16)[:, None].view(np.uint8)
        factors *= 0.05 / np.sqrt(np.mean(np.square(decode(kind, blocks))))
    return blocks.reshape(shape[0], -1)


def add_rows(writer, name, kind, data, shape):
    """As int8, which the writer stores without knowing the type."""
    number = FLOATS[kind] if kind in FLOATS else TYPES[kind][0] if kind in TYPES else kind
    writer.add_tensor(name, data.view(np.int8), shape, number)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer, tokenizer):
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"]])
    writer.add_token_types(
        [3 if each in twins.SPECIAL else 4 if each in twins.ADDED else 1 for each in tokens]
    )
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(twins.END)
    writer.add_add_bos_token(True)
    writer.add_chat_template(tokenizer.chat_template)


def save(folder, model_type, kinds, *, name="model.gguf", change=id, split=0, **fields):
    """Gives a lone GGUF file, and a float twin with the same values.

    `kinds` is a type; or gives the type for a tensor's name. `change` may add to the writer.
    """
    (folder / "lone").mkdir(parents=True)
    architecture = model_type.removesuffix("_text")
    writer = gguf.GGUFWriter(path := folder / "lone" / name, architecture, split_max_tensors=split)
    names, rng = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 8),
        np.random.default_rng(0),
    )

    def store(model):
        config, shapes = model.config, {}
        for key, weight in model.named_parameters():
            stored = names.get_name(key, [".weight", ".bias"])
            shapes[stored] = weight.shape
            if weight.dim() != 2:  # A vector, or a convolution.
                is_gemmas_norm = architecture == "gemma3" and "norm" in key
                values = weight + 1 if is_gemmas_norm else weight
                writer.add_tensor(stored, values.squeeze().numpy().copy())
                continue
            kind = kinds(stored) if callable(kinds) else kinds
            add_rows(
                writer, stored, kind, data := random_rows(kind, weight.shape, rng), weight.shape
            )
            values = torch.tensor(decode(kind, data))
            if model_type in PAIRED_ROWS and ("q_proj" in key or "k_proj" in key):
                values = values.reshape(-1, config.head_dim // 2, 2, values.shape[1]).transpose(
                    1, 2
                )
            weight.copy_(values.reshape(weight.shape))
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(shapes["blk.0.ffn_up.weight"][0])
        writer.add_head_count(config.num_attention_heads)
        writer.add_key_length(config.head_dim)
        if model_type == "lfm2":
            attending = [kind != "conv" for kind in config.layer_types]
            writer.add_head_count_kv([config.num_key_value_heads * each for each in attending])
            writer.add_shortconv_l_cache(config.conv_L_cache)
            writer.add_layer_norm_rms_eps(config.norm_eps)
        else:
            writer.add_head_count_kv(config.num_key_value_heads)
            writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        if model_type == "granite":
            writer.add_embedding_scale(config.embedding_multiplier)
            writer.add_attention_scale(config.attention_multiplier)
            writer.add_residual_scale(config.residual_multiplier)
            writer.add_logit_scale(config.logits_scaling)
        rope = config.rope_parameters
        if architecture == "gemma3":
            writer.add_sliding_window(config.sliding_window)
            writer.add_sliding_window_pattern(["sliding" in kind for kind in config.layer_types])
            writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
            rope = rope["full_attention"]
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])
        elif rope["rope_type"] == "yarn":
            writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
            writer.add_rope_scaling_factor(rope["factor"])
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        elif rope["rope_type"] == "llama3":
            plain = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
            writer.add_tensor(
                "rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy()
            )

    twin = twins.save(folder / "twin", model_type, edit=store, **SHAPE | fields)
    add_tokenizer(writer, twins.make_tokenizer())
    change(writer)
    finish(writer)
    return min(path.parent.iterdir()), twin
