"""Removing a repository, a revision or one GGUF model from the Hugging Face cache.

A blob may belong to several revisions. One that came by Xet is itself a link, into a store that
all repositories share, and the hub's client knows when the last of them has let go of it.
"""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from inferry.checkpoints import hub_cache
from inferry.checkpoints.gguf.files import gguf_files
from inferry.core.errors import ModelNotFoundError, StorageError
from inferry.core.hub_names import MAIN, HubName
from inferry.system.files import real_path


class Removal(NamedTuple):
    """Some paths in one repository's folder, or that folder itself."""

    repository: str
    paths: frozenset[Path]

    def carry_out(self) -> int:
        """Deletes them, with the blobs that nothing else needs. Returns the bytes freed."""
        from huggingface_hub import DeleteCacheStrategy  # Slow to import.

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        folder = hub_cache.repository_folder(self.repository)
        sizes = file_sizes(folder)
        links = [path for path in folder.glob("snapshots/**/*") if path.is_symlink()]
        kept = {_target(link) for link in links if not self._takes(link)}
        released = {_target(link) for link in links if self._takes(link)} - kept
        DeleteCacheStrategy(
            expected_freed_size=0,
            repos=self.paths & {folder},
            snapshots=self.paths - {folder},  # It takes files as well as folders.
            refs=frozenset(),
            blobs=frozenset(blob for blob in released if blob.parent == folder / "blobs"),
            cache_dir=hub_cache.cache_root(),
        ).execute()
        for path in self.paths:
            if os.path.lexists(path):  # The client only logs this.
                raise StorageError(f"cannot remove {path}; check its owner and permissions")
        return sum(size for path, size in sizes.items() if not path.exists())

    def _takes(self, path: Path) -> bool:
        return any(path.is_relative_to(removed) for removed in self.paths)


def plan(name: HubName) -> Removal | None:
    """What a name stands for in the cache, if anything. A bare name is its whole repository."""
    folder = hub_cache.repository_folder(name.repository)
    if name == HubName(name.repository):
        return Removal(name.repository, frozenset({folder})) if folder.is_dir() else None
    commit = hub_cache.commit_of(name)
    if commit not in hub_cache.commits(name.repository):
        return None
    if name.variant:
        paths = _variant_paths(name, commit)
    else:
        paths = {folder / "snapshots" / commit}
        paths |= {ref for ref in hub_cache.refs(name.repository) if _commit_in(ref) == commit}
    return Removal(name.repository, frozenset(paths)) if paths else None


def _variant_paths(name: HubName, commit: str) -> set[Path]:
    """A GGUF model's links.

    The snapshots that `main` has left behind have links to the same bytes, which would keep them,
    so those go too. A snapshot that a ref stands for is in use, and keeps its own.
    """
    snapshot = hub_cache.snapshot(name, commit)
    try:
        parts = [part for part in gguf_files(snapshot) if snapshot.has(part)]
    except ModelNotFoundError:
        return set()
    paths = {snapshot.folder / part for part in parts}
    if name.revision != MAIN:
        return paths
    in_use = {_commit_in(ref) for ref in hub_cache.refs(name.repository)}
    for other in set(hub_cache.commits(name.repository)) - in_use:
        for part in parts:
            path = snapshot.folder.with_name(other) / part
            if real_path(path) == real_path(snapshot.folder / part):
                paths.add(path)
    return paths


def file_sizes(folder: Path) -> dict[Path, int]:
    """The size of each file in a folder, by where its bytes really lie."""
    files = {real_path(path) for path in folder.rglob("*") if path.is_file()}
    return {path: path.stat().st_size for path in files}


def _commit_in(ref: Path) -> str:
    return ref.read_bytes().strip().decode(errors="replace")


def _target(link: Path) -> Path:
    """Where a link leads in one step."""
    return Path(os.path.normpath(link.parent / link.readlink()))
