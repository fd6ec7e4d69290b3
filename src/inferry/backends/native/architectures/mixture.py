"""What the mixtures of experts have in common: their tensors' layouts, and their GGUF keys."""

import re
from typing import Annotated

import msgspec

from inferry.backends.native.graph import Graph, Norm, Router, Routing, Value
from inferry.checkpoints.tensors import Tensor, stack
from inferry.core.errors import CheckpointError

ExpertCount = Annotated[int, msgspec.Meta(gt=0, le=2**12)]

# How files end the name of a stack of experts, and which of ours that is.
STACKS = {
    "experts.gate_up_proj": "gate_up",
    "experts.gate_up_proj.weight": "gate_up",
    "experts.down_proj": "down",
    # Granite's.
    "input_linear.weight": "gate_up",
    "output_linear.weight": "down",
    # MLX's.
    "switch_mlp.gate_proj.weight": "gate",
    "switch_mlp.up_proj.weight": "up",
    "switch_mlp.down_proj.weight": "down",
}
# Other files have a tensor for each expert.
ONE_EXPERT = re.compile(r"(.+)\.experts\.(\d{1,6})\.(\w+)\.weight")
MODULES = {
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
}


def route(
    graph: Graph,
    x: Value,
    module: str,
    experts: int,
    router: Router,
    *,
    norm: Norm | None,
    bias: bool = False,
) -> Routing:
    """Chooses each token's experts. A close call is sensitive, so the router is not quantized."""
    logits = graph.linear(
        "router", x, {module: experts}, norm=norm, bias=bias, role="keep_precision"
    )
    return graph.route(logits, router)


def check_choice(experts: int, chosen: int) -> None:
    if chosen > experts:
        raise ValueError(f"a token cannot choose {chosen} of {experts} experts")


def stack_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives every layout of experts the stacks that `Graph.experts` names."""
    arranged: dict[str, Tensor] = {}
    singles: dict[str, dict[int, Tensor]] = {}
    for name, tensor in tensors.items():
        single = ONE_EXPERT.fullmatch(name)
        ending = next((each for each in STACKS if name.endswith(f".{each}")), None)
        if single and single[3] in MODULES:
            stack_name = _stack_name(single[1], MODULES[single[3]])
            singles.setdefault(stack_name, {})[int(single[2])] = tensor
        elif ending:
            arranged |= _split(name.removesuffix(f".{ending}"), STACKS[ending], tensor)
        else:
            arranged[name] = tensor
    for name, experts in singles.items():
        arranged[name] = _join(name, experts)
    return arranged


def gguf_modules(block: str, router: str) -> dict[str, str]:
    """GGUF's names for a mixture, given the names within a layer of its block and its router."""
    modules = {"blk.{}.ffn_gate_inp": "model.layers.{}." + router}
    for part in ("gate", "up", "gate_up", "down"):
        modules[f"blk.{{}}.ffn_{part}_exps"] = f"model.layers.{{}}.{block}.experts.{part}_proj"
    return modules


def _stack_name(block: str, part: str) -> str:
    return f"{block}.experts.{part}_proj.weight"


def _split(block: str, part: str, tensor: Tensor) -> dict[str, Tensor]:
    """In a fused stack, each expert has its gate's rows first."""
    if part != "gate_up":
        return {_stack_name(block, part): tensor}
    if len(tensor.shape) != 3:
        raise CheckpointError(
            f"{tensor.path} has the experts of {block} in the shape {tensor.shape}"
        )
    rows = tensor.shape[1]
    return {
        _stack_name(block, "gate"): tensor.rows_of_each(0, rows // 2),
        _stack_name(block, "up"): tensor.rows_of_each(rows // 2, rows),
    }


def _join(name: str, experts: dict[int, Tensor]) -> Tensor:
    first = experts[min(experts)]
    for number in range(len(experts)):
        if number not in experts or experts[number].shape != first.shape:
            raise CheckpointError(
                f"{first.path} lacks expert {number} of {name}, or has it in another shape"
            )
    return stack([experts[number] for number in range(len(experts))]).as_stack(len(experts))
