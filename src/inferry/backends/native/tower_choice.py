"""Which vision tower a native model gets: its checkpoint's own, or that of a file beside it."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from inferry.backends.native.opened_model import OpenedModel
from inferry.backends.native.tower import NativeTower
from inferry.backends.native.tower_files import OpenedTower, open_own_tower, open_projector
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf import projectors
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.core.errors import CheckpointError, UnsupportedModelError

log = logging.getLogger(__name__)


class Sight(NamedTuple):
    """A model's tower; or else why it has none, if it was made with one that we run."""

    tower: NativeTower | None = None
    obstacle: str = ""


def choose_tower(main: OpenedModel) -> Sight:
    """The text model runs without its tower, so one that is unfit must not stop the load."""
    checkpoint = main.checkpoint
    obstacles = []
    for open_tower in _candidates(checkpoint):
        try:
            if opened := open_tower():
                return Sight(NativeTower(opened, main.quant, main.decoder))
        except (CheckpointError, UnsupportedModelError, OSError) as error:
            obstacles.append(str(error))
    if obstacles:
        log.warning("the vision tower of %s is left out: %s", checkpoint.source, obstacles[0])
        return Sight(obstacle=obstacles[0])
    return Sight()


def _candidates(checkpoint: Checkpoint) -> Iterator[Callable[[], OpenedTower | None]]:
    if isinstance(checkpoint, GgufCheckpoint):
        for name in checkpoint.projectors or projectors.projectors_beside(checkpoint):
            yield partial(open_projector, checkpoint, name)
    else:
        yield partial(open_own_tower, checkpoint)
