"""GGUF files with the shapes of published models and random weights, for the peer's quantizer."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

QWEN3, LFM2, GEMMA3 = "Qwen3-1.7B-twin", "LFM2-1.2B-twin", "Gemma-3-1B-twin"
QWEN35, GEMMA4 = "Qwen3.5-0.8B-twin", "Gemma-4-E2B-twin"
QWEN35_WITH_HEAD = "Qwen3.5-0.8B-MTP-twin"
SURYA = "Surya-2-twin"
IMAGE_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
FLOAT32 = ("shortconv.conv", "ssm_conv1d")  # The converter keeps these matrices so.
DISTINCT_ROWS = 16384  # A longer table repeats them, which spares minutes.

Shapes = dict[str, tuple[int, ...]]


class Twin(NamedTuple):
    architecture: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: str  # One of the peer's, which is padded to the size below.
    vocab_size: int
    # Writes the family's own metadata, and gives the shapes of a layer's tensors by its number.
    describe: Callable[["Twin", gguf.GGUFWriter], Callable[[int], Shapes]]
    final_norm: str = "output_norm"
    other_tensors: Shapes | None = None  # That belong to no layer.
    head_layers: int = 0  # Of a prediction head. They follow the others.
    vision_template: str = ""  # For a model that sees, one of the peer's chat templates.

    def mlp(self) -> Shapes:
        return {
            "attn_norm": (self.width,),
            "ffn_norm": (self.width,),
            "ffn_gate": (self.mlp_width, self.width),
            "ffn_up": (self.mlp_width, self.width),
            "ffn_down": (self.width, self.mlp_width),
        }

    def attention(self) -> Shapes:
        return {
            "attn_q": (self.heads * self.head_size, self.width),
            "attn_k": (self.kv_heads * self.head_size, self.width),
            "attn_v": (self.kv_heads * self.head_size, self.width),
            "attn_output": (self.width, self.heads * self.head_size),
            "attn_q_norm": (self.head_size,),
            "attn_k_norm": (self.head_size,),
        }


def _qwen3(twin: Twin, writer: gguf.GGUFWriter) -> Callable[[int], Shapes]:
    writer.add_head_count_kv(twin.kv_heads)
    writer.add_feed_forward_length(twin.mlp_width)
    return lambda layer: twin.attention() | twin.mlp()


def _gemma3(twin: Twin, writer: gguf.GGUFWriter) -> Callable[[int], Shapes]:
    writer.add_head_count_kv(twin.kv_heads)
    writer.add_feed_forward_length(twin.mlp_width)
    writer.add_sliding_window(512)
    norms = {"post_attention_norm": (twin.width,), "post_ffw_norm": (twin.width,)}
    return lambda layer: twin.attention() | twin.mlp() | norms


def _lfm2(twin: Twin, writer: gguf.GGUFWriter) -> Callable[[int], Shapes]:
    attending = (2, 5, 8, 10, 12, 14)
    writer.add_head_count_kv([twin.kv_heads if n in attending else 0 for n in range(twin.layers)])
    writer.add_feed_forward_length(twin.mlp_width)
    writer.add_shortconv_l_cache(3)
    convolution = {
        "shortconv.in_proj": (3 * twin.width, twin.width),
        "shortconv.conv": (twin.width, 3),
        "shortconv.out_proj": (twin.width, twin.width),
    }
    return lambda layer: (twin.attention() if layer in attending else convolution) | twin.mlp()


def _qwen35(twin: Twin, writer: gguf.GGUFWriter) -> Callable[[int], Shapes]:
    heads, size = 16, 128  # Of the DeltaNet.
    writer.add_head_count_kv(twin.kv_heads)
    writer.add_feed_forward_length(twin.mlp_width)
    writer.add_rope_dimension_count(64)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(heads * size)
    writer.add_ssm_state_size(size)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(heads)
    writer.add_full_attention_interval(4)
    mlp = twin.mlp()
    mlp["post_attention_norm"] = mlp.pop("ffn_norm")
    attention = twin.attention() | {"attn_q": (2 * twin.heads * twin.head_size, twin.width)}
    delta_net = {
        "attn_qkv": (3 * heads * size, twin.width),
        "attn_gate": (heads * size, twin.width),
        "ssm_conv1d": (3 * heads * size, 4),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_beta": (heads, twin.width),
        "ssm_alpha": (heads, twin.width),
        "ssm_norm": (size,),
        "ssm_out": (twin.width, heads * size),
    }
    head = {f"nextn.{norm}": (twin.width,) for norm in ("enorm", "hnorm", "shared_head_norm")}
    head["nextn.eh_proj"] = (twin.width, 2 * twin.width)
    if twin.head_layers:
        writer.add_nextn_predict_layers(twin.head_layers)

    def shapes_of(layer: int) -> Shapes:
        if layer >= twin.layers:
            return attention | mlp | head
        return (attention if layer % 4 == 3 else delta_net) | mlp

    return shapes_of


def _gemma4(twin: Twin, writer: gguf.GGUFWriter) -> Callable[[int], Shapes]:
    first_shared, windowed_size, layer_input = 15, 256, 256
    slides = [layer % 5 != 4 for layer in range(twin.layers)]
    widths = [twin.mlp_width * (1 if n < first_shared else 2) for n in range(twin.layers)]
    writer.add_head_count_kv(twin.kv_heads)
    writer.add_feed_forward_length(widths)
    writer.add_sliding_window(512)
    writer.add_sliding_window_pattern(slides)
    writer.add_shared_kv_layers(twin.layers - first_shared)
    writer.add_embedding_length_per_layer_input(layer_input)
    writer.add_key_length_swa(windowed_size)
    writer.add_value_length_swa(windowed_size)
    writer.add_rope_dimension_count(twin.head_size)
    writer.add_rope_dimension_count_swa(windowed_size)
    writer.add_rope_freq_base_swa(1e4)
    writer.add_final_logit_softcapping(30)
    writer.add_tensor("rope_freqs.weight", np.array([1] * 64 + [1e30] * 192, np.float32))

    def shapes_of(layer: int) -> Shapes:
        head_size = windowed_size if slides[layer] else twin.head_size
        own = twin._replace(head_size=head_size, mlp_width=widths[layer])
        shapes = own.attention() | own.mlp()
        if layer >= first_shared:
            del shapes["attn_k"], shapes["attn_v"], shapes["attn_k_norm"]
        for norm in ("post_attention_norm", "post_ffw_norm", "post_norm"):
            shapes[norm] = (twin.width,)
        return shapes | {
            "inp_gate": (layer_input, twin.width),
            "proj": (twin.width, layer_input),
            "layer_output_scale": (1,),
        }

    return shapes_of


PER_LAYER_INPUTS = {
    "per_layer_token_embd": (262144, 35 * 256),
    "per_layer_model_proj": (35 * 256, 1536),
    "per_layer_proj_norm": (256,),
}
TWINS = {
    QWEN3: Twin("qwen3", 28, 2048, 6144, 16, 8, 128, "qwen2", 151936, _qwen3),
    LFM2: Twin("lfm2", 16, 2048, 8192, 32, 8, 64, "gpt-2", 65536, _lfm2, "token_embd_norm"),
    GEMMA3: Twin("gemma3", 26, 1152, 6912, 4, 1, 256, "qwen2", 262144, _gemma3),
    QWEN35: Twin("qwen35", 24, 1024, 3584, 8, 2, 256, "qwen35", 248320, _qwen35),
    GEMMA4: Twin(
        "gemma4",
        35,
        1536,
        6144,
        8,
        1,
        512,
        "gemma-4",
        262144,
        _gemma4,
        other_tensors=PER_LAYER_INPUTS,
    ),
}
TWINS[QWEN35_WITH_HEAD] = TWINS[QWEN35]._replace(head_layers=1)
TWINS[SURYA] = TWINS[QWEN35]._replace(vision_template="Qwen3.5-4B.jinja")


def write(twin: Twin, path: Path, vocabularies: Path) -> None:
    """`vocabularies` is the peer's folder of GGUF files that have only a tokenizer."""
    writer = gguf.GGUFWriter(path, twin.architecture)
    added = []
    if twin.vision_template:
        added = IMAGE_TOKENS
        writer.add_chat_template((vocabularies / "templates" / twin.vision_template).read_text())
    source = vocabularies / f"ggml-vocab-{twin.vocabulary}.gguf"
    _add_tokenizer(writer, source, twin.vocab_size, added)
    writer.add_block_count(twin.layers + twin.head_layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(twin.width)
    writer.add_head_count(twin.heads)
    writer.add_key_length(twin.head_size)
    writer.add_value_length(twin.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    shapes_of = twin.describe(twin, writer)

    rng = np.random.default_rng(0)

    @functools.cache  # All layers have the same values, which spares memory.
    def values_of(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.full(shape, -0.1 if name == "ssm_a" else 1, np.float32)
        rows = 0.02 * rng.standard_normal((min(shape[0], DISTINCT_ROWS), shape[1]), np.float32)
        return np.resize(rows.astype(np.float32 if name in FLOAT32 else np.float16), shape)

    def add(prefix: str, name: str, shape: tuple[int, ...]) -> None:
        suffix = "" if name in ("ssm_a", "ssm_dt.bias") else ".weight"
        writer.add_tensor(prefix + name + suffix, values_of(name, shape))

    add("", "token_embd", (twin.vocab_size, twin.width))
    add("", twin.final_norm, (twin.width,))
    for name, shape in (twin.other_tensors or {}).items():
        add("", name, shape)
    for layer in range(twin.layers + twin.head_layers):
        for name, shape in shapes_of(layer).items():
            add(f"blk.{layer}.", name, shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path, size: int, added: list[str]) -> None:
    """The `added` control tokens follow the file's own, if it lacks them."""
    fields = gguf.GGUFReader(source).fields
    tokens = fields["tokenizer.ggml.tokens"].contents()
    added = [token for token in added if token not in tokens]
    padding = [f"[PAD{token}]" for token in range(len(tokens) + len(added), size)]
    for name, field in fields.items():
        if not name.startswith("tokenizer.") or name in writer.kv_data[0]:
            continue
        value = field.contents()
        if name == "tokenizer.ggml.tokens":
            value += added + padding
        elif name == "tokenizer.ggml.token_type":
            value += [int(gguf.TokenType.CONTROL)] * len(added)
            value += [int(gguf.TokenType.UNUSED)] * len(padding)
        writer.add_key_value(name, value, *field.types[:2])
