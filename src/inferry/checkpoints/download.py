"""Downloading a checkpoint into the hub's cache.

The small files come first, then the model is judged, and then its weights come. The name's branch
moves last, so a download that fails or is stopped leaves the old copy in use, or none.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator

from inferry.checkpoints import hub_cache, other_kinds
from inferry.checkpoints.folder import CONFIG, MODEL_INDEX, Checkpoint, Select, Vet
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.files import gguf_files, gguf_names
from inferry.checkpoints.gguf.heads import heads_for, is_named_as_head
from inferry.checkpoints.gguf.preview import preview
from inferry.checkpoints.gguf.projectors import is_named_as_projector, projectors_for
from inferry.checkpoints.hub_client import (
    NoRangesError,
    RemoteCommit,
    hub_errors,
    remove_abandoned_downloads,
)
from inferry.checkpoints.manifest import SMALL_FILES, needed_files
from inferry.core.errors import CheckpointError, InferryError, StorageError, UnsupportedModelError
from inferry.core.events import Progress
from inferry.core.hub_names import HubName

SIDECARS = (
    ("prediction head", is_named_as_head, heads_for),
    ("vision projector", is_named_as_projector, projectors_for),
)

log = logging.getLogger("inferry")


def download_checkpoint(
    name: HubName, select: Select, vet: Vet, on_progress: Callable[[Progress], None]
) -> Checkpoint:
    with hub_errors(name):
        remote = RemoteCommit(name, on_progress)
        remove_abandoned_downloads(name.repository)
        checkpoint = hub_cache.snapshot(name, remote.commit)
        checkpoint.listing = remote.files
        with _naming_its_kind(remote):
            if parts := gguf_files(checkpoint):
                _fetch_gguf(remote, checkpoint, parts, vet)
                _fetch_sidecars(remote, checkpoint, parts)
            else:
                _fetch_folder(remote, checkpoint, select, vet)
        with contextlib.suppress(OSError, StorageError):  # A full cache may be read-only.
            _remember_listing(name, checkpoint)
            if remote.commit.startswith(name.revision):
                hub_cache.remember_pin(name.repository, remote.commit)
        _keep_other_variants(remote)
        hub_cache.move_ref(name, remote.commit)
    return checkpoint


@contextlib.contextmanager
def _naming_its_kind(remote: RemoteCommit) -> Iterator[None]:
    """Where a model is refused, what its page says it is for tells more than what it lacks."""
    try:
        yield
    except (CheckpointError, UnsupportedModelError):
        if kind := other_kinds.BY_HUB_TASK.get(remote.task):
            raise other_kinds.refusal(str(remote.name), kind) from None
        raise


def _fetch_gguf(remote: RemoteCommit, checkpoint: Checkpoint, parts: list[str], vet: Vet) -> None:
    for part in parts:
        remote.require(part)
    if not all(checkpoint.has(part) for part in parts):
        stand_in = preview(checkpoint, parts, remote.fetch_range, remote.name.repository)
        # With no ranges, or no room for the stand-in, it is the load that judges the model.
        with contextlib.suppress(NoRangesError, OSError), stand_in as model:
            other_kinds.refuse_other_kind(model)
            vet(model)
    for part in parts:
        remote.fetch(part)


def _fetch_sidecars(remote: RemoteCommit, checkpoint: Checkpoint, parts: list[str]) -> None:
    """A model runs without these files, so a failure here is only logged."""
    for what, is_named_so, candidates_for in SIDECARS:
        if not any(map(is_named_so, remote.files)):
            continue
        try:
            with hub_errors(remote.name):
                for name in candidates_for(GgufCheckpoint(checkpoint, parts), remote.files)[:1]:
                    remote.fetch(name)
        except InferryError as error:
            log.warning("the %s of %s was not fetched: %s", what, checkpoint.source, error)


def _fetch_folder(remote: RemoteCommit, checkpoint: Checkpoint, select: Select, vet: Vet) -> None:
    for file in sorted(remote.files & {CONFIG, MODEL_INDEX}):
        remote.fetch(file)
    other_kinds.refuse_other_kind(checkpoint)
    weights = select(checkpoint)
    for file in needed_files(checkpoint):
        remote.fetch(file)
    vet(checkpoint)
    for file in weights:
        remote.fetch(file)


def _remember_listing(name: HubName, checkpoint: Checkpoint) -> None:
    """Stores what a later load must know of the hub's files, so that it needs no network."""
    for file in {CONFIG, *SMALL_FILES} - checkpoint.listing:
        mark = hub_cache.absence_mark(checkpoint, file)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    if published := gguf_names(checkpoint.listing):
        hub_cache.remember_published(name.repository, checkpoint, published)


def _keep_other_variants(remote: RemoteCommit) -> None:
    """Links the old commit's unchanged GGUF files into the new one, where they work offline."""
    old_commit = hub_cache.commit_of(remote.name)
    if old_commit is None or old_commit == remote.commit:
        return
    old = hub_cache.snapshot(remote.name, old_commit)
    for file in sorted(gguf_names(old.listing) & remote.files):
        if remote.is_cached(file):
            remote.fetch(file)
