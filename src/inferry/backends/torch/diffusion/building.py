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

from inferry.backends.torch.diffusion.families.base import BaseFamily
from inferry.backends.torch.loading import SAFE, load_image_processor
from inferry.checkpoints.diffusion import SCHEDULER, SMALL_ENDINGS, DiffusionCheckpoint, PartFolder
from inferry.checkpoints.folder import TOKENIZER, Checkpoint
from inferry.core.errors import CheckpointError, InferryError, UnsupportedModelError

VOCABULARIES = [(TOKENIZER,), ("vocab.json", "merges.txt"), ("spiece.model",)]

diffusers.logging.set_verbosity_error()
warnings.filterwarnings("ignore", module="diffusers")


@contextlib.contextmanager
def _reading(what: object) -> Iterator[None]:
    """Turns the libraries' errors within the block into a `CheckpointError` that names `what`."""
    try:
        yield
    except (InferryError, MemoryError):
        raise
    except Exception as error:  # The libraries raise all kinds.
        cause = " ".join(str(error).split())[:300]
        raise CheckpointError(f"cannot use {what}: {type(error).__name__}: {cause}") from None


def empty_module(family: BaseFamily, part: str, folder: PartFolder) -> Any:
    """A part's module with no weights. Its class is the family's, never one that a file names."""
    name = family.classes[part]
    config = {key: value for key, value in folder.config.items() if "quantization" not in key}
    if part == "safety_checker":
        from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker as kind
    else:
        kind = getattr(transformers if "text" in part else diffusers, name)
    is_transformers = issubclass(kind, transformers.PreTrainedModel)
    if is_transformers:
        wanted = kind.config_class.model_type
        found = config.get("model_type", wanted)
    else:
        wanted = name
        found = config.get("_class_name", wanted)
    if (found, wanted) == ("clip", "clip_text_model"):
        config = _text_half_of_clip(config)
    elif found != wanted:
        raise UnsupportedModelError(
            f"{folder.folder} holds a {found}, and the {part} of {family.title} is a {wanted}"
        )
    with _reading(folder.folder), accelerate.init_empty_weights(include_buffers=False):
        if is_transformers:
            module = kind(kind.config_class.from_dict(config))
        else:
            module = kind.from_config(config)
    family.shorten(part, module)
    return module


def _text_half_of_clip(config: Mapping[str, Any]) -> dict[str, Any]:
    text_config = dict(config.get("text_config") or {})
    if "projection_dim" in config:
        text_config["projection_dim"] = config["projection_dim"]
    return text_config


def read_tokenizers(checkpoint: DiffusionCheckpoint) -> dict[str, Any]:
    return {name: _read_tokenizer(checkpoint.root.within(name)) for name in checkpoint.tokenizers}


def _read_tokenizer(folder: Checkpoint) -> Any:
    """Loads a tokenizer from a clean copy of its files.

    transformers would take a byte order mark for text, and would do without a missing vocabulary.
    """
    if not any(all(map(folder.has, names)) for names in VOCABULARIES):
        raise CheckpointError(f"{folder.folder / TOKENIZER} is missing")
    with tempfile.TemporaryDirectory() as clean, _reading(folder.folder):
        for name in {"tokenizer_config.json", *folder.listing}:
            if not name.endswith(SMALL_ENDINGS) or "/" in name or name.startswith("."):
                continue
            if name.endswith(".model"):  # SentencePiece's is binary.
                data = folder.path_of(name).read_bytes()
            else:
                data = folder.read_text(name).encode()
            Path(clean, name).write_bytes(data)
        return transformers.AutoTokenizer.from_pretrained(clean, **SAFE)


def read_scheduler(checkpoint: DiffusionCheckpoint) -> Any:
    config = checkpoint.root.read_json(SCHEDULER, dict[str, Any])
    path = checkpoint.root.folder
    listed = checkpoint.index.get("scheduler")
    name = str(listed[-1] if isinstance(listed, list) and listed else config.get("_class_name"))
    if not (name.endswith("Scheduler") and hasattr(diffusers, name)):
        raise UnsupportedModelError(f"{path} has the scheduler {name}, which diffusers lacks")
    with _reading(path / SCHEDULER):
        return getattr(diffusers, name).from_config(config)


def make_pipeline(
    family: BaseFamily,
    checkpoint: DiffusionCheckpoint,
    modules: Mapping[str, Any],
    device: torch.device,
) -> Any:
    parts = {**modules, **read_tokenizers(checkpoint), "scheduler": read_scheduler(checkpoint)}
    if "safety_checker" in modules:
        folder = checkpoint.root.within("feature_extractor")
        parts["feature_extractor"] = load_image_processor(folder)
    # A subclass with a fixed `device`. diffusers asks its first module, which may have no weights.
    kind = type("Staged", (getattr(diffusers, family.pipeline_class),), {"device": device})
    with _reading(checkpoint.root.folder):
        pipeline = kind(**family.arguments() | parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
