"""What a checkpoint is for, as far as its small files tell."""

from pathlib import Path
from typing import Literal

from inferry.checkpoints.folder import CONFIG, DIFFUSION_FILES, Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.core.errors import CheckpointError
from inferry.core.images import TEXT_TO_IMAGE
from inferry.core.results import ModelKind

# A "verdict" is a language model's: one score, from its logits for "yes" and "no".
Head = Literal["sequence", "token", "span", "image", "detection", "verdict"]

MODULES = "modules.json"  # sentence-transformers' recipe.
PREPROCESSOR = "preprocessor_config.json"
PROCESSOR_FILES = (PREPROCESSOR, "processor_config.json")  # Either describes how images are read.
HEADS: dict[str, Head] = {
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
    "ForQuestionAnswering": "span",
    "ForImageClassification": "image",
    "ForObjectDetection": "detection",
}
# By head. A sequence head's task depends on its labels.
TASKS = {
    None: "feature-extraction",
    "verdict": "text-ranking",
    "token": "token-classification",
    "span": "question-answering",
    "image": "image-classification",
    "detection": "object-detection",
}
GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForImageTextToText")
# Models of these types generate text even when they were saved bare, with no class above. Later
# families do not belong here, since it is their embedding models that are saved so.
DECODER_TYPES = ("llama", "mistral", "qwen2", "qwen3", "bitnet", "idefics3")
MAX_LABELS = 2**20


def _class_name(checkpoint: Checkpoint) -> str:
    names = checkpoint.config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def head_of(checkpoint: Checkpoint) -> Head | None:
    if _gives_verdict(checkpoint):
        return "verdict"
    class_name = _class_name(checkpoint)
    for suffix, head in HEADS.items():
        if suffix in class_name:
            return head
    return None


def _gives_verdict(checkpoint: Checkpoint) -> bool:
    is_qwen3 = checkpoint.config.get("model_type") == "qwen3"
    class_name = _class_name(checkpoint)
    if isinstance(checkpoint, GgufCheckpoint):
        return is_qwen3 and class_name.endswith("ForSequenceClassification")
    if not class_name.endswith("ForCausalLM"):
        return False
    if MODULES in checkpoint.listing:
        return checkpoint.has(MODULES) and "LogitScore" in checkpoint.read_text(MODULES)
    return has_two_kinds(checkpoint) and not checkpoint.must_generate


def has_two_kinds(checkpoint: Checkpoint) -> bool:
    """Whether nothing but its name tells this encoder from a model that generates text.

    That is so for the first release of Qwen3-Reranker, and for early GGUF files of Qwen3-Embedding.
    Such a model is an encoder, unless it was opened with `must_generate`.
    """
    if isinstance(checkpoint, GgufCheckpoint):
        return checkpoint.encoder.is_known_only_by_name
    is_qwen3 = checkpoint.config.get("model_type") == "qwen3"
    generates = _class_name(checkpoint).endswith("ForCausalLM")
    names = f"{Path(checkpoint.source).name} {checkpoint.own_name}"
    is_named = "qwen3-reranker" in names.lower()
    return is_qwen3 and generates and is_named and MODULES not in checkpoint.listing


def draws(checkpoint: Checkpoint) -> bool:
    """Whether it is a diffusion model."""
    return not checkpoint.listing.isdisjoint(DIFFUSION_FILES)


def kind_of(checkpoint: Checkpoint) -> ModelKind:
    if draws(checkpoint):
        return "image"
    if isinstance(checkpoint, GgufCheckpoint):
        return "pipeline" if checkpoint.encoder.is_encoder else "text"
    is_decoder = checkpoint.config.get("model_type") in DECODER_TYPES
    generates = is_decoder or _class_name(checkpoint).endswith(GENERATORS)
    is_pipeline = MODULES in checkpoint.listing or head_of(checkpoint) or checkpoint.is_onnx
    return "text" if generates and not is_pipeline else "pipeline"


def labels_of(checkpoint: Checkpoint) -> list[str]:
    """A head's labels, in the order of its outputs."""
    if _gives_verdict(checkpoint):
        return ["yes"]
    config = checkpoint.config
    named = config.get("id2label")
    count = config.get("num_labels", 2)
    try:
        if not named:
            return [f"LABEL_{index}" for index in range(min(count, MAX_LABELS))]
        return [str(named[str(index)]) for index in range(len(named))]
    except (KeyError, TypeError):
        raise CheckpointError(
            f"{checkpoint.folder / CONFIG} is damaged: id2label must name each id from 0 on"
        ) from None


def pad_token_of(checkpoint: Checkpoint) -> int:
    token = checkpoint.config.get("pad_token_id")
    return token if isinstance(token, int) and token >= 0 else 0


def entailment_of(labels: list[str]) -> int | None:
    """The index of the label that means entailment, if there is one."""
    for index, label in enumerate(labels):
        if label.lower().startswith("entail"):
            return index
    return None


def purposes(checkpoint: Checkpoint) -> set[str] | None:
    """What it was made for: tasks, `text` or `vision`. None where only a load can tell."""
    kind = kind_of(checkpoint)
    if kind == "image":
        return {TEXT_TO_IMAGE}
    if kind == "text":
        return {"text", "vision"} if "vision_config" in checkpoint.config else {"text"}
    if "model_type" not in checkpoint.config:
        return None
    head = head_of(checkpoint)
    if head != "sequence":
        return {TASKS[head]}
    labels = labels_of(checkpoint)
    tasks = {"text-ranking" if len(labels) == 1 else "text-classification"}
    if entailment_of(labels) is not None:
        tasks.add("zero-shot-classification")
    return tasks
