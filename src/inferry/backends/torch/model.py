"""What the torch backends for text and for pipelines share."""

import torch

from inferry.backends.torch import device as devices
from inferry.backends.torch import quantization
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tensors import Tensors
from inferry.core.results import Cost


class TorchModel:
    """One of transformers' models, whole, on one device and in one float type."""

    instruction_set = ""
    working_bytes = devices.LIBRARY_BYTES + 512 * 2**20

    def __init__(
        self, checkpoint: Checkpoint, tensors: Tensors, device: torch.device, dtype: torch.dtype
    ) -> None:
        quantization.check_tensors(checkpoint, tensors)
        devices.configure(device)
        self._checkpoint = checkpoint
        self._device = device
        self._dtype = dtype
        self.device = str(device)
        self.precision = devices.NAMES[dtype]
        self.weight_bytes: int = tensors.count() * dtype.itemsize
        if quantization.stays_packed(checkpoint):
            self.weight_bytes = sum(path.stat().st_size for path in checkpoint.weight_paths())

    def use_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def trim(self) -> None:
        devices.release(self._device)

    def take_profile(self) -> dict[str, Cost]:
        return {}
