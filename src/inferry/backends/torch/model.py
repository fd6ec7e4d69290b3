"""What the torch backends for text and for pipelines share."""

import torch

from inferry.backends.torch import device as devices
from inferry.core.results import Cost


class TorchModel:
    """One of transformers' models, whole, on one device and in one float type."""

    instruction_set = ""
    working_bytes = devices.LIBRARY_BYTES + 512 * 2**20

    def __init__(self, device: torch.device, dtype: torch.dtype, parameters: int) -> None:
        self._device = device
        self._dtype = dtype
        self.device = str(device)
        self.precision = devices.NAMES[dtype]
        self.weight_bytes: int = parameters * dtype.itemsize

    def use_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def trim(self) -> None:
        devices.release(self._device)

    def take_profile(self) -> dict[str, Cost]:
        return {}
