"""Which backend runs a model, and so which of its files are needed."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from inferry.backends import extras
from inferry.backends.native import architectures
from inferry.checkpoints import hub, kinds, readers
from inferry.checkpoints.diffusion import diffusion_files
from inferry.checkpoints.folder import CONFIG, Checkpoint, NoFiles, pickled_weights
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.files import gguf_files
from inferry.checkpoints.onnx_file import OnnxFile, choose_file, onnx_files
from inferry.core.errors import CheckpointError, InvalidRequestError, UnsupportedModelError
from inferry.core.events import Progress
from inferry.core.options import IN_MEMORY, ModelOptions
from inferry.core.results import ModelKind


class Choice(NamedTuple):
    kind: ModelKind
    backend: str
    reason: str


def open_model(
    options: ModelOptions, on_progress: Callable[[Progress], None], *, refresh: bool = False
) -> tuple[Checkpoint, Choice]:
    checkpoint: Checkpoint
    if options.source.startswith(IN_MEMORY):
        checkpoint = NoFiles(options.source)
    else:
        checkpoint = hub.open_checkpoint(
            options.source,
            download=options.download,
            select=lambda found: weight_files(found, options),
            on_progress=on_progress,
            refresh=refresh,
        )
        checkpoint = hub.look_inside(checkpoint)
    return checkpoint, choose(checkpoint, options)


def weight_files(checkpoint: Checkpoint, options: ModelOptions) -> Iterator[str]:
    """It refuses a model before it is asked for the first name."""
    if kinds.draws(checkpoint):
        choose(checkpoint, options)
        return diffusion_files(checkpoint, options)
    if parts := gguf_files(checkpoint):
        return iter(parts)
    is_onnx = choose(checkpoint, options).backend == "onnx"
    name = choose_file(checkpoint, options.onnx_file) if is_onnx and not options.onnx_data else None

    def names() -> Iterator[str]:
        if not is_onnx:
            yield from checkpoint.weight_files()
            return
        yield from [name] if name else []
        yield from OnnxFile(checkpoint, options).external_files

    return names()


def choose(checkpoint: Checkpoint, options: ModelOptions) -> Choice:
    kind, asked, source = kinds.kind_of(checkpoint), options.backend, checkpoint.source
    if kind == "image":
        if asked not in ("auto", "torch"):
            raise InvalidRequestError(f"the backend {asked} draws no images", param="backend")
        if not extras.installed("image"):
            raise extras.missing("image", f"{source} is a diffusion model")
        return Choice(kind, "torch", "diffusion runs on diffusers")
    given = (options.onnx_file, options.onnx_data, options.onnx_providers, options.onnx_buckets)
    named = checkpoint.is_onnx or any(given)
    if named or asked == "onnx":
        if asked not in ("auto", "onnx"):
            raise InvalidRequestError(
                f"the backend {asked} takes no ONNX file or option", param="backend"
            )
        if kind == "text":
            raise UnsupportedModelError(f"{source} generates text, and the onnx backend does not")
        return Choice(
            kind, "onnx", "an ONNX file or option was given" if named else "onnx was asked for"
        )
    may_use_onnx = asked == "auto" and kind == "pipeline" and onnx_files(checkpoint)
    if may_use_onnx and not checkpoint.has_safetensors:
        return Choice(kind, "onnx", "the model has only ONNX weights")
    if not (checkpoint.has(CONFIG) or isinstance(checkpoint, GgufCheckpoint)):
        raise CheckpointError(f"{source} has no {CONFIG}")

    lack = _what_native_lacks(checkpoint, kind)
    on_gpu = options.device not in ("auto", "cpu")
    if readers.is_ours_alone(checkpoint):
        if asked == "torch" or on_gpu:
            raise UnsupportedModelError(
                f"{source} is GGUF or MLX, which only the native backend runs"
            )
        asked, reason = "native", "its weights are GGUF or MLX"
    else:
        reason = f"{options.device if on_gpu else asked} was asked for"
    if asked == "native" and (lack or on_gpu):
        raise lack or InvalidRequestError("the native backend runs only on the CPU", param="device")
    if not (checkpoint.has_safetensors or checkpoint.file or Path(source).is_absolute()):
        raise pickled_weights(source)
    floats = options.quant in (None, "f16", "f32") and not readers.quantization_of(checkpoint)[0]
    if asked == "native":
        return Choice(kind, "native", reason)
    if asked == "auto" and not on_gpu:
        if options.device == "auto" and floats and extras.has_cuda():
            reason = "PyTorch has a CUDA GPU"
        elif not lack:
            return Choice(kind, "native", f"{checkpoint.config['model_type']} has native kernels")
        elif may_use_onnx:
            return Choice(kind, "onnx", str(lack))
        else:
            reason = str(lack)
    if not extras.installed("torch"):
        raise extras.missing("torch", reason)
    return Choice(kind, "torch", reason)


def _what_native_lacks(checkpoint: Checkpoint, kind: ModelKind) -> UnsupportedModelError | None:
    try:
        if kind == "text":
            architectures.read_decoder(checkpoint)
        else:
            architectures.read_encoder(checkpoint)
    except UnsupportedModelError as error:
        return error
    return None
