"""The ops of a vision tower, which goes over a tile's patches a slice at a time."""

from inferry.backends.native.compiler import PlanBuilder, Value
from inferry.backends.native.graph.attention import AttentionOps, Heads
from inferry.backends.native.graph.recorder import require


class PatchOps(AttentionOps):
    """Attention in two ops, between which the plan keeps one layer's keys and values.

    A run has one slice of a sequence, and gives the whole length. Every slice must be stored before
    any attends.
    """

    def store_patches(self, keys_and_values: Value, heads: Heads, rotary: Value | None) -> Value:
        """Its output has no columns."""
        width = 2 * heads.key_values * heads.size
        require(keys_and_values.width == width, "attention's input must have its heads")
        return self._half_of_attention(keys_and_values, heads, rotary, stores=True)

    def attend_to_patches(self, queries: Value, heads: Heads, rotary: Value | None) -> Value:
        width = heads.queries * heads.size
        require(queries.width == width, "attention's input must have its heads")
        return self._half_of_attention(queries, heads, rotary, stores=False)

    def join_rows(self, x: Value, group: int) -> Value:
        """Lays every `group` rows side by side in one."""

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.join_rows("join", out, builder.tensor(x), x.width, group)

        return self._record(x.width * group, [x], emit)

    def _half_of_attention(
        self, x: Value, heads: Heads, rotary: Value | None, *, stores: bool
    ) -> Value:
        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.attention(
                "attention",
                out,
                builder.tensor(x),
                builder.tensor(rotary),
                None,
                cache_bits=self._precision.cache_bits,
                heads=heads.queries,
                kv_heads=heads.key_values,
                head_size=heads.size,
                scale=heads.size**-0.5,
                stores_only=stores,
                shares_cache=not stores,
            )

        return self._record(0 if stores else x.width, [x, rotary], emit)
