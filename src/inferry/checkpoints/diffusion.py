"""A text-to-image checkpoint in diffusers' layout: a folder for each part, and an index of them."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from inferry.checkpoints import mlx, readers
from inferry.checkpoints.folder import (
    CONFIG,
    MODEL_INDEX,
    PACKED_TRANSFORMER,
    WEIGHTS,
    Checkpoint,
    pickled_weights,
)
from inferry.checkpoints.safetensors_files import list_tensors
from inferry.checkpoints.symmetric import drop_offsets
from inferry.checkpoints.tensors import Tensors
from inferry.core.errors import CheckpointError, InvalidRequestError, UnsupportedModelError
from inferry.core.options import PART_OPTIONS, ModelOptions

SCHEDULER = "scheduler/scheduler_config.json"
QUANTIZATION = "quantization_config.json"
BONSAI = "Bonsai Image"
# By the index's pipeline: its family, and the parts that have weights, in the order of their use.
PIPELINES = {
    "Flux2KleinPipeline": ("klein", ("text_encoder", "transformer", "vae")),
    BONSAI: ("bonsai", ("text_encoder", "transformer", "vae")),
    "FluxPipeline": ("flux", ("text_encoder", "text_encoder_2", "transformer", "vae")),
    "StableDiffusionPipeline": ("sd", ("text_encoder", "unet", "vae", "safety_checker")),
    "StableDiffusionXLPipeline": ("sdxl", ("text_encoder", "text_encoder_2", "unet", "vae")),
}
PACKED_FOLDERS = {"transformer": PACKED_TRANSFORMER, "text_encoder": "text_encoder-mlx-4bit"}
# A part's weights, or their index, in the order of preference.
WEIGHT_FILES = [
    f"{stem}.{ending}"
    for variant in ("", "fp16.", "bf16.")
    for stem in ("diffusion_pytorch_model", "model")
    for ending in (f"{variant}safetensors", f"safetensors.index.{variant}json")
]
SMALL_ENDINGS = (".json", ".txt", ".jinja", ".model")


class PartFolder(Checkpoint):
    """The folder of one part, such as the VAE. Its packed weights are listed under its source."""

    @property
    def entry(self) -> str:
        """The file that holds its weights, or their index."""
        for name in WEIGHT_FILES:
            if name in self.listing:
                return name
        if any(name.endswith((".bin", ".ckpt", ".pt")) for name in self.listing):
            raise pickled_weights(str(self.folder))
        return WEIGHTS if "text_encoder" in self.folder.name else WEIGHT_FILES[0]

    def weight_files(self) -> list[str]:
        return self.shards(self.entry) if self.entry.endswith(".json") else [self.entry]

    @cached_property
    def config(self) -> dict[str, Any]:
        if not self.has(CONFIG):
            raise CheckpointError(f"{self.folder / CONFIG} is missing")
        quantization = self.read_optional(QUANTIZATION)
        config = self.read_optional(CONFIG)
        if quantization:
            config["quantization"] = quantization
        return config

    def open_tensors(self) -> Tensors:
        """Its weights, with every header checked."""
        method, settings = readers.quantization_of(self)
        tensors = list_tensors(self.weight_paths())
        if any(name.endswith(".scales") for name in tensors):
            tensors = drop_offsets(mlx.join_layers(tensors, settings), tensors)
        elif method not in (None, "mlx"):
            raise UnsupportedModelError(
                f"{self.folder} has {method} quantization; supported are floats and MLX's form"
            )
        return Tensors(self.source, tensors)


class DiffusionCheckpoint:
    """A diffusion model's family and the folders of its parts.

    It reads only the index, so it also serves a checkpoint that is still downloading.
    """

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        self.root = checkpoint
        self.index = checkpoint.read_optional(MODEL_INDEX)
        packed = f"{PACKED_TRANSFORMER}/{CONFIG}" in checkpoint.listing
        pipeline = BONSAI if packed else str(self.index.get("_class_name"))
        if pipeline not in PIPELINES:
            raise UnsupportedModelError(
                f"{checkpoint.source} is a {pipeline}; supported are {', '.join(PIPELINES)}"
            )
        self.family, names = PIPELINES[pipeline]
        declared = self.index.get("safety_checker")
        checks_safety = options.safety_checker and isinstance(declared, list) and all(declared)
        self.parts: dict[str, PartFolder] = {}
        self.elsewhere: dict[str, str] = {}  # The parts in folders of their own.
        for name in names:
            option = "transformer" if name == "unet" else name
            folder = getattr(options, option) if option in PART_OPTIONS else None
            if folder:
                self.parts[name] = _own_folder(name, option, folder)
                self.elsewhere[name] = folder
            elif checks_safety or name != "safety_checker":
                self.parts[name] = _inside(checkpoint, name)
        if "transformer" in self.elsewhere:  # Being distilled is the transformer's own quality.
            home = self.parts["transformer"].folder.parent
            its_index = Checkpoint(str(home), home).read_optional(MODEL_INDEX)
            if its_index:
                self.index["is_distilled"] = its_index.get("is_distilled", False)
        if options.text_encoder_2 and "text_encoder_2" not in names:
            raise InvalidRequestError(
                f"{checkpoint.source} has only one text encoder", param="text_encoder_2"
            )

    @property
    def tokenizers(self) -> list[str]:
        return [name.replace("text_encoder", "tokenizer") for name in self.parts if "text" in name]

    def files(self) -> Iterator[str]:
        """The files that are used. The caller must fetch each before it asks for the next."""
        yield SCHEDULER
        yield from (f"{name}/tokenizer_config.json" for name in self.tokenizers)
        own = [part for name, part in self.parts.items() if name not in self.elsewhere]
        yield from (f"{part.folder.name}/{CONFIG}" for part in own)
        small = {*self.tokenizers, "feature_extractor"}
        for name in sorted(self.root.listing):
            if name.partition("/")[0] in small and name.endswith(SMALL_ENDINGS):
                yield name
        for part in own:
            if QUANTIZATION in part.listing:
                yield f"{part.folder.name}/{QUANTIZATION}"
            yield f"{part.folder.name}/{part.entry}"
            yield from (f"{part.folder.name}/{name}" for name in part.weight_files())


def diffusion_files(checkpoint: Checkpoint, options: ModelOptions) -> Iterator[str]:
    if MODEL_INDEX in checkpoint.listing:
        yield MODEL_INDEX
    yield from DiffusionCheckpoint(checkpoint, options).files()


def _inside(checkpoint: Checkpoint, name: str) -> PartFolder:
    if f"{PACKED_FOLDERS.get(name)}/{CONFIG}" in checkpoint.listing:
        name = PACKED_FOLDERS[name]
    part = PartFolder(checkpoint.source, checkpoint.folder / name, checkpoint.revision)
    paths = (each.partition("/") for each in checkpoint.listing)
    part.listing = {rest for folder, _, rest in paths if folder == name}
    return part


def _own_folder(name: str, option: str, folder: str) -> PartFolder:
    """The part's own folder, or a whole checkpoint that has the part."""
    found = PartFolder(folder, Path(folder))
    if not found.has(CONFIG):
        found = _inside(found, name)
    if not found.has(CONFIG):
        raise InvalidRequestError(f"{folder} is no folder with a {CONFIG}", param=option)
    return found
