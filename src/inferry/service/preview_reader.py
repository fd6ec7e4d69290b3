"""The child process that makes each `ModelPreview`. It reads no weights, and uses no network."""

import contextlib
import queue

from inferry.backends import choice
from inferry.backends.torch.configs import CONTEXT_KEYS
from inferry.chat.abilities import chat_abilities
from inferry.chat.template import read_templates
from inferry.checkpoints import advice, kinds, readers
from inferry.checkpoints.added_tokens import writes_doctags
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.infill import can_infill
from inferry.core.errors import InferryError
from inferry.pipelines.model import max_text_length
from inferry.service import wire
from inferry.service.preview import ModelPreview, on_disk
from inferry.service.runtimes import Opened, make_runtime
from inferry.service.runtimes.text import Runtime as TextRuntime
from inferry.system import process
from inferry.system.channel import Channel


def read_preview(opening: wire.Open) -> ModelPreview:
    """Each step adds what it can, so that one damaged file does not hide what the others say."""
    try:
        checkpoint = on_disk(opening.options)
        if checkpoint is None:
            return ModelPreview()
        purposes = kinds.purposes(checkpoint)
        if choice.leaves_out_tower(checkpoint, opening.options):
            purposes = {"text"}
    except InferryError:
        return ModelPreview(purposes=set())
    preview = ModelPreview(revision=checkpoint.revision, purposes=purposes)
    preview.has_two_kinds = kinds.has_two_kinds(checkpoint)
    for step in (_add_declared, _add_weights, _add_backend, _add_chat, _add_infill, _add_doctags):
        with contextlib.suppress(InferryError):
            step(preview, checkpoint, opening)
    return preview


def _add_declared(preview: ModelPreview, checkpoint: Checkpoint, opening: wire.Open) -> None:
    if isinstance(checkpoint, GgufCheckpoint):
        preview.architecture = checkpoint.architecture
        preview.hidden_size = _count(checkpoint.setting("embedding_length"))
    elif model_type := checkpoint.config.get("model_type"):
        preview.architecture = str(model_type)
        preview.hidden_size = _text_setting(checkpoint, "hidden_size")
    preview.defaults = advice.sampling_defaults(checkpoint)


def _add_weights(preview: ModelPreview, checkpoint: Checkpoint, opening: wire.Open) -> None:
    if isinstance(checkpoint, GgufCheckpoint):
        preview.file_format = "gguf"
    elif checkpoint.has_safetensors:
        preview.file_format = "safetensors"
    else:
        return
    preview.parameters = readers.open_tensors(checkpoint).count()


def _add_backend(preview: ModelPreview, checkpoint: Checkpoint, opening: wire.Open) -> None:
    """The native backend is asked itself. The others would take seconds to import."""
    options = opening.options
    chosen = choice.choose(checkpoint, options)
    if chosen.backend == "onnx":
        preview.file_format = "onnx"
    if chosen.kind == "pipeline" and _text_setting(checkpoint, "vocab_size"):
        preview.context = max_text_length(checkpoint, options)
    if chosen.kind == "text":
        longest = _text_setting(checkpoint, *CONTEXT_KEYS, "n_positions")
        if longest and options.cache_tokens:
            longest = min(longest, options.cache_tokens)
        preview.context = options.context or longest
    if chosen.backend == "native":
        runtime = make_runtime(Opened(checkpoint, chosen, options, opening.limits))
        preview.quantization = runtime.backend.precision
        preview.needs = runtime.needs
        if isinstance(runtime, TextRuntime):
            preview.context = options.context or runtime.needs.max_context
            preview.purposes = set(runtime.tasks)


def _add_chat(preview: ModelPreview, checkpoint: Checkpoint, opening: wire.Open) -> None:
    if kinds.kind_of(checkpoint) != "text":
        return
    config = checkpoint.read_optional("tokenizer_config.json")
    if template := read_templates(checkpoint, config, {}).get("default"):
        preview.chat_template = template.source
    if abilities := chat_abilities(checkpoint, opening.options.tool_format):
        preview.reply_format = abilities.tool_format
        preview.generic_reply_format = not abilities.own_format
        preview.thinks = abilities.thinks


def _add_infill(preview: ModelPreview, checkpoint: Checkpoint, opening: wire.Open) -> None:
    preview.infills = kinds.kind_of(checkpoint) == "text" and can_infill(checkpoint)


def _add_doctags(preview: ModelPreview, checkpoint: Checkpoint, opening: wire.Open) -> None:
    preview.writes_doctags = "vision" in (preview.purposes or ()) and writes_doctags(checkpoint)


def _text_setting(checkpoint: Checkpoint, *keys: str) -> int | None:
    """The first of these sizes that config.json gives for the model, or for its text model."""
    for config in (checkpoint.config.get("text_config"), checkpoint.config):
        for key in keys:
            if isinstance(config, dict) and (value := _count(config.get(key))):
                return value
    return None


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 2**63 else None


def main() -> None:
    channel = Channel(process.connect_to_parent())
    inbox: queue.SimpleQueue[wire.Open] = queue.SimpleQueue()
    channel.listen(wire.Open, inbox.put)
    while True:
        channel.send(read_preview(inbox.get()))


if __name__ == "__main__":
    main()
