"""The ops that keep a state of a fixed size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inferry import _native
from inferry._native import Activation
from inferry.backends.native import panels
from inferry.backends.native.cache_plan import LayerCache
from inferry.backends.native.compiler import PlanBuilder, Value
from inferry.backends.native.graph.recorder import Recorder, require
from inferry.backends.native.weight_set import Norm
from inferry.core.cache_layout import CacheGroup


class DeltaHeads(NamedTuple):
    """The shape of one layer's gated DeltaNet."""

    keys: int  # As many as there are query heads.
    key_size: int
    value_size: int
    key_head_of: Sequence[int]  # For each value head.

    @property
    def values(self) -> int:
        return len(self.key_head_of)

    @property
    def input_width(self) -> int:
        return 2 * self.keys * self.key_size + self.values * self.value_size


class RecurrentOps(Recorder):
    """Short convolutions and the gated DeltaNet."""

    def convolution(
        self,
        x: Value,
        name: str,
        taps: int,
        *,
        bias: bool = False,
        activation: Activation = Activation.NONE,
        gated: bool = False,
    ) -> Value:
        """A causal convolution over the last `taps` positions, for each column alone.

        The earlier of those rows are its recurrent state. If it is `gated`, a row of `x` has three
        equal parts: a factor on the signal, a factor on the output, and the signal.
        """
        channels = x.width // 3 if gated else x.width
        width = panels.padded(channels)
        require(not gated or x.width == 3 * width, "gated channels must be a multiple of 32")
        self.tensors.expect(f"{name}.weight", (channels, taps), ignoring_ones=True)
        biases = self.weights.vector({f"{name}.bias": channels}) if bias else None
        state = self._state((taps - 1) * width * np.float32().itemsize)

        def emit(builder: PlanBuilder, out: int) -> None:
            by_tap = self.tensors.read(f"{name}.weight", 0, channels).reshape(channels, taps).T
            builder.plan.convolution(
                "convolution",
                out,
                builder.tensor(x),
                np.ascontiguousarray(panels.pad(by_tap, taps, width)),
                builder.vector(biases) if biases else np.zeros(width, np.float32),
                builder.cache_parts[state],
                activation,
                gated,
            )

        return self._record(channels, [x], emit)

    def delta_net(
        self,
        qkv: Value,
        heads: DeltaHeads,
        *,
        gate: Value,
        rates: Value,
        decays: Value,
        decay_scales: str,
        decay_biases: str,
        norm: Norm,
    ) -> Value:
        """Gated DeltaNet. A row of `qkv` has the queries, keys and values, in that order.

        Each value head keeps a matrix that recalls a value from a key. A token shrinks it by
        exp(decay_scale * softplus(decay + decay_bias)), corrects it at the rate sigmoid(rate), and
        reads it with the query. The head's output goes through `norm`, and is multiplied by the
        SiLU of `gate`. `decay_scales` and `decay_biases` name tensors.
        """
        width = heads.values * heads.value_size
        widths = (qkv.width, gate.width, rates.width, decays.width)
        require(
            widths == (heads.input_width, width, heads.values, heads.values),
            "a DeltaNet's inputs must have its heads",
        )
        scales = self.weights.vector({decay_scales: heads.values})
        biases = self.weights.vector({decay_biases: heads.values})
        norm_weights = self.weights.norm(norm, heads.value_size)
        # A whole layer's state would be larger than a page.
        state_bytes = _native.delta_state_bytes(heads.key_size, heads.value_size)
        states = [self._state(state_bytes) for _ in range(heads.values)]

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.delta_net(
                "delta rule",
                out,
                builder.tensor(qkv),
                [builder.cache_parts[state] for state in states],
                gate=builder.tensor(gate),
                rates=builder.tensor(rates),
                decays=builder.tensor(decays),
                key_heads=heads.keys,
                key_size=heads.key_size,
                key_head_of=heads.key_head_of,
                decay_scales=builder.vector(scales)[: heads.values],
                decay_biases=builder.vector(biases)[: heads.values],
                norm=builder.norm(norm_weights),
            )

        return self._record(width, [qkv, gate, rates, decays], emit)

    def _state(self, size: int) -> LayerCache:
        self.work.own_bytes += size  # A step saves the state after each drafted token.
        self.layer_caches.append(LayerCache(CacheGroup("recurrent"), size))
        return self.layer_caches[-1]
