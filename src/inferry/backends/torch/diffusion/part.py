"""One part of a pipeline: a module that always exists, and weights that come and go."""

import math
import re
from functools import partial
from typing import Any

import torch

from inferry.backends.torch.diffusion.layers import StoredEmbedding, from_numpy
from inferry.backends.torch.diffusion.packing import IN_A_BLOCK, LoadContext, PackedLayers
from inferry.checkpoints.coding import Coded
from inferry.checkpoints.tensors import Tensors
from inferry.core.errors import CheckpointError

BATCH_VALUES = 2**21  # A tensor is read in pieces, so that it is never in memory twice.
# Words that one release or tool has in a tensor's name, and another lacks.
OPTIONAL = re.compile(r"\b(model|text_model|vision_model|timestep_embedder)\.|(?<=to_out\.)0\.")
OLD_NAMES = {
    ".query.": ".to_q.",
    ".key.": ".to_k.",
    ".value.": ".to_v.",
    ".proj_attn.": ".to_out.",
    "encoder.embed_tokens.": "shared.",
}


def _spelling(name: str) -> str:
    """A tensor's name in one form, whichever release or tool wrote it."""
    for old, new in OLD_NAMES.items():
        name = name.replace(old, new)
    return OPTIONAL.sub("", name)


class Part:
    """A text encoder, a denoiser or a VAE, whose weights can be loaded and released.

    Making one checks every tensor's name, shape and type. It reads only the module's buffers, such
    as a batch norm's statistics.
    """

    def __init__(
        self,
        name: str,
        module: Any,
        tensors: Tensors,
        dtype: torch.dtype,
        device: torch.device,
        quant: str | None,
    ) -> None:
        self.name = name
        self.module = module.eval().requires_grad_(False)
        self.loaded = False
        self._tensors = tensors
        self._device = device
        self._dtype = dtype
        self._fingerprint = tensors.fingerprint()
        self._spelled = {_spelling(each): each for each in tensors.stored}
        # The file's name for each of the module's tensors.
        self._stored_names = {
            key: self._find(key, value)
            for key, value in module.state_dict().items()
            if value.is_floating_point()
        }
        self.shapes = {
            key: tuple(layer.weight.shape)
            for key, layer in module.named_modules()
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)
        }
        if name.startswith("text_encoder"):
            table = module.get_input_embeddings()
            key = next(key for key, layer in module.named_modules() if layer is table)
            stored = self._stored_names[f"{key}.weight"]
            module.set_input_embeddings(StoredEmbedding(tensors, stored, dtype))
        linears = {
            key: self._stored_names[f"{key}.weight"]
            for key, shape in self.shapes.items()
            if len(shape) == 2
        }
        self.packed = PackedLayers(name, tensors, linears, quant, device)
        for key in self.packed.weights:
            module.set_submodule(key, self.packed.stand_in(key, module.get_submodule(key)))
        # For each parameter that is left, what stands in for it while it is not loaded.
        self._placeholders = {
            key: torch.empty_like(value, dtype=self._type_of(key), device="meta")
            for key, value in module.named_parameters()
        }
        self._read_on_use: list[str] = []  # The weights that are there only while their layer runs.
        self.size = self.packed.size + sum(each.nbytes for each in self._placeholders.values())
        for key, buffer in list(module.named_buffers()):
            value = self._read(key, dtype) if key in self._stored_names else buffer.to(device)
            self._set(key, value)
        self.release()

    def load(self, context: LoadContext) -> None:
        """Reads the weights, unless they are loaded. After an error, the part must be released."""
        self._check_unchanged()
        if self.loaded:
            return
        self.packed.load(context)
        for key in self._placeholders:
            context.pulse()
            if key not in self._read_on_use:
                self._fill(key)
        self.loaded = True

    def release(self) -> None:
        self.loaded = False
        self.packed.release()
        for key in self._placeholders:
            self._drop(key)

    def read_outer_layers_on_use(self) -> None:
        """From now on, the linear layers outside the blocks hold weights only while they run.

        They run briefly, and are a quarter of a ternary klein's bytes.
        """
        for name, shape in self.shapes.items():
            key = f"{name}.weight"
            layer = self.module.get_submodule(name)
            if len(shape) == 2 and key in self._placeholders and not IN_A_BLOCK.search(name):
                self._read_on_use.append(key)
                layer.register_forward_pre_hook(partial(self._fill, key))
                layer.register_forward_hook(partial(self._drop, key))

    def _fill(self, key: str, *_: object) -> None:
        value = self._read(key, self._placeholders[key].dtype)
        self._set(key, torch.nn.Parameter(value, requires_grad=False))

    def _drop(self, key: str, *_: object) -> None:
        self._set(key, torch.nn.Parameter(self._placeholders[key], requires_grad=False))

    def _find(self, key: str, value: torch.Tensor) -> str:
        """The file's name for one of the module's tensors, which must have the same shape."""
        stored = self._spelled.get(_spelling(key))
        if stored is None:
            raise CheckpointError(f"the {self.name} of {self._tensors.source} lacks {key}")
        self._tensors.expect(stored, tuple(value.shape))
        return stored

    def _type_of(self, key: str) -> torch.dtype:
        """A parameter's float type. Some layers overflow float16, and their models say which."""
        keep_precision = getattr(self.module, "_keep_in_fp32_modules", None) or ()
        if self._dtype == torch.float16 and any(each in key.split(".") for each in keep_precision):
            return torch.float32
        return self._dtype

    def _set(self, key: str, value: torch.Tensor) -> None:
        owner, _, field = key.rpartition(".")
        setattr(self.module.get_submodule(owner), field, value)

    def _read(self, key: str, dtype: torch.dtype) -> torch.Tensor:
        name = self._stored_names[key]
        stored = self._tensors.stored[name]
        value = torch.empty(stored.shape, dtype=dtype, device=self._device)
        rows = max(1, BATCH_VALUES // math.prod(stored.shape[1:]))
        for start in range(0, len(value), rows):
            stop = min(start + rows, len(value))
            piece = stored.read(start, stop)
            if isinstance(piece, Coded):
                piece = piece.values(self._tensors.format_of(name))
            value[start:stop] = from_numpy(piece)
        return value

    def _check_unchanged(self) -> None:
        """Refuses files that have changed, since weights are read long after their headers."""
        try:
            now = [each[:3] for each in self._tensors.fingerprint()]
            same = now == [each[:3] for each in self._fingerprint]
        except OSError:
            same = False
        if not same:
            raise CheckpointError(
                f"the files of the {self.name} of {self._tensors.source} have changed since it was "
                "opened; unload the model, and ask again"
            )
