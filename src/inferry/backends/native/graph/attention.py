"""Attention, and its rotary tables."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inferry import _native
from inferry.backends.native.cache_plan import LayerCache
from inferry.backends.native.compiler import PlanBuilder, Value
from inferry.backends.native.graph.plain import PlainOps
from inferry.backends.native.graph.recorder import require
from inferry.backends.native.panels import Floats
from inferry.backends.native.precision import Precision
from inferry.backends.native.weight_set import Norm
from inferry.checkpoints.tensors import Tensors
from inferry.core.cache_layout import CacheGroup


class Heads(NamedTuple):
    """The shape of one layer's attention."""

    queries: int
    key_values: int  # Each serves an equal share of the query heads.
    size: int


class ScaleGrowth(NamedTuple):
    """Multiplies attention's scale by 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int


class DistanceBias(NamedTuple):
    """A learnt term in each score, which depends on how far the key is from the query."""

    name: str  # Of a vector that has a value for each bucket and head, bucket by bucket.
    bucket_count: int
    # The bucket of each distance, from 1 - n to n - 1 for texts of up to n tokens.
    buckets: tuple[int, ...]


class AttentionOps(PlainOps):
    """The ops that look at the keys and values of other tokens."""

    def __init__(self, tensors: Tensors, precision: Precision) -> None:
        super().__init__(tensors, precision)
        # Where every run has whole texts, as in an embedder, causal attention needs no cache.
        self.has_cache = True
        self.uncached_block_bytes = 0  # The most keys and values that one layer holds meanwhile.
        self._attention_caches: dict[Value, LayerCache] = {}  # By the attention's output.

    def rotary_table(self, frequencies: Floats, scale: float, axes: Sequence[int] = ()) -> Value:
        """Each position's cosines and sines. Layers that ask for the same table share it.

        `axes` says, for each frequency, which of a run's other lists of ids has its positions.
        """

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.rotary_table("rotary table", out, frequencies, scale, axes)

        key = ("rotary", frequencies.tobytes(), scale, tuple(axes))
        return self._once(key, lambda: self._record(2 * len(frequencies), [], emit))

    def attention(
        self,
        qkv: Value,
        heads: Heads,
        *,
        rotary: Value | None = None,
        causal: bool = True,
        window: int | None = None,
        scale: float | None = None,
        scale_growth: ScaleGrowth | None = None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        value_norm: Norm | None = None,
        sinks: str | None = None,
        keys_as_values: bool = False,
        keys_from: Value | None = None,
        distance_bias: DistanceBias | None = None,
    ) -> Value:
        """Grouped-query attention. A row of `qkv` has the queries, keys and values, in that order.

        Causal attention keeps its keys and values in the cache: all of them, or the last `window`.
        Otherwise a `window` reaches as far ahead as behind, and counts the token itself both times.
        A `rotary` table that is narrower than a head rotates only its first dimensions. `scale` is
        1/√(head size) by default. `sinks` names a tensor with one more score for each head, which
        takes its share of the softmax and has no value.

        With `keys_as_values`, `qkv` has no values: they are the keys before any norm or rotation.
        With `keys_from`, which is the output of an earlier attention, it reads that layer's keys
        and values, and `qkv` has only queries. Those may be of the selected rows alone.
        """
        is_cached = causal and self.has_cache
        require(is_cached or not keys_from, "shared keys need a cache")
        require(
            not (keys_from and (key_norm or value_norm)),
            "shared keys were normalized by their own layer",
        )
        require(bool(keys_from) or not qkv.is_selected, "every row's keys must reach the cache")
        require(not rotary or rotary.width <= heads.size, "a rotary table must fit a head")
        input_heads = heads.queries
        if not keys_from:
            input_heads += heads.key_values if keys_as_values else 2 * heads.key_values
        require(qkv.width == input_heads * heads.size, "attention's input must have its heads")
        if rotary and qkv.is_selected:
            rotary = self.select_outputs(rotary)
        query_weights, key_weights, value_weights = (
            self.weights.norm(norm, heads.size) if norm else None
            for norm in (query_norm, key_norm, value_norm)
        )
        sink_scores = self.weights.vector({sinks: heads.queries}) if sinks else None
        cache = self._attention_cache(heads, window, keys_from) if is_cached else None
        if not is_cached:
            self.uncached_block_bytes = max(self.uncached_block_bytes, self._block_bytes(heads))
        if distance_bias:
            size = distance_bias.bucket_count * heads.queries
            bias_weights = self.weights.vector({distance_bias.name: size})

        def bias_by_head(builder: PlanBuilder) -> Floats | None:
            if distance_bias is None:
                return None
            by_bucket = builder.vector(bias_weights)[:size].reshape(-1, heads.queries)
            return np.ascontiguousarray(by_bucket[list(distance_bias.buckets)].T)

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.attention(
                "attention",
                out,
                builder.tensor(qkv),
                builder.tensor(rotary),
                builder.cache_parts[cache] if cache else None,
                cache_bits=self._precision.cache_bits,
                heads=heads.queries,
                kv_heads=heads.key_values,
                head_size=heads.size,
                scale=heads.size**-0.5 if scale is None else scale,
                window=window,
                query_norm=builder.optional_norm(query_weights),
                key_norm=builder.optional_norm(key_weights),
                value_norm=builder.optional_norm(value_weights),
                shares_cache=keys_from is not None,
                selected=qkv.is_selected,
                keys_as_values=keys_as_values,
                rotated=rotary.width if rotary else None,
                sinks=builder.vector(sink_scores)[: heads.queries] if sink_scores else None,
                scale_growth=scale_growth,
                causal=causal,
                distance_bias=bias_by_head(builder),
            )

        output = self._record(heads.queries * heads.size, [qkv, rotary], emit)
        if cache:
            self._attention_caches[output] = cache
        return output

    def _block_bytes(self, heads: Heads) -> int:
        return heads.key_values * _native.head_bytes(heads.size, self._precision.cache_bits)

    def _attention_cache(
        self, heads: Heads, window: int | None, keys_from: Value | None
    ) -> LayerCache:
        group = CacheGroup("window", window=window) if window else CacheGroup("full")
        size = self._block_bytes(heads)
        if keys_from is None:
            self.layer_caches.append(LayerCache(group, size))
            return self.layer_caches[-1]
        shared = self._attention_caches[keys_from]
        require(
            (shared.group, shared.size) == (group, size),
            "layers that share keys must have the same window and key-value heads",
        )
        return shared
