import io

import sentencepiece

from tests.support import PROSE
from tests.support.families.base import Family


def gemmas_kind_of_vocabulary():
    """SentencePiece with no space before a text, and with runs of spaces as pieces of their own."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE[:50000].splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=604,
        byte_fallback=True,
        split_digits=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["\n", "\n\n", "▁▁", "▁▁▁▁"],
        control_symbols=["<|end|>"],
        minloglevel=2,
    )
    return model.getvalue()


class Gemma3(Family):
    gguf_architecture = "gemma3"
    # The converter assumes Gemma's own pattern of windows.
    peer_fields = {"num_hidden_layers": 7, "layer_types": None}

    def prepare_for_peer(self, folder):
        (folder / "tokenizer.model").write_bytes(gemmas_kind_of_vocabulary())
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (folder / name).unlink()

    def gguf_tensors(self, key, values, config):
        return super().gguf_tensors(key, values + 1 if "norm" in key else values, config)

    def write_layers(self, writer, config):
        super().write_layers(writer, config)
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(["sliding" in kind for kind in config.layer_types])

    def write_rope(self, writer, model, rope):
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        super().write_rope(writer, model, rope["full_attention"])


TWINS = {
    "gemma3": Gemma3(
        "gemma3_text",
        num_hidden_layers=3,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        sliding_window=70,
        head_dim=64,
        query_pre_attn_scalar=64,
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 5e3},
            "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
        },
    )
}
