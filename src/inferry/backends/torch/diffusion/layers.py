"""Layers whose weights stay packed, or stay in their file."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from inferry.backends.native.panels import Floats, padded
from inferry.checkpoints.coding import Coded, Format
from inferry.checkpoints.tensors import Tensors

# So many rows of float32 stay in the processor's caches, and in memory that malloc reuses. The
# kernels' tiles of 6 rows, and their blocks of 48 or 120, divide it.
ROWS_AT_ONCE = 240


def row_chunks(count: int) -> list[slice]:
    """Splits rows into about equal chunks, since a short one costs as much to unpack for."""
    chunks = math.ceil(count / ROWS_AT_ONCE)
    return [slice(count * i // chunks, count * (i + 1) // chunks) for i in range(chunks)]


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class PackedLinear(torch.nn.Module):  # type: ignore[misc]
    """Stands in for a `Linear`, and takes over its bias."""

    weight = None  # Models ask for its type, where it is a tensor.

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.register_parameter("bias", linear.bias)


class NativeLinear(PackedLinear):
    """A packed layer on our CPU kernels, which round each input to 8 bits."""

    def __init__(self, linear: torch.nn.Linear, multiply: Callable[[Floats, Floats], None]) -> None:
        super().__init__(linear)
        self._multiply = multiply

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.in_features)
        if len(rows) <= ROWS_AT_ONCE:
            out = self._product(rows).to(x.dtype)
        else:
            out = x.new_empty(len(rows), self.out_features)
            for chunk in row_chunks(len(rows)):
                out[chunk] = self._product(rows[chunk])
        return out.reshape(*x.shape[:-1], self.out_features)

    def _product(self, rows: torch.Tensor) -> torch.Tensor:
        if padding := padded(self.in_features) - self.in_features:
            rows = functional.pad(rows, (0, padding))
        out = torch.empty(len(rows), padded(self.out_features), dtype=torch.float32)
        self._multiply(rows.float().contiguous().numpy(), out.numpy())
        out = out[:, : self.out_features].contiguous()
        return out if self.bias is None else out.add_(self.bias)


class _PackedWeight(NamedTuple):
    codes: torch.Tensor  # Several to a byte.
    shifts: torch.Tensor  # Where each code of a byte begins.
    scales: torch.Tensor
    offsets: torch.Tensor | None


class ExpandingLinear(PackedLinear):
    """A packed layer for a GPU, whose weights are floats only while it runs."""

    def __init__(self, linear: torch.nn.Linear, form: Format) -> None:
        super().__init__(linear)
        self._format = form
        self._field_bits = 1 << (form.bits - 1).bit_length()  # A whole number of them fill a byte.
        self._weight: _PackedWeight | None = None

    def load(self, coded: Coded, device: torch.device) -> None:
        """Packs the codes into whole bytes, and puts them on the device with their scales."""
        bits = self._field_bits
        fields = torch.from_numpy(coded.codes).unflatten(1, (-1, 8 // bits))
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
        packed = (fields << shifts).sum(2, dtype=torch.uint8)
        offsets = None if coded.offsets is None else from_numpy(coded.offsets).to(device)
        self._weight = _PackedWeight(
            packed.to(device), shifts.to(device), from_numpy(coded.scales).to(device), offsets
        )

    def release(self) -> None:
        self._weight = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        assert self._weight is not None
        form = self._format
        packed, shifts, scales, offsets = self._weight
        codes = (packed[..., None] >> shifts) & (2**self._field_bits - 1)
        if form.levels:
            codes = torch.tensor(form.levels, dtype=torch.int8, device=codes.device)[codes.int()]
        weight = codes.reshape(*scales.shape, form.block).float()
        if form.bits == 1 and form.zero_point:
            weight *= 2
        weight.sub_(form.zero_point).mul_(scales[..., None])
        if offsets is not None:
            weight += offsets[..., None]
        weight = weight.flatten(1)[: self.out_features, : self.in_features]
        return functional.linear(x, weight.to(x.dtype), self.bias)


class StoredEmbedding(torch.nn.Module):  # type: ignore[misc]
    """An embedding table that reads only a prompt's rows. All of klein's would take 0.8 GB."""

    def __init__(self, tensors: Tensors, name: str, dtype: torch.dtype) -> None:
        super().__init__()
        self._tensors = tensors
        self._name = name
        self._dtype = dtype

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        distinct, places = tokens.cpu().unique(return_inverse=True)
        rows = [self._tensors.read(self._name, token, token + 1) for token in distinct.tolist()]
        return torch.from_numpy(np.concatenate(rows))[places].to(tokens.device, self._dtype)
