"""The diffusion backend: a pipeline's three stages, each of which can run alone."""

import atexit
import collections
import contextlib
import copy
import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from PIL.Image import Image

from inferry import _native
from inferry.backends.diffusion import Embeddings, Loras, Watcher
from inferry.backends.native import machine
from inferry.backends.torch import device as devices
from inferry.backends.torch.diffusion import adapters, building, packing
from inferry.backends.torch.diffusion.checking import SettingsChecker
from inferry.backends.torch.diffusion.families import family_of
from inferry.backends.torch.diffusion.part import Part
from inferry.checkpoints.diffusion import DiffusionCheckpoint
from inferry.checkpoints.lora import Target
from inferry.checkpoints.tensors import Tensors
from inferry.core import checks
from inferry.core.errors import InferryError
from inferry.core.events import Progress
from inferry.core.images import ImageSettings, Size, Stage
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.results import Cost
from inferry.system import memory

VAE_VALUES_PER_CHANNEL = 8  # That the last blocks hold for each pixel.
PICTURE_BYTES_PER_PIXEL = 48  # The tiles, the floats, the bytes and the PNG.
ENCODER_VALUES = 512 * 64  # For each of the encoder's width: 512 tokens, and every layer's output.


class TorchDiffusion:
    """A `DiffusionBackend` on diffusers. Making one checks the files, and loads no weights."""

    working_bytes = devices.LIBRARY_BYTES

    def __init__(
        self,
        checkpoint: DiffusionCheckpoint,
        tensors: Mapping[str, Tensors],
        options: ModelOptions,
        limits: Limits,
    ) -> None:
        device = devices.usable_device(options.device)
        devices.configure(device)
        family = family_of(checkpoint.family, checkpoint.index)
        self._options = options
        self._disk_quota = limits.packed_cache_bytes
        self._device = device
        self._family = family
        denoiser = "unet" if "unet" in tensors else "transformer"
        self._dtype = _float_type(tensors[denoiser], options.quant)
        self.stages: Mapping[Stage, Sequence[str]] = {
            "encode": [name for name in tensors if name.startswith("text_encoder")],
            "denoise": [denoiser],
            "decode": [name for name in ("vae", "safety_checker") if name in tensors],
        }
        self._parts: dict[str, Part] = {}
        for name, folder in checkpoint.parts.items():
            module = building.empty_module(family, name, folder)
            dtype = family.vae_type(module, self._dtype) if name == "vae" else self._dtype
            quant = None if name in self.stages["decode"] else options.quant
            self._parts[name] = Part(name, module, tensors[name], dtype, device, quant)
        modules = {name: part.module for name, part in self._parts.items()}
        pipeline = building.make_pipeline(family, checkpoint, modules, device)
        family.pipeline = pipeline
        family.prepare(self._dtype)
        self._pipeline = pipeline
        self._scheduler = pipeline.scheduler
        self._checker = SettingsChecker(family, checkpoint.tokenizers, options.truncate)
        multiple = 4 * pipeline.vae_scale_factor  # Tiles overlap by a quarter, in whole latents.
        if options.vae_tile % multiple:
            checks.refuse("vae_tile", f"a multiple of {multiple}", options.vae_tile)

        layers: dict[str, list[Target]] = {}
        for name, part in self._parts.items():
            layers |= adapters.layers_of(part, family.original_names() if name == denoiser else {})
        self.layers: Mapping[str, Sequence[Target]] = layers
        packed: list[str] = []  # The packed weights' types, with the denoiser's first.
        for name in (denoiser, *tensors):
            packed += self._parts[name].packed.types
        self.precision = ", ".join(dict.fromkeys([*packed, devices.NAMES[self._dtype]]))
        native = packed and packing.runs_natively(device)
        self.instruction_set = machine.instruction_set() if native else ""
        self.architecture = family.title
        self.device = str(device)
        self.scheduler = type(self._scheduler).__name__
        self.defaults = family.defaults
        self.size_step = family.size_step
        self.weight_bytes = sum(part.size for part in self._parts.values())

    def stage_bytes(self, stage: Stage) -> int:
        size = sum(self._parts[name].size for name in self.stages[stage])
        return 0 if self._device.type == "cuda" else size

    def activation_bytes(self, stage: Stage, size: Size) -> int:
        pipeline = self._pipeline
        pixels = math.prod(size)
        picture = PICTURE_BYTES_PER_PIXEL * pixels if stage == "decode" else 0
        if self._device.type == "cuda":
            return picture
        if stage == "encode":
            configs = (self._parts[name].module.config for name in self.stages[stage])
            width = max(config.hidden_size for config in configs)
            return int(ENCODER_VALUES * width * self._dtype.itemsize)
        if stage == "denoise":
            latents = pixels // pipeline.vae_scale_factor**2
            return self._family.denoiser_bytes(latents, self._dtype.itemsize)
        channels = VAE_VALUES_PER_CHANNEL * pipeline.vae.config.block_out_channels[0]
        at_once = min(pixels, self._options.vae_tile**2)
        return int(picture + at_once * channels * pipeline.vae.dtype.itemsize)

    def device_bytes(self) -> int:
        if self._device.type == "cuda":
            return int(torch.cuda.memory_reserved(self._device))
        return int(torch.mps.driver_allocated_memory()) if self._device.type == "mps" else 0

    def start(self, threads: int, may_stay_loaded: bool) -> bool:
        self._pool = _native.Pool(threads)
        self._threads = threads
        # Packed layers work on few rows at a time, and count on reusing their memory.
        if not (may_stay_loaded or self.instruction_set):
            memory.free_large_blocks_at_once()
        if not may_stay_loaded and self._device.type == "cpu":  # A GPU's steps are too quick.
            (denoiser,) = self.stages["denoise"]
            self._parts[denoiser].read_outer_layers_on_use()
        gc.freeze()  # The collection after each stage need not walk the libraries' objects.
        atexit.register(gc.unfreeze)  # The native module reports what outlives the interpreter.
        if self._device.type == "cuda" and self._options.staged is None:
            free_bytes, _ = torch.cuda.mem_get_info(self._device)
            return bool(self.weight_bytes < 0.75 * free_bytes)
        return may_stay_loaded

    def pack(self, threads: int, on_progress: Callable[[Progress], None]) -> None:
        if not self.instruction_set:  # Only the native kernels have a disk cache.
            return
        context = packing.LoadContext(
            _native.Pool(threads), self._disk_quota, lambda: None, on_progress
        )
        for part in self._parts.values():
            part.packed.load(context)
            part.packed.release()

    def use_threads(self, threads: int) -> None:
        self._threads = threads  # PyTorch's setting belongs to the thread that works.

    def take_profile(self) -> dict[str, Cost]:
        return {}

    def trim(self) -> None:
        devices.release(self._device)
        memory.trim_heap()

    def tile_for(self, size: Size) -> int | None:
        side = self._options.vae_tile
        return side if math.prod(size) > side**2 else None

    def is_guided(self, settings: ImageSettings) -> bool:
        return self._family.is_guided(settings)

    def check(self, settings: ImageSettings) -> None:
        self._checker.check(settings)

    @contextlib.contextmanager
    def using(self, stage: Stage, loras: Loras, watcher: Watcher) -> Iterator[None]:
        def pulse(*_: object) -> None:
            watcher.pulse()
            threads = self._threads  # Another thread may change it.
            if threads != torch.get_num_threads() or threads != self._pool.active:
                torch.set_num_threads(threads)
                self._pool.active = threads

        context = packing.LoadContext(self._pool, self._disk_quota, pulse, watcher.loading)
        with devices.computing(self._device), contextlib.ExitStack() as stack:
            for name in self.stages[stage]:
                part = self._parts[name]
                try:
                    pulse()
                    part.load(context)
                except BaseException:
                    part.release()
                    raise
                stack.enter_context(adapters.adapted(part, loras, self._dtype, self._device))
                for layer in map(part.module.get_submodule, part.shapes):
                    stack.enter_context(layer.register_forward_pre_hook(pulse))
            yield

    def release(self, stage: Stage) -> None:
        for name in self.stages[stage]:
            self._parts[name].release()

    def encode(self, settings: ImageSettings) -> Embeddings:
        found = self._family.encode(settings)
        tensors = {name: _finite(each).cpu() for name, each in found.items() if each is not None}
        return Embeddings(tensors, sum(each.nbytes for each in tensors.values()))

    def denoise(
        self, settings: ImageSettings, embeddings: Embeddings, on_step: Callable[[int], None]
    ) -> Any:
        def after_timestep(pipeline: Any, index: int, _: object, values: Any) -> Any:
            # Some schedulers run the model more than once a step.
            before = index * settings.steps // pipeline.num_timesteps
            done = (index + 1) * settings.steps // pipeline.num_timesteps
            _finite(values["latents"])
            if done > before:
                on_step(done)
            return values

        self._pipeline.scheduler = copy.deepcopy(self._scheduler)  # It remembers earlier steps.
        return self._pipeline(
            **{name: each.to(self._device) for name, each in embeddings.tensors.items()},
            width=settings.width,
            height=settings.height,
            num_inference_steps=settings.steps,
            guidance_scale=settings.guidance,
            generator=torch.Generator("cpu").manual_seed(settings.seed),
            output_type="latent",
            callback_on_step_end=after_timestep,
        ).images.cpu()

    def decode(self, settings: ImageSettings, latents: Any) -> tuple[Image, bool]:
        pipeline = self._pipeline
        vae = pipeline.vae
        vae.use_tiling = bool(settings.vae_tile)
        vae.tile_sample_min_size = self._options.vae_tile
        vae.tile_latent_min_size = self._options.vae_tile // pipeline.vae_scale_factor
        latents = self._family.vae_input(settings, latents.to(self._device, vae.dtype))
        pixels = _finite(vae.decode(latents).sample)
        flagged = False
        if "safety_checker" in self._parts:
            pixels, (flagged,) = pipeline.run_safety_checker(pixels, self._device, self._dtype)
        (image,) = pipeline.image_processor.postprocess(pixels, do_denormalize=[not flagged])
        return image, bool(flagged)


def _float_type(tensors: Tensors, quant: str | None) -> torch.dtype:
    """The type to compute in: `quant`'s, or that of most of the denoiser's values or scales."""
    counts: collections.Counter[str] = collections.Counter()
    for tensor in tensors.stored.values():
        if tensor.format:
            counts[tensor.format.number] += math.prod(tensor.shape)
    stored = getattr(torch, max(counts, key=counts.__getitem__, default="float32"))
    if quant in packing.FORMATS:
        return stored
    if quant == "q16":
        checks.refuse("quant", "q8, q4, f16 or f32 for an image model", quant)
    return devices.float_type(quant, stored)


def _finite(values: torch.Tensor) -> torch.Tensor:
    if not values.isfinite().all():
        raise InferryError(
            "the model gave values that are not finite; a weight may be damaged, a LoRA's scale "
            "too large, or float16 too narrow (use --quant f32)"
        )
    return values
