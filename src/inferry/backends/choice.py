"""Which backend runs a model, and so which of its files are needed."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from inferry.backends import extras
from inferry.backends.draft_files import open_draft
from inferry.backends.native import architectures
from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.tower_files import tower_in_config
from inferry.checkpoints import hub, kinds, multimodal, readers
from inferry.checkpoints.diffusion import diffusion_files
from inferry.checkpoints.folder import CONFIG, Checkpoint, NoFiles, pickled_weights
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.files import gguf_files
from inferry.checkpoints.onnx_file import OnnxFile, choose_file, onnx_files
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.errors import CheckpointError, InvalidRequestError, UnsupportedModelError
from inferry.core.events import Progress
from inferry.core.options import IN_MEMORY, ModelOptions
from inferry.core.results import ModelKind


class BackendChoice(NamedTuple):
    """The backend that runs a model, and the reason for it as users are told."""

    kind: ModelKind
    backend: str
    reason: str


def open_model(
    options: ModelOptions,
    on_progress: Callable[[Progress], None],
    *,
    refresh: bool = False,
    must_generate: bool = False,
) -> tuple[Checkpoint, BackendChoice]:
    """Finds or downloads a model, and chooses its backend."""

    def vet(found: Checkpoint) -> None:
        refuse_unsupported(found, options)
        open_draft(found, options, on_progress)  # A wrong one must not wait for the larger model.

    checkpoint: Checkpoint
    if options.source.startswith(IN_MEMORY):
        checkpoint = NoFiles(options.source)
    else:
        checkpoint = hub.open_checkpoint(
            options.source,
            download=options.download,
            select=lambda found: weight_files(found, options),
            vet=vet,
            on_progress=on_progress,
            refresh=refresh,
        )
        checkpoint.must_generate = must_generate
        checkpoint = hub.look_inside(checkpoint)
    return checkpoint, choose(checkpoint, options)


def refuse_unsupported(checkpoint: Checkpoint, options: ModelOptions) -> None:
    """Raises what a load would, as far as a model's small files or its GGUF headers tell."""
    choice = choose(checkpoint, options)
    if isinstance(checkpoint, GgufCheckpoint):
        Tokenizer(checkpoint)
        if choice.kind == "pipeline":
            architectures.read_encoder(checkpoint).open_tensors(checkpoint)
        elif isinstance(model := architectures.read_decoder(checkpoint), Decoder):
            model.open_tensors(checkpoint)
    elif choice.backend == "torch" and choice.kind != "image":
        from inferry.backends.torch.loading import read_config

        read_config(checkpoint)


def weight_files(checkpoint: Checkpoint, options: ModelOptions) -> Iterator[str]:
    """The files of weights that the chosen backend reads.

    The call itself refuses a model that no backend runs, so that nothing is downloaded for it. The
    names come lazily, since one file may list the next.
    """
    if kinds.draws(checkpoint):
        choose(checkpoint, options)
        return diffusion_files(checkpoint, options)
    if parts := gguf_files(checkpoint):
        return iter(parts)
    if choose(checkpoint, options).backend != "onnx":
        return _safetensors_files(checkpoint)
    graph_file = None if options.onnx_data else choose_file(checkpoint, options.onnx_file)
    return _onnx_graph_and_data(checkpoint, options, graph_file)


def _safetensors_files(checkpoint: Checkpoint) -> Iterator[str]:
    """A generator, so that the index of the shards is read only once it has been fetched."""
    yield from checkpoint.weight_files()


def _onnx_graph_and_data(
    checkpoint: Checkpoint, options: ModelOptions, graph_file: str | None
) -> Iterator[str]:
    if graph_file:
        yield graph_file
    yield from OnnxFile(checkpoint, options).external_files


