"""Checkpoints that hold a text model beside towers.

Their configuration has the text model under `text_config`, and their tensors have it under
`language_model`. The native backend loads it alone where it lacks the vision tower.
"""

from typing import Any, NamedTuple

from inferry.checkpoints.folder import CONFIG, Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.projectors import may_have_tower
from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError


class Wrapper(NamedTuple):
    """A type of multimodal model."""

    text_type: str  # For a `text_config` that names none.
    needs_torchvision: bool  # For transformers' processor, even with still images.

    @property
    def extra(self) -> str:
        """The extra with which the torch backend sees its images."""
        return "vision" if self.needs_torchvision else "torch"


WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", needs_torchvision=False),
    "gemma4": Wrapper("gemma4_text", needs_torchvision=True),
    "gemma4_unified": Wrapper("gemma4_unified_text", needs_torchvision=True),
    "lfm2_vl": Wrapper("lfm2", needs_torchvision=True),
    "mistral3": Wrapper("mistral", needs_torchvision=False),
    "qwen3_5": Wrapper("qwen3_5_text", needs_torchvision=True),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", needs_torchvision=True),
    "qwen3_vl": Wrapper("qwen3_vl_text", needs_torchvision=True),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text", needs_torchvision=True),
}
# How a text model's tensors begin in such a checkpoint, and how they would begin in its own.
PREFIXES = {
    "model.language_model.": "model.",
    "language_model.": "",  # MLX's, and that of transformers 4.
}


def wrapper_of(checkpoint: Checkpoint) -> Wrapper | None:
    return WRAPPERS.get(str(checkpoint.config.get("model_type")))


def text_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """What config.json would hold if the text model were alone."""
    config = checkpoint.config
    wrapper = wrapper_of(checkpoint)
    if wrapper is None:
        return config
    text = config.get("text_config")
    if text is None and "hidden_size" in config:  # MLX may save a text model under this type too.
        text = config | {"model_type": wrapper.text_type}
    if not isinstance(text, dict):
        raise CheckpointError(f"{checkpoint.path_of(CONFIG)} is damaged: it has no text_config")
    # The output head belongs to the whole model. One that is stored is used in any case.
    is_tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", True))
    return {"model_type": wrapper.text_type} | text | {"tie_word_embeddings": bool(is_tied)}


def text_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives the text model's tensors the names that they would have if it were alone."""
    renamed = {}
    for name, tensor in tensors.items():
        prefix = next((each for each in PREFIXES if name.startswith(each)), None)
        renamed[PREFIXES[prefix] + name.removeprefix(prefix) if prefix else name] = tensor
    return renamed


def why_it_cannot_see(checkpoint: Checkpoint, obstacle: str = "") -> str:
    """The error for an image that is sent to a model which was loaded with no tower.

    `obstacle` is what was wrong with a tower that was left out.
    """
    if isinstance(checkpoint, GgufCheckpoint) and not obstacle and may_have_tower(checkpoint):
        obstacle = checkpoint.why_it_has_no_tower()
    if obstacle:
        return f"{checkpoint.source} cannot see images, because {obstacle}"
    wrapper = wrapper_of(checkpoint)
    if wrapper is None or not checkpoint.config.get("vision_config"):
        return f"{checkpoint.source} cannot see images"
    return (
        f"{checkpoint.source} cannot see images, because this backend runs only its text "
        f"model; install the {wrapper.extra} extra (pip install 'inferry[{wrapper.extra}]'), "
        "and run its original safetensors with --backend torch"
    )
