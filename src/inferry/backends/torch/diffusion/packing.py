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


class Loading(NamedTuple):
    """What reading a part's weights takes."""

    pool: _native.Pool
    disk_quota: int
    pulse: Callable[[], None]
    on_progress: Callable[[Progress], None]


class PackedLayers:
    def __init__(
        self,
        part: str,
        tensors: Tensors,
        linears: Mapping[str, str],
        quant: str | None,
        device: torch.device,
    ) -> None:
        """`linears` gives the stored name of each linear layer's weight."""
        self._tensors, self._device = tensors, device
        self.weights: dict[str, Weight] = {}
        for module, name in linears.items():
            stored, (rows, columns) = tensors.format_of(name), tensors.stored[name].shape
            if stored.coding == "codes":
                self.weights[module] = Weight(((name, rows),), columns, stored, copied=True)
            elif quant in FORMATS and IN_A_BLOCK.search(module):
                self.weights[module] = Weight(((name, rows),), columns, FORMATS[quant])
        packs_floats = not all(weight.copied for weight in self.weights.values())
        self.types = tensors.quantized_types()[:1] + [str(quant)] * packs_floats
        self.size = Layout(self.weights.values()).size
        self._expanding: dict[str, ExpandingLinear] = {}
        label = f"{' and '.join(self.types)} ({part})"
        self._products = Products(tensors, self.weights, label) if runs_natively(device) else None

    def stand_in(self, module: str, linear: torch.nn.Linear) -> PackedLinear:
        if self._products:
            return NativeLinear(linear, partial(self._products.multiply, module))
        self._expanding[module] = ExpandingLinear(linear, self.weights[module].format)
        return self._expanding[module]

    def load(self, loading: Loading) -> None:
        if self._products and self.weights:
            self._products.load(loading.pool, loading.disk_quota, loading.on_progress)
        for module, layer in self._expanding.items():
            loading.pulse()
            weight = self.weights[module]
            if weight.copied:
                coded = weight.read_coded(self._tensors, 0, weight.rows)
            else:
                rows, fastest = weight.read(self._tensors, 0, weight.rows), machine.fastest()
                alike = np.ones(rows.shape[1], np.float32)
                coded = panels.quantize(rows, alike, weight.format.bits, fastest, loading.pool)
            layer.load(coded, self._device)

    def release(self) -> None:
        if self._products:
            self._products.release()
        for layer in self._expanding.values():
            layer.release()


def runs_natively(device: torch.device) -> bool:
    return bool(device.type == "cpu")