def choose(checkpoint: Checkpoint, options: ModelOptions) -> BackendChoice:
    """Chooses a model's backend. The first of these rules that applies decides.

    1. A diffusion model runs on torch.
    2. A model runs on onnx if that was asked for, or if it has only ONNX weights.
    3. GGUF and MLX weights run on native, and so does a text model with `kv` or a draft model.
    4. A backend that was asked for is used, and a GPU means torch.
    5. Otherwise `_choose_automatically` decides.
    """
    kind = kinds.kind_of(checkpoint)
    if kind == "image":
        return _choose_for_diffusion(checkpoint, options)
    if options.backend == "onnx" or _names_onnx(checkpoint, options):
        return _choose_onnx(checkpoint, options, kind)
    can_use_onnx = options.backend == "auto" and kind == "pipeline" and bool(onnx_files(checkpoint))
    if can_use_onnx and not checkpoint.has_safetensors:
        return BackendChoice(kind, "onnx", "the model has only ONNX weights")
    if not (checkpoint.has(CONFIG) or isinstance(checkpoint, GgufCheckpoint)):
        raise CheckpointError(f"{checkpoint.source} has no {CONFIG}")

    if options.backend == "native" or readers.needs_native(checkpoint):
        return _choose_native(checkpoint, options, kind)
    if kind == "text" and (option := _native_option(options)):
        return _choose_for_option(checkpoint, options, option)
    _require_safetensors(checkpoint)
    if _asks_for_gpu(options):
        return _choose_torch(kind, f"{options.device} was asked for")
    if options.backend == "torch":
        return _choose_torch(kind, "torch was asked for")
    return _choose_automatically(checkpoint, options, kind, can_use_onnx)


def leaves_out_tower(checkpoint: Checkpoint, options: ModelOptions) -> bool:
    """Whether a multimodal model would load as its text model, and so see no images."""
    if not multimodal.wrapper_of(checkpoint) or _has_native_tower(checkpoint):
        return False
    if options.backend == "native" or readers.needs_native(checkpoint) or _native_option(options):
        return True
    asks_for_torch = options.backend == "torch" or _asks_for_gpu(options)
    return not (asks_for_torch or _sees_only_on_torch(checkpoint, options))


def _choose_for_diffusion(checkpoint: Checkpoint, options: ModelOptions) -> BackendChoice:
    if options.backend not in ("auto", "torch"):
        raise InvalidRequestError(f"the backend {options.backend} draws no images", param="backend")
    if not extras.installed("image"):
        raise extras.missing("image", f"{checkpoint.source} is a diffusion model")
    return BackendChoice("image", "torch", "diffusion runs on diffusers")


def _choose_onnx(checkpoint: Checkpoint, options: ModelOptions, kind: ModelKind) -> BackendChoice:
    if options.backend not in ("auto", "onnx"):
        raise InvalidRequestError(
            f"the backend {options.backend} takes no ONNX file or option", param="backend"
        )
    if kind == "text":
        raise UnsupportedModelError(
            f"{checkpoint.source} generates text, and the onnx backend does not"
        )
    if _names_onnx(checkpoint, options):
        return BackendChoice(kind, "onnx", "an ONNX file or option was given")
    return BackendChoice(kind, "onnx", "onnx was asked for")


def _choose_native(checkpoint: Checkpoint, options: ModelOptions, kind: ModelKind) -> BackendChoice:
    """For a model that must run on native, so that whatever stands in the way is an error."""
    reason = "native was asked for"
    if readers.needs_native(checkpoint):
        if options.backend == "torch" or _asks_for_gpu(options):
            raise UnsupportedModelError(
                f"{checkpoint.source} is GGUF or MLX, which only the native backend runs"
            )
        reason = "its weights are GGUF or MLX"
    if native_refusal := _why_not_native(checkpoint, kind):
        raise native_refusal
    if _asks_for_gpu(options):
        raise InvalidRequestError("the native backend runs only on the CPU", param="device")
    _require_safetensors(checkpoint)
    return BackendChoice(kind, "native", reason)


def _native_option(options: ModelOptions) -> str | None:
    """An option that was given, and that no other backend follows."""
    if options.kv:
        return "kv"
    return "draft" if options.draft_source else None


def _choose_for_option(checkpoint: Checkpoint, options: ModelOptions, option: str) -> BackendChoice:
    obstacle: object
    if options.backend == "torch":
        obstacle = "torch was asked for"
    elif _asks_for_gpu(options):
        obstacle = f"{options.device} needs torch"
    else:
        obstacle = _why_not_native(checkpoint, "text")
    if obstacle:
        raise InvalidRequestError(
            f"{option} is only for the native backend, but {obstacle}", param=option
        )
    _require_safetensors(checkpoint)
    return BackendChoice("text", "native", f"only native takes {option}")


