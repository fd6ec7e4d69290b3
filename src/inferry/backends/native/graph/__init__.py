"""The ops that an architecture is written in. Its calls are recorded once, and become a plan."""

from inferry._native import Activation
from inferry.backends.native.compiler import Value
from inferry.backends.native.graph.attention import Heads, ScaleGrowth
from inferry.backends.native.graph.experts import ExpertOps, Router, Routing
from inferry.backends.native.graph.patches import PatchOps
from inferry.backends.native.graph.recurrent import DeltaHeads, RecurrentOps
from inferry.backends.native.weight_set import Norm

__all__ = [
    "Activation",
    "DeltaHeads",
    "Graph",
    "Heads",
    "Norm",
    "Router",
    "Routing",
    "ScaleGrowth",
    "Value",
]


class Graph(ExpertOps, PatchOps, RecurrentOps):
    """A model's computation, as a list of ops over rows of activations.

    A weight is named by its module in the checkpoint, without `.weight` or `.bias`. It is checked
    as it is named, and read only later. An op that remembers earlier tokens also declares what it
    keeps in the cache. Each file of this folder has one kind of op.
    """
