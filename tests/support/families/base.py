"""A family's twin, and how llama.cpp's converter would store it."""

import functools

import gguf
import numpy as np

from tests.support import twins


@functools.cache
def _gguf_names(architecture):
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(number, 16)


class Family:
    """A twin has every kind of layer that its family has. `twins.SHAPE` gives the other fields."""

    gguf_architecture = None  # If it is not the model type.
    pairs_rows = False  # Whether GGUF stores a head's queries and keys in rotary pairs.
    wide_fields = {}  # For files whose rows must be multiples of 256.
    peer_fields = {}  # For llama.cpp's converter, beside those.
    peer_pre_tokenizer = "lfm2"

    def __init__(self, model_type, **fields):
        self.model_type = model_type
        self.fields = fields
        self.gguf_architecture = self.gguf_architecture or model_type

    def save(self, folder, edit=id, **fields):
        def adjust_and_edit(model):
            self.adjust(model)
            edit(model)

        return twins.save(folder, self.model_type, edit=adjust_and_edit, **self.fields | fields)

    def adjust(self, model):
        """Changes the weights of a new twin, where `twins.disturb` is not enough."""

    def prepare_for_peer(self, folder):
        """Changes a saved twin's files, where llama.cpp's converter would refuse them."""

    def gguf_name(self, key):
        return _gguf_names(self.gguf_architecture).get_name(key, [".weight", ".bias"])

    def gguf_tensors(self, key, values, config):
        """What a GGUF file has for one of the model's tensors, by name.

        A matrix may only be rearranged, because it is also given the places of its values.
        """
        if self.pairs_rows and ("q_proj" in key or "k_proj" in key):
            halves = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if key.endswith("experts.gate_up_proj"):
            block = "blk." + key.split(".")[2]
            half = values.shape[1] // 2
            return {
                f"{block}.ffn_gate_exps.weight": values[:, :half],
                f"{block}.ffn_up_exps.weight": values[:, half:],
            }
        if key.endswith("experts.down_proj"):
            return {f"blk.{key.split('.')[2]}.ffn_down_exps.weight": values}
        return {self.gguf_name(key): values}

    def stays_float(self, name, values):
        """Whether llama.cpp's quantizer leaves a tensor of the file as it is."""
        return values.ndim < 2 or "ffn_gate_inp" in name or values.shape[-1] % 32 != 0

    def write_settings(self, writer, model):
        config = model.config
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_head_count(config.num_attention_heads)
        self.write_layers(writer, config)
        self.write_rope(writer, model, config.rope_parameters)

    def write_layers(self, writer, config):
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_key_length(config.head_dim)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    def write_rope(self, writer, model, rope):
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])
        elif rope["rope_type"] == "yarn":
            writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
            writer.add_rope_scaling_factor(rope["factor"])
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        elif rope["rope_type"] == "llama3":
            frequencies = model.model.rotary_emb.inv_freq.numpy()
            plain = rope["rope_theta"] ** -np.linspace(0, 1, len(frequencies), endpoint=False)
            writer.add_tensor("rope_freqs.weight", (plain / frequencies).astype(np.float32))
