"""From a checkpoint's small files to a diffusers pipeline that has no weights yet."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import torch
import transformers

from inferry.backends.torch.diffusion.families import Base
from inferry.backends.torch.loading import SAFE, load_image_processor
from inferry.checkpoints.diffusion import SCHEDULER, SMALL_ENDINGS, DiffusionCheckpoint, PartFolder
from inferry.checkpoints.folder import TOKENIZER, Checkpoint
from inferry.core.errors import CheckpointError, InferryError, UnsupportedModelError

VOCABULARIES = [(TOKENIZER,), ("vocab.json", "merges.txt"), ("spiece.model",)]

diffusers.logging.set_verbosity_error()
warnings.filterwarnings("ignore", module="diffusers")


@contextlib.contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except (InferryError, MemoryError):
        raise
    except Exception as error:  # The libraries raise all kinds.
        cause = " ".join(str(error).split())[:300]
        raise CheckpointError(f"cannot use {what}: {type(error).__name__}: {cause}") from None


def empty_module(family: Base, part: str, folder: PartFolder) -> Any:
    """Its class is the family's, and never one that a checkpoint names."""
    name = family.classes[part]
    config = {key: value for key, value in folder.config.items() if "quantization" not in key}
    if part == "safety_checker":
        from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker as kind
    else:
        kind = getattr(transformers if "text" in part else diffusers, name)
    is_transformers = issubclass(kind, transformers.PreTrainedModel)
    wanted = kind.config_class.model_type if is_transformers else name
    found = config.get("model_type" if is_transformers else "_class_name", wanted)
    if found != wanted and (found, wanted) != ("clip", "clip_text_model"):
        raise UnsupportedModelError(
            f"{folder.folder} holds a {found}, and the {part} of {family.title} is a {wanted}"
        )
    if found != wanted:  # A whole CLIP, of which the text half is used.
        projection = {key: config[key] for key in ("projection_dim",) if key in config}
        config = (config.get("text_config") or {}) | projection
    with _reading(folder.folder), accelerate.init_empty_weights(include_buffers=False):
        if is_transformers:
            module = kind(kind.config_class.from_dict(config))
        else:
            module = kind.from_config(config)
    family.shorten(part, module)
    return module


def read_tokenizers(checkpoint: DiffusionCheckpoint) -> dict[str, Any]:
    return {name: _read_tokenizer(checkpoint.root.within(name)) for name in checkpoint.tokenizers}


def _read_tokenizer(folder: Checkpoint) -> Any:
    """transformers does without a missing vocabulary, and takes a byte order mark for text."""
    if not any(all(map(folder.has, names)) for names in VOCABULARIES):
        raise CheckpointError(f"{folder.folder / TOKENIZER} is missing")
    with tempfile.TemporaryDirectory() as clean, _reading(folder.folder):
        for name in {"tokenizer_config.json", *folder.listing}:
            if name.endswith(SMALL_ENDINGS) and "/" not in name and not name.startswith("."):
                binary = name.endswith(".model")
                data = (
                    folder.path_of(name).read_bytes() if binary else folder.read_text(name).encode()
                )
                Path(clean, name).write_bytes(data)
        return transformers.AutoTokenizer.from_pretrained(clean, **SAFE)


def read_scheduler(checkpoint: DiffusionCheckpoint) -> Any:
    config, path = checkpoint.root.read_json(SCHEDULER, dict[str, Any]), checkpoint.root.folder
    listed = checkpoint.index.get("scheduler")
    name = str(listed[-1] if isinstance(listed, list) and listed else config.get("_class_name"))
    if not (name.endswith("Scheduler") and hasattr(diffusers, name)):
        raise UnsupportedModelError(f"{path} has the scheduler {name}, which diffusers lacks")
    with _reading(path / SCHEDULER):
        return getattr(diffusers, name).from_config(config)


def make_pipeline(
    family: Base, checkpoint: DiffusionCheckpoint, modules: Mapping[str, Any], device: torch.device
) -> Any:
    parts = {**modules, **read_tokenizers(checkpoint), "scheduler": read_scheduler(checkpoint)}
    if "safety_checker" in modules:
        folder = checkpoint.root.within("feature_extractor")
        parts["feature_extractor"] = load_image_processor(folder)
    # It would otherwise ask its first module, which may have no weights just then.
    kind = type("Staged", (getattr(diffusers, family.pipeline_class),), {"device": device})
    with _reading(checkpoint.root.folder):
        pipeline = kind(**family.arguments() | parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
