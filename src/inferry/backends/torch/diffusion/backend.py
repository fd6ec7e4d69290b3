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
from inferry.backends.torch.diffusion.checking import Checker
from inferry.backends.torch.diffusion.families import family_of
from inferry.backends.torch.diffusion.part import Part
from inferry.checkpoints.diffusion import DiffusionCheckpoint
from inferry.checkpoints.lora import Target
from inferry.checkpoints.tensors import Tensors
from inferry.core import checks
from inferry.core.drawing import ImageSettings, Size, Stage
from inferry.core.errors import InferryError
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.results import Cost
from inferry.system import memory

VAE_VALUES_A_CHANNEL = 8  # That the last blocks hold for each pixel.
PICTURE_BYTES_A_PIXEL = 48  # The tiles, the floats, the bytes and the PNG.
ENCODER_VALUES = 512 * 64  # For each of the encoder's width: 512 tokens, and every layer's output.


class TorchDiffusion:
    working_bytes = devices.LIBRARY_BYTES

    def __init__(
        self,
        checkpoint: DiffusionCheckpoint,
        tensors: Mapping[str, Tensors],
        options: ModelOptions,
        limits: Limits,
    ) -> None:
        self._options, self._disk_quota = options, limits.packed_cache_bytes
        self._device = device = devices.usable_device(options.device)
        self._family = family = family_of(checkpoint.family, checkpoint.index)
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
        family.pipeline = pipeline = building.make_pipeline(family, checkpoint, modules, device)
        family.prepare(self._dtype)
        self._pipeline, self._scheduler = pipeline, pipeline.scheduler
        self._checker = Checker(family, checkpoint.tokenizers, options.truncate)
        if options.vae_tile % (multiple := 4 * pipeline.vae_scale_factor):
            checks.refuse("vae_tile", f"a multiple of {multiple}", options.vae_tile)

        layers: dict[str, list[Target]] = {}
        for name, part in self._parts.items():
            layers |= adapters.layers_of(part, family.original_names() if name == denoiser else {})
        self.layers: Mapping[str, Sequence[Target]] = layers
        packed = [each for name in (denoiser, *tensors) for each in self._parts[name].packed.types]
        self.precision = ", ".join(dict.fromkeys([*packed, devices.NAMES[self._dtype]]))
        native = packed and packing.runs_natively(device)
        self.instruction_set = machine.instruction_set() if native else ""
        self.architecture, self.device = family.title, str(device)
        self.scheduler = type(self._scheduler).__name__
        self.defaults, self.size_step = family.defaults, family.size_step
        self.weight_bytes = sum(part.size for part in self._parts.values())

    def stage_bytes(self, stage: Stage) -> int:
        size = sum(self._parts[name].size for name in self.stages[stage])
        return 0 if self._device.type == "cuda" else size

    def activation_bytes(self, stage: Stage, size: Size) -> int:
        pipeline, pixels = self._pipeline, math.prod(size)
        picture = PICTURE_BYTES_A_PIXEL * pixels * (stage == "decode")
        if self._device.type == "cuda":
            return picture
        if stage == "encode":
            configs = (self._parts[name].module.config for name in self.stages[stage])
            width = max(config.hidden_size for config in configs)
            return int(ENCODER_VALUES * width * self._dtype.itemsize)
        if stage == "denoise":
            latents = pixels // pipeline.vae_scale_factor**2
            return self._family.denoiser_bytes(latents, self._dtype.itemsize)
        channels = VAE_VALUES_A_CHANNEL * pipeline.vae.config.block_out_channels[0]
        at_once = min(pixels, self._options.vae_tile**2)
        return int(picture + at_once * channels * pipeline.vae.dtype.itemsize)

    def device_bytes(self) -> int:
        if self._device.type == "cuda":
            return int(torch.cuda.memory_reserved(self._device))
        return int(torch.mps.driver_allocated_memory()) if self._device.type == "mps" else 0

    def start(self, threads: int, may_stay_loaded: bool) -> bool:
        self._pool, self._threads = _native.Pool(threads), threads
        # Packed layers work on few rows at a time, and count on reusing their memory.
        if not (may_stay_loaded or self.instruction_set):
            memory.free_large_blocks_at_once()
        if not may_stay_loaded and self._device.type == "cpu":  # A GPU's steps are too quick.
            self._parts[self.stages["denoise"][0]].read_outer_layers_on_use()
        gc.freeze()  # The collection after each stage need not walk the libraries' objects.
        atexit.register(gc.unfreeze)  # The native module reports what outlives the interpreter.
        if self._device.type == "cuda" and self._options.staged is None:
            return bool(self.weight_bytes < 0.75 * torch.cuda.mem_get_info(self._device)[0])
        return may_stay_loaded

    def pack(self, threads: int, on_progress: Callable[[Progress], None]) -> None:
        loading = packing.Loading(
            _native.Pool(threads), self._disk_quota, lambda: None, on_progress
        )
        for part in self._parts.values() if self.instruction_set else ():
            part.packed.load(loading)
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

        loading = packing.Loading(self._pool, self._disk_quota, pulse, watcher.loading)
        with devices.computing(self._device), contextlib.ExitStack() as stack:
            for part in (self._parts[name] for name in self.stages[stage]):
                try:
                    pulse()
                    part.load(loading)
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
        def after(pipeline: Any, index: int, _: object, values: Any) -> Any:
            """Some schedulers run the model more than once a step."""
            before, done = (
                each * settings.steps // pipeline.num_timesteps for each in (index, index + 1)
            )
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
            callback_on_step_end=after,
        ).images.cpu()

    def decode(self, settings: ImageSettings, latents: Any) -> tuple[Image, bool]:
        pipeline, vae = self._pipeline, self._pipeline.vae
        vae.use_tiling = bool(settings.vae_tile)
        vae.tile_sample_min_size = side = self._options.vae_tile
        vae.tile_latent_min_size = side // pipeline.vae_scale_factor
        latents = self._family.vae_input(settings, latents.to(self._device, vae.dtype))
        pixels, flagged = _finite(vae.decode(latents).sample), False
        if "safety_checker" in self._parts:
            pixels, (flagged,) = pipeline.run_safety_checker(pixels, self._device, self._dtype)
        (image,) = pipeline.image_processor.postprocess(pixels, do_denormalize=[not flagged])
        return image, bool(flagged)


def _float_type(tensors: Tensors, quant: str | None) -> torch.dtype:
    """The one that most of the denoiser's values, or their scales, are stored in."""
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