def _choose_torch(kind: ModelKind, reason: str) -> BackendChoice:
    if not extras.installed("torch"):
        raise extras.missing("torch", reason)
    return BackendChoice(kind, "torch", reason)


def _choose_automatically(
    checkpoint: Checkpoint, options: ModelOptions, kind: ModelKind, can_use_onnx: bool
) -> BackendChoice:
    """Prefers a CUDA GPU for float weights, then native, then onnx, and then torch.

    A model that would lose its sight or its long context on native goes to torch, if it can.
    """
    quant_method, _ = readers.quantization_of(checkpoint)
    runs_as_floats = options.quant in (None, "f16", "f32") and not quant_method
    if options.device == "auto" and runs_as_floats and _has_cuda():
        return _choose_torch(kind, "PyTorch has a CUDA GPU")
    native_refusal = _why_not_native(checkpoint, kind)
    if not native_refusal and _sees_only_on_torch(checkpoint, options):
        return _choose_torch(kind, "only torch sees its images; native is faster for text alone")
    if not native_refusal and kind == "text" and _is_longer_on_torch(checkpoint, options):
        return _choose_torch(
            kind, "only torch runs all its lengths; with a context, native is faster"
        )
    if not native_refusal:
        model_type = checkpoint.config["model_type"]
        return BackendChoice(kind, "native", f"{model_type} has native kernels")
    if can_use_onnx:
        return BackendChoice(kind, "onnx", str(native_refusal))
    return _choose_torch(kind, str(native_refusal))


def _sees_only_on_torch(checkpoint: Checkpoint, options: ModelOptions) -> bool:
    """Whether native lacks the model's tower, and torch has all that it needs to run it."""
    wrapper = multimodal.wrapper_of(checkpoint)
    if not (wrapper and checkpoint.config.get("vision_config")) or _has_native_tower(checkpoint):
        return False
    has_processor = not checkpoint.listing.isdisjoint(kinds.PROCESSOR_FILES)
    has_libraries = extras.installed("torch") and (
        not wrapper.needs_torchvision or find_spec("torchvision")
    )
    return bool(has_processor and has_libraries and options.quant in (None, "f16", "f32"))


def _has_native_tower(checkpoint: Checkpoint) -> bool:
    try:
        return tower_in_config(checkpoint) is not None
    except (CheckpointError, UnsupportedModelError):
        return False


def _is_longer_on_torch(checkpoint: Checkpoint, options: ModelOptions) -> bool:
    """Whether native would run a shorter context than the model has, where none was asked for."""
    model = architectures.read_decoder(checkpoint)
    is_shorter = isinstance(model, Decoder) and model.max_context < model.max_position_embeddings
    can_use_torch = extras.installed("torch") and options.quant in (None, "f16", "f32")
    return is_shorter and options.context is None and can_use_torch


def _names_onnx(checkpoint: Checkpoint, options: ModelOptions) -> bool:
    """Whether the source is an ONNX file, or an option was given that only onnx takes."""
    given = (options.onnx_file, options.onnx_data, options.onnx_providers, options.onnx_buckets)
    return checkpoint.is_onnx or any(given)


def _asks_for_gpu(options: ModelOptions) -> bool:
    return options.device not in ("auto", "cpu")


def _require_safetensors(checkpoint: Checkpoint) -> None:
    """Refuses a hub model before its download. A local one is checked when it is read."""
    is_local = Path(checkpoint.source).is_absolute()
    if not (checkpoint.has_safetensors or checkpoint.file or is_local):
        raise pickled_weights(checkpoint.source)


def _why_not_native(checkpoint: Checkpoint, kind: ModelKind) -> UnsupportedModelError | None:
    """The error with which the native backend would refuse this model, if it would."""
    try:
        if kind == "text":
            architectures.read_decoder(checkpoint)
        else:
            architectures.read_encoder(checkpoint)
    except UnsupportedModelError as error:
        return error
    return None


def _has_cuda() -> bool:
    """Whether PyTorch is installed and can use a CUDA GPU. With no driver, it is not even asked."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    if not extras.installed("torch"):
        return False
    from inferry.backends.torch.device import usable_device

    return bool(usable_device("auto").type == "cuda")
