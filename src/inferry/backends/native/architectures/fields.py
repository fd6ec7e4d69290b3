"""Kinds of value that the configurations of all architectures share."""

from typing import Annotated

import msgspec

from inferry.backends.native.graph import Activation

Size = Annotated[int, msgspec.Meta(gt=0, le=2**23)]
LayerCount = Annotated[int, msgspec.Meta(gt=0, le=2**10)]
Length = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]  # In tokens.
Epsilon = Annotated[float, msgspec.Meta(ge=0, le=1)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]

ACTIVATIONS = {  # By transformers' names.
    "gelu": Activation.GELU,
    "gelu_python": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "relu2": Activation.RELU_SQUARED,
    "silu": Activation.SILU,
    "swish": Activation.SILU,
}
