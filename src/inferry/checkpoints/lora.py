"""A LoRA's file, matched to a model's layers by its header alone."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.safetensors_files import list_tensors, opened
from inferry.checkpoints.tensors import Tensors
from inferry.core.errors import CheckpointError, InvalidRequestError, UnsupportedModelError

# PEFT's, kohya's, and those of diffusers' older releases.
ROLE = re.compile(
    r"(.+?)(?:\.(alpha)|[._]lora(?:_linear_layer)?[._](A|B|down|up)(?:\.default(?:_0)?)?\.weight)"
)
XLABS = re.compile(r"processor\.(qkv|proj)_lora([12])\.")
ROLES = {"A": "down", "B": "up"}
# Words that one tool has in a layer's name and another lacks.
OPTIONAL = re.compile(r"base_model_model_|text_model_|processor_|(?<=to_out)_0")


class Target(NamedTuple):
    """A layer that a LoRA may change."""

    part: str
    module: str
    shape: tuple[int, ...]  # Of its weight.
    swapped: bool = False  # Under this name, the halves of its outputs have changed places.


class Update(NamedTuple):
    """What is added to one layer's output: factor * up(down(input))."""

    target: Target
    down: str
    up: str
    first_row: int  # Of `up`, which several layers may share.
    factor: float


def spelling(name: str) -> str:
    """What all the spellings of one layer's name have in common."""
    return OPTIONAL.sub("", name.replace(".", "_"))


def _from_xlabs(match: re.Match[str]) -> str:
    """XLabs numbers a block's two streams, where others name them."""
    stream = "img" if match[2] == "1" else "txt"
    return f"{stream}_attn.{match[1]}.lora_"


class LoraFile:
    """A LoRA, as the `updates` that it makes to a model's layers."""

    def __init__(self, name: str, path: Path, layers: Mapping[str, Sequence[Target]]) -> None:
        """`layers` is by `spelling`. A name with several stands for their rows, stacked."""
        self.name = name
        self._path = self._locate(name, path)
        self._tensors = Tensors(str(self._path), list_tensors([self._path]))
        self.fingerprint = str(self._tensors.fingerprint())
        self._declared = self._read_metadata()
        modules: dict[str, dict[str, str]] = defaultdict(dict)  # Each one's tensors, by role.
        others = []
        for key in self._tensors.stored:
            match = ROLE.fullmatch(XLABS.sub(_from_xlabs, key))
            if match:
                role = match[2] or match[3]
                modules[match[1]][ROLES.get(role, role)] = key
            else:
                others.append(key)
        unknown = [module for module in modules if spelling(module) not in layers]
        if len(unknown) == len(modules) and (modules or not others):
            first = next(iter(self._tensors.stored), "nothing")
            raise self._refusal(f"matches no layer of this model (it has {first})")
        if unknown:
            raise self._refusal(f"has {len(unknown)} layers that this model lacks: {unknown[0]}")
        if others:
            raise UnsupportedModelError(
                f"the LoRA {name} has {others[0]}; only down, up and alpha tensors are supported",
                param="loras",
            )
        self.updates: list[Update] = []
        for module, keys in modules.items():
            self.updates += self._match(module, keys, layers[spelling(module)])

    @property
    def size(self) -> int:
        """Its bytes as float32."""
        return 4 * self._tensors.count()

    def read(self, update: Update) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The down weights in the layer's own shape, and the up weights as a matrix."""
        if str(self._tensors.fingerprint()) != self.fingerprint:
            raise CheckpointError(f"the LoRA {self.name} changed while its job waited; ask again")
        rows, *inputs = update.target.shape
        rank = self._tensors.stored[update.down].shape[0]
        down = self._tensors.read(update.down, 0, rank).reshape(rank, *inputs)
        up = self._tensors.read(update.up, update.first_row, update.first_row + rows)
        if update.target.swapped:
            up = np.roll(up, rows // 2, 0)
        return down, up

    def _match(self, module: str, keys: dict[str, str], targets: Sequence[Target]) -> list[Update]:
        if not {"down", "up"} <= keys.keys():
            raise CheckpointError(f"{self._path} lacks the down or the up weights of {module}")
        for role in ("down", "up"):
            self._tensors.format_of(keys[role])  # It refuses a type that is no float.
        down = self._tensors.stored[keys["down"]].shape
        up = self._tensors.stored[keys["up"]].shape
        rows = sum(target.shape[0] for target in targets)
        columns = math.prod(targets[0].shape[1:])
        rank = down[0] if len(down) >= 2 and len(up) >= 2 else 0
        fits = (
            rank > 0
            and up[0] == rows
            and math.prod(up[1:]) == rank
            and math.prod(down[1:]) == columns
        )
        if not fits:
            raise self._refusal(
                f"has {module} in the shapes {up} and {down}, "
                f"and this model's layer is {rows}×{columns}"
            )
        factor = self._factor(module, keys.get("alpha"), rank)
        updates = []
        first = 0
        for target in targets:
            updates.append(Update(target, keys["down"], keys["up"], first, factor))
            first += target.shape[0]
        return updates

    def _factor(self, module: str, alpha_key: str | None, rank: int) -> float:
        """The scale of a layer's update: alpha over the rank, or over its root for rsLoRA."""
        part, _, layer = module.partition(".")
        declared = {
            key.removeprefix(f"{part}."): value
            for key, value in self._declared.items()
            if key.startswith(f"{part}.")
        }
        if not declared:  # One part's own, as PEFT saves it.
            declared = self._declared
            layer = module.removeprefix("base_model.model.")
        try:
            alpha = declared.get("lora_alpha")
            for ending, value in (declared.get("alpha_pattern") or {}).items():
                if re.fullmatch(rf"(.*\.)?({ending})", layer):
                    alpha = value
                    break
            if alpha_key:
                alpha = np.asarray(self._tensors.stored[alpha_key].read(0, 1)).item()
            divisor = math.sqrt(rank) if declared.get("use_rslora") else rank
            factor = 1.0 if alpha is None else float(alpha) / divisor
        except (AttributeError, TypeError, ValueError, re.error):
            factor = math.nan
        if not math.isfinite(factor):
            raise CheckpointError(f"{self._path} is damaged: the alpha of {module} is no number")
        return factor

    def _read_metadata(self) -> dict[str, Any]:
        """PEFT's configuration: from a file beside, or from diffusers' metadata in this one."""
        if self._path.name == "adapter_model.safetensors":
            folder = Checkpoint(self.name, self._path.parent)
            declared = folder.read_optional("adapter_config.json")
            if declared:
                return declared
        with opened(self._path) as file:
            text = (file.metadata() or {}).get("lora_adapter_metadata", "{}")
        try:
            return dict(json.loads(text))
        except (TypeError, ValueError, RecursionError):
            raise CheckpointError(f"{self._path} has damaged metadata") from None

    def _refusal(self, problem: str) -> InvalidRequestError:
        return InvalidRequestError(f"the LoRA {self.name} {problem}", param="loras")

    @staticmethod
    def _locate(name: str, path: Path) -> Path:
        files = sorted(path.glob("[!.]*.safetensors")) if path.is_dir() else [path]
        if len(files) != 1 or not files[0].is_file():
            raise InvalidRequestError(
                f"the LoRA {name} is no safetensors file, nor a folder with just one: {path}",
                param="loras",
            )
        if path.suffix in (".bin", ".ckpt", ".pt", ".pth"):
            raise UnsupportedModelError(
                f"the LoRA {name} is a pickle, which is never loaded; convert it to safetensors",
                param="loras",
            )
        return files[0]
