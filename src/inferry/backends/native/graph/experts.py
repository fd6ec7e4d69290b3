"""A mixture of experts: each token goes through a few of a layer's many MLPs."""

from typing import NamedTuple

import numpy as np

from inferry import _native
from inferry._native import Activation
from inferry.backends.native.compiler import PlanBuilder, Value
from inferry.backends.native.graph.products import ProductOps
from inferry.backends.native.graph.recorder import require
from inferry.backends.native.weight_set import Norm


class Router(NamedTuple):
    """How a token's logits choose its experts, and weigh them."""

    chosen: int
    sigmoid: bool = False  # Otherwise the scores are a softmax of the logits.
    normalizes: bool = True  # Whether the chosen scores are divided by their sum.
    scale: float = 1.0  # On every weight.
    # Tensors with a value for each expert.
    choice_bias: str | None = None  # Added to a sigmoid's score for the choice alone.
    expert_scales: str | None = None  # On its weight.


class Routing(NamedTuple):
    """Each token's experts and their weights."""

    choices: Value
    experts: int
    chosen: int

    def native(self, builder: PlanBuilder) -> _native.Mixture:
        return _native.Mixture(builder.tensor(self.choices), self.experts, self.chosen)


class _ExpertProduct(NamedTuple):
    """What is fused with the experts' products."""

    bias: bool
    norm: Norm | None = None
    activation: Activation = Activation.NONE
    up_activation: Activation = Activation.NONE
    factor: Value | None = None
    reads_slots: bool = False  # Whether the input has a row for each choice, or for each token.


class ExpertOps(ProductOps):
    """Routing, and the experts' products."""

    def route(self, logits: Value, router: Router) -> Routing:
        experts = logits.width
        require(router.chosen <= experts, "a token cannot choose more experts than there are")
        choice_bias, expert_scales = (
            self.weights.vector({name: experts}) if name else None
            for name in (router.choice_bias, router.expert_scales)
        )

        def emit(builder: PlanBuilder, out: int) -> None:
            scales = np.full(experts, router.scale, np.float32)
            if expert_scales:
                scales *= builder.vector(expert_scales)[:experts]
            builder.plan.route(
                "router",
                out,
                builder.tensor(logits),
                router.chosen,
                scales,
                sigmoid=router.sigmoid,
                normalizes=router.normalizes,
                choice_bias=builder.vector(choice_bias)[:experts] if choice_bias else None,
            )

        return Routing(self._record(2 * router.chosen, [logits], emit), experts, router.chosen)

    def experts(
        self,
        x: Value,
        routing: Routing,
        name: str,
        width: int,
        *,
        activation: Activation,
        up_activation: Activation = Activation.NONE,
        norm: Norm | None = None,
        bias: bool = False,
        residual: Value | None = None,
    ) -> Value:
        """The weighted sum of the chosen experts' gated MLPs, plus any residual.

        The modules `gate_proj`, `up_proj` and `down_proj` under `name` are stacks, with a matrix
        for each expert. `width` is that of one expert's gate.
        """
        gate, up, down = (f"{name}.{module}_proj" for module in ("gate", "up", "down"))
        label = "experts' gate and up"
        if self.weights.are_alike(gate, up):
            options = _ExpertProduct(bias, norm, activation, up_activation)
            hidden = self._expert_product(label, x, routing, [gate, up], width, options)
        else:  # Weights of different formats cannot be interleaved in one matrix.
            options = _ExpertProduct(bias, norm, up_activation)
            factor = self._expert_product(label, x, routing, [up], width, options)
            options = _ExpertProduct(bias, norm, activation, factor=factor)
            hidden = self._expert_product(label, x, routing, [gate], width, options)
        options = _ExpertProduct(bias, reads_slots=True)
        outputs = self._expert_product("experts' down", hidden, routing, [down], x.width, options)

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.mix_experts(
                "experts' sum",
                out,
                builder.tensor(outputs),
                routing.native(builder),
                builder.tensor(residual),
            )

        return self._record(x.width, [outputs, routing.choices, residual], emit)

    def _expert_product(
        self,
        label: str,
        x: Value,
        routing: Routing,
        modules: list[str],
        width: int,
        options: _ExpertProduct,
    ) -> Value:
        """It has a row for each of each token's choices. Two modules are a gate and its factor."""
        gated = len(modules) == 2
        x, input_norm = self._input_for(modules, x, options.norm)
        norm = self.weights.norm(input_norm, x.width) if input_norm else None
        rows = dict.fromkeys(modules, width)
        (matrix,) = self.weights.matrices(
            rows, (x.width,), "layers", gated, input_norm, routing.experts
        )
        biases = None
        if options.bias:
            parts = {f"{name}.bias": width for name in modules}
            biases = self.weights.vector(parts, gated, routing.experts)

        def emit(builder: PlanBuilder, out: int) -> None:
            builder.plan.expert_linear(
                label,
                out,
                builder.tensor(x),
                builder.matrix(matrix),
                routing.native(builder),
                reads_slots=options.reads_slots,
                factor=builder.tensor(options.factor),
                norm=builder.optional_norm(norm),
                bias=builder.vector(biases) if biases else None,
                activation=options.activation,
                gated=gated,
                up_activation=options.up_activation,
            )

        self.work.own_bytes += sum(matrix.sizes) * routing.chosen // routing.experts
        if not x.is_selected:
            self.work.products += routing.chosen * len(modules) * width * x.width
        inputs = [x, routing.choices, options.factor]
        return self._record(width, inputs, emit, rows_per_token=routing.chosen)
