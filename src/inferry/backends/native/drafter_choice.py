"""Which drafter a native model gets: the one that is named, or else its own prediction head."""

import logging

from inferry.backends.native import architectures
from inferry.backends.native.architectures.qwen3_5_head import read_head
from inferry.backends.native.drafters import NativeDrafter, PredictionHead, SecondModel
from inferry.backends.native.opened_model import OpenedModel
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf import heads
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.core.errors import CheckpointError, UnsupportedModelError
from inferry.core.options import ModelOptions

log = logging.getLogger(__name__)


def choose_drafter(
    main: OpenedModel, options: ModelOptions, draft: Checkpoint | None
) -> NativeDrafter | None:
    if draft and heads.is_only_a_head(draft):
        return _head_in_file(draft, main)
    if draft:
        return SecondModel(draft, options.quant)
    return None if options.draft else _own_head(main)


def _own_head(main: OpenedModel) -> PredictionHead | None:
    """Nobody asked for it, so one that is damaged or is another model's must not stop the load."""
    checkpoint = main.checkpoint
    try:
        if head := read_head(checkpoint, main.model, main.decoder):
            return PredictionHead(head, main)
    except (CheckpointError, UnsupportedModelError) as error:
        log.warning("a prediction head is left out: %s", error)
    if not isinstance(checkpoint, GgufCheckpoint):
        return None
    folder = Checkpoint(checkpoint.source, checkpoint.folder, checkpoint.revision)
    for name in heads.heads_beside(checkpoint):
        try:
            return _head_in_file(GgufCheckpoint(folder, [name]), main)
        except (CheckpointError, UnsupportedModelError, OSError) as error:
            log.warning("the prediction head in %s is left out: %s", name, error)
    return None


def _head_in_file(file: Checkpoint, main: OpenedModel) -> PredictionHead:
    head = read_head(file, architectures.read_decoder(file), main.decoder)
    if head is None:
        raise UnsupportedModelError(f"{file.source} holds no prediction head that is supported")
    return PredictionHead(head, main)
