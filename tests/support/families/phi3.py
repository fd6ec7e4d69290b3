import json
import math

import numpy as np

from tests.support import twins
from tests.support.families.base import Family


class Phi3(Family):
    wide_fields = {"head_dim": 64, "max_position_embeddings": 4096}
    peer_fields = {"sliding_window": None}  # llama.cpp ignores Phi's window.

    def save(self, folder, **fields):
        """It rotates half of a head, and LongRoPE has a factor for each of those pairs."""
        shape = twins.SHAPE | fields
        pairs = shape["hidden_size"] // shape["num_attention_heads"] // 4
        rope = {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
            "short_factor": np.linspace(1, 2, pairs).tolist(),
            "long_factor": np.linspace(1.1, 30, pairs).tolist(),
        }
        return super().save(folder, **{"rope_parameters": rope} | fields)

    def prepare_for_peer(self, folder):
        path = folder / "tokenizer_config.json"
        settings = json.loads(path.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}
        path.write_text(json.dumps(settings | {"unk_token": "<s>"}))

    def write_layers(self, writer, config):
        super().write_layers(writer, config)
        writer.add_sliding_window(config.sliding_window or 0)

    def write_rope(self, writer, model, rope):
        super().write_rope(writer, model, rope)
        trained = rope["original_max_position_embeddings"]
        stretch = model.config.max_position_embeddings / trained
        writer.add_rope_dimension_count(2 * len(rope["long_factor"]))
        writer.add_rope_scaling_orig_ctx_len(trained)
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(stretch, trained)))
        for length in ("long", "short"):
            factors = np.array(rope[f"{length}_factor"], np.float32)
            writer.add_tensor(f"rope_factors_{length}.weight", factors)


TWINS = {
    "phi3": Phi3(
        "phi3", pad_token_id=None, sliding_window=70, original_max_position_embeddings=2048
    )
}
