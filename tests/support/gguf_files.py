"""GGUF files from the `gguf` package's writer, with random blocks of any type."""

import json

import gguf
import numpy as np
import torch

from tests.support import twins
from tests.support.gguf_blocks import add_rows, decode, random_rows

PAIRED_ROWS = ("llama", "granite", "smollm3")  # Their queries and keys are stored in pairs.
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
# Rounding to 8 bits leaves each of a twin's nine products about 0.6% off; attention magnifies that.
ROUNDED_ACTIVATIONS = 0.03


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
