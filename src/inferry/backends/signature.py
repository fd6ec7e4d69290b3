"""The inputs and outputs that a transformers model's configuration implies."""

from inferry.backends.encoder import BOXES, ENDS, HIDDEN, LOGITS, STARTS
from inferry.checkpoints.kinds import Head
from inferry.core.results import TensorInfo


def token_inputs(*names: str) -> list[TensorInfo]:
    return [TensorInfo(name, "int64", ["batch", "tokens"]) for name in names]


def model_outputs(head: Head | None, labels: int, width: int | None) -> list[TensorInfo]:
    """The head's outputs, and each token's vector too if the model can give one of `width`."""
    shapes: dict[Head | None, dict[str, list[int | str]]] = {
        None: {},
        "sequence": {LOGITS: [labels]},
        "verdict": {LOGITS: [1]},
        "token": {LOGITS: ["tokens", labels]},
        "span": {STARTS: ["tokens"], ENDS: ["tokens"]},
        "image": {LOGITS: [labels]},
        "detection": {LOGITS: ["queries", "classes"], BOXES: ["queries", 4]},
    }
    outputs = shapes[head]
    if width:
        outputs[HIDDEN] = ["tokens", width]
    return [TensorInfo(name, "float32", ["batch", *shape]) for name, shape in outputs.items()]
