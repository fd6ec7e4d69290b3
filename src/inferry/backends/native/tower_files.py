"""Opening a vision tower: that of a checkpoint itself, or that of an `mmproj` file."""

from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from inferry.backends.native import architectures
from inferry.backends.native.architectures import gguf_conventions
from inferry.backends.native.architectures.vision import VisionTransformer
from inferry.checkpoints import kinds, readers
from inferry.checkpoints.folder import CONFIG, Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensors
from inferry.core.errors import CheckpointError, UnsupportedModelError
from inferry.media.pixels import Preparation

T = TypeVar("T")


class OpenedTower(NamedTuple):
    """A tower that is ready to be traced. None of its weights has been read."""

    path: Path  # For an error to name.
    model: VisionTransformer
    preparation: Preparation
    tensors: Tensors
    is_whole_file: bool = False  # Then a tensor that the trace does not name would be missed.


def tower_in_config(checkpoint: Checkpoint) -> VisionTransformer | None:
    """The tower that config.json describes, if it is of a family that we run."""
    config = checkpoint.config
    for kind in architectures.towers():
        if config.get("model_type") in kind.wrapper_types and config.get("vision_config"):
            try:
                return _supported(checkpoint.source, kind.from_config(config))
            except (RecursionError, msgspec.ValidationError) as error:
                raise CheckpointError(f"{checkpoint.path_of(CONFIG)} is damaged: {error}") from None
    return None


def open_own_tower(checkpoint: Checkpoint) -> OpenedTower | None:
    """None also where a tool has saved only the text model, and kept the whole configuration."""
    model = tower_in_config(checkpoint)
    if model is None:
        return None
    stored = readers.open_tensors(checkpoint).stored
    own = {
        model.usual_spelling(name): tensor
        for name, tensor in stored.items()
        if name.startswith(model.prefixes)
    }
    if not own:
        return None
    tensors = Tensors(checkpoint.source, model.arrange_tensors(own))
    return OpenedTower(checkpoint.folder, model, _read_preparation(checkpoint, model), tensors)


def open_projector(main: GgufCheckpoint, name: str) -> OpenedTower:
    """The tower in an `mmproj` file of the main model's folder."""
    gguf = GgufCheckpoint(Checkpoint(main.source, main.folder, main.revision), [name])
    projector = gguf.setting("projector_type") or gguf.setting("vision.projector_type")
    for kind in architectures.towers():
        if projector == kind.gguf_projector and main.architecture in kind.gguf_decoders:
            break
    else:
        raise UnsupportedModelError(
            f"{gguf.path} has the projector {projector!s:.50}, "
            f"which is not supported with a {main.architecture} model"
        )
    keys = {field.name: field.encode_name for field in msgspec.structs.fields(kind)}
    fields = {keys[field]: value for field, value in kind.gguf_fields(gguf).items()}
    model = _supported(gguf.path, _convert(gguf.path, fields, kind))
    theirs = (gguf.setting("vision.projection_dim"), model.deepstack_count)
    ours = (main.setting("embedding_length"), main.setting("n_deepstack_layers") or 0)
    if theirs != ours:
        raise CheckpointError(
            f"{gguf.path} is for a model of width {theirs[0]!s:.20} with {theirs[1]} deepstack "
            f"layers, and this one has {ours[0]} and {ours[1]!s:.20}"
        )
    preparation = _convert(gguf.path, model.gguf_preparation(gguf), kind.preparation_type)
    named = gguf_conventions.rename_tensors(gguf, model.gguf_tensors(gguf), model.gguf_modules())
    tensors = Tensors(main.source, model.arrange_tensors(named))
    return OpenedTower(gguf.path, model, preparation, tensors, is_whole_file=True)


def _read_preparation(checkpoint: Checkpoint, model: VisionTransformer) -> Preparation:
    name = "processor_config.json"
    settings = checkpoint.read_optional(name).get("image_processor")
    if settings is None:
        name = kinds.PREPROCESSOR
        settings = checkpoint.read_json(name, dict[str, Any])
    if isinstance(settings, dict):
        settings = {key: value for key, value in settings.items() if value is not None}
    preparation = _convert(checkpoint.path_of(name), settings, model.preparation_type)
    if not model.fits(preparation):
        raise CheckpointError(f"the processor of {checkpoint.source} does not fit its model")
    return preparation


def _convert(path: Path, values: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None


def _supported(source: object, model: VisionTransformer) -> VisionTransformer:
    if feature := model.unsupported_feature():
        raise UnsupportedModelError(f"{source} uses {feature}, which the native backend lacks")
    return model
