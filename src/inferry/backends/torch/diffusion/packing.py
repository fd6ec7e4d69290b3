"""Which of a part's linear layers are packed, and what runs them."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from inferry import _native
from inferry.backends.native import machine, panels
from inferry.backends.native.products import Products
from inferry.backends.native.weights import Layout, Weight
from inferry.backends.torch.diffusion.layers import ExpandingLinear, NativeLinear, PackedLinear
from inferry.checkpoints.tensors import Tensors
from inferry.core.events import Progress

FORMATS = {"q8": panels.Q8, "q4": panels.Q4}
# The layers outside the numbered blocks are few, and every output passes through them.
IN_A_BLOCK = re.compile(r"\.\d+\.")


class LoadContext(NamedTuple):
    """What reading a part's weights takes."""

    pool: _native.Pool
    disk_quota: int
    pulse: Callable[[], None]
    on_progress: Callable[[Progress], None]


class PackedLayers:
    """The linear layers of one part that are stored packed, or that `quant` packs."""

    def __init__(
        self,
        part: str,
        tensors: Tensors,
        linears: Mapping[str, str],
        quant: str | None,
        device: torch.device,
    ) -> None:
        """`linears` gives the stored name of each linear layer's weight."""
        self._tensors = tensors
        self._device = device
        self.weights: dict[str, Weight] = {}
        for module, name in linears.items():
            stored = tensors.format_of(name)
            rows, columns = tensors.stored[name].shape
            if stored.coding == "codes":
                self.weights[module] = Weight(((name, rows),), columns, stored, copied=True)
            elif quant in FORMATS and IN_A_BLOCK.search(module):
                self.weights[module] = Weight(((name, rows),), columns, FORMATS[quant])
        packs_floats = not all(weight.copied for weight in self.weights.values())
        self.types = tensors.quantized_types()[:1]
        if packs_floats:
            self.types.append(str(quant))
        self.size = Layout(self.weights.values()).size
        self._expanding: dict[str, ExpandingLinear] = {}
        label = f"{' and '.join(self.types)} ({part})"
        self._products = Products(tensors, self.weights, label) if runs_natively(device) else None

    def stand_in(self, module: str, linear: torch.nn.Linear) -> PackedLinear:
        """The packed layer that takes the place of a `Linear`."""
        if self._products:
            return NativeLinear(linear, partial(self._products.multiply, module))
        self._expanding[module] = ExpandingLinear(linear, self.weights[module].format)
        return self._expanding[module]

    def load(self, context: LoadContext) -> None:
        if self._products and self.weights:
            self._products.load(context.pool, context.disk_quota, context.on_progress)
        for module, layer in self._expanding.items():
            context.pulse()
            weight = self.weights[module]
            if weight.copied:
                coded = weight.read_coded(self._tensors, 0, weight.rows)
            else:
                rows = weight.read(self._tensors, 0, weight.rows)
                fastest = machine.fastest()
                importance = np.ones(rows.shape[1], np.float32)
                coded = panels.quantize(rows, importance, weight.format.bits, fastest, context.pool)
            layer.load(coded, self._device)

    def release(self) -> None:
        if self._products:
            self._products.release()
        for layer in self._expanding.values():
            layer.release()


def runs_natively(device: torch.device) -> bool:
    return bool(device.type == "cpu")
