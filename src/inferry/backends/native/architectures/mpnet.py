"""MPNet: RoBERTa's positions, and a learnt bias by distance that every layer adds to its scores."""

import functools

from inferry.backends.native.architectures.encoder import LayerNames
from inferry.backends.native.architectures.fields import Size
from inferry.backends.native.architectures.roberta import Roberta
from inferry.backends.native.graph import Graph, Value
from inferry.backends.native.graph.attention import DistanceBias
from inferry.checkpoints.tensors import Tensor

BIAS_TABLE = "encoder.relative_attention_bias.weight"
BUCKETS = 32  # Half are for the keys before the query, and half for those after it.
EXACT_DISTANCES = 8


class MpNet(Roberta, frozen=True, kw_only=True):
    relative_attention_num_buckets: Size = BUCKETS

    model_types = ("mpnet",)
    root = "mpnet"
    names = LayerNames(
        stack="encoder.layer",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        output_norm="output.LayerNorm",
    )

    @property
    def token_types(self) -> int:
        return 0

    @property
    def padding_token(self) -> int:
        """transformers fixes it, whatever the configuration says."""
        return 1

    def unsupported_feature(self) -> str | None:
        if self.relative_attention_num_buckets != BUCKETS:
            return f"{self.relative_attention_num_buckets} buckets of distances"
        return super().unsupported_feature()

    def attend(self, graph: Graph, qkv: Value) -> Value:
        table = self.root_in(graph.tensors) + BIAS_TABLE
        bias = DistanceBias(table, BUCKETS, _buckets(self.max_position_embeddings))
        return graph.attention(qkv, self.heads, causal=False, distance_bias=bias)

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: tensor.as_vector() if name.endswith(BIAS_TABLE) else tensor
            for name, tensor in tensors.items()
        }


@functools.cache
def _buckets(length: int) -> tuple[int, ...]:
    return tuple(_bucket(ahead) for ahead in range(1 - length, length))


def _bucket(ahead: int) -> int:
    """Short distances have a bucket each. After them, one begins at every factor of √2."""
    distance = abs(ahead)
    bucket = distance
    if distance >= EXACT_DISTANCES:
        half_doublings = (distance**2 // EXACT_DISTANCES**2).bit_length() - 1
        bucket = min(EXACT_DISTANCES + half_doublings, BUCKETS // 2 - 1)
    return bucket + BUCKETS // 2 if ahead > 0 else bucket
