"""LoRAs as additions to layers' outputs. No weight changes, so packed layers take them too."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from inferry.backends.diffusion import Loras
from inferry.backends.torch.diffusion.part import Part
from inferry.checkpoints.lora import Target, spelling

# What a layer's name may begin with: diffusers' word for its part, kohya's, and others'.
DENOISER_PREFIXES = ("transformer.", "unet.", "lora_unet_", "lora_transformer_", "diffusion_model.")
PREFIXES = {
    "transformer": (*DENOISER_PREFIXES, ""),
    "unet": (*DENOISER_PREFIXES, ""),
    "text_encoder": ("text_encoder.", "lora_te_", "lora_te1_", "text_encoders.clip_l.transformer."),
    "text_encoder_2": (
        "text_encoder_2.",
        "lora_te2_",
        "lora_te3_",
        "text_encoders.clip_g.transformer.",
        "text_encoders.t5xxl.transformer.",
    ),
}


def layers_of(part: Part, originals: Mapping[str, Sequence[str]]) -> dict[str, list[Target]]:
    """The part's layers, by every name that a LoRA may use.

    `originals` maps the names of the model's first release to the layers that each one stacks.
    """
    named = {key: [Target(part.name, key, shape)] for key, shape in part.shapes.items()}
    for original, keys in originals.items():
        if all(key in part.shapes for key in keys):
            swapped = "adaLN_modulation" in original  # It has the shift before the scale.
            named[original] = [Target(part.name, key, part.shapes[key], swapped) for key in keys]
    prefixes = PREFIXES.get(part.name, ())
    return {spelling(prefix + key): each for prefix in prefixes for key, each in named.items()}


@contextlib.contextmanager
def adapted(part: Part, loras: Loras, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Applies the LoRAs to the part for the length of the block."""
    with contextlib.ExitStack() as hooks:
        for file, scale in loras:
            for update in file.updates:
                if update.target.part != part.name:
                    continue
                down, up = (torch.from_numpy(x).to(device, dtype) for x in file.read(update))
                layer = part.module.get_submodule(update.target.module)
                hook = partial(_add_lora, down, up, scale * update.factor)
                hooks.enter_context(layer.register_forward_hook(hook))
        yield


def _add_lora(
    down: torch.Tensor,
    up: torch.Tensor,
    scale: float,
    layer: Any,
    inputs: tuple[torch.Tensor],
    output: torch.Tensor,
) -> torch.Tensor:
    """A forward hook, which adds `scale * up(down(x))` to the layer's output."""
    x = inputs[0]
    down, up = down.to(x.dtype), up.to(x.dtype)
    if down.ndim == 2:
        change = functional.linear(functional.linear(x, down), up)
    else:
        narrow = functional.conv2d(x, down, None, layer.stride, layer.padding, layer.dilation)
        change = functional.conv2d(narrow, up[:, :, None, None])
    return output.add_(change.mul_(scale))
