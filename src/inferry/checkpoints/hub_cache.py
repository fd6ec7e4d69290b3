"""The layout of the Hugging Face cache, which other programs share.

A repository's folder has `blobs/`, with each file's bytes under its hash; `snapshots/COMMIT/`, with
links to those under the files' names; and `refs/`, with the commit of each branch or tag. That
layout is documented and stable, and asking the hub client would add a third of a second of imports
to every load.
"""

import contextlib
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec
from huggingface_hub import constants

from inferry.checkpoints.folder import Checkpoint
from inferry.core.hub_names import HubName
from inferry.system.files import write_atomically

SHORT_COMMIT = re.compile(r"[0-9a-f]{7,40}")
PUBLISHED_VERSION = 1


class _Published(msgspec.Struct):
    """The GGUF files that the hub has in one commit. The field names are stored."""

    version: int
    files: list[str]


def cache_root() -> Path:
    return Path(constants.HF_HUB_CACHE)


def repository_folder(repository: str) -> Path:
    return cache_root() / f"models--{repository.replace('/', '--')}"


def repositories() -> list[str]:
    folders = cache_root().glob("models--*")
    return [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]


def commits(repository: str) -> list[str]:
    """Those that have a snapshot here."""
    snapshots = repository_folder(repository).glob("snapshots/*")
    return sorted(path.name for path in snapshots if path.is_dir())


def commit_of(name: HubName) -> str | None:
    """The commit that a name's revision stands for on this machine."""
    if not name.is_commit:
        with contextlib.suppress(OSError, UnicodeError):
            return _ref_path(name).read_text().strip() or None
    if not SHORT_COMMIT.fullmatch(name.revision):
        return None
    found = [commit for commit in commits(name.repository) if commit.startswith(name.revision)]
    return found[0] if len(found) == 1 else None


def move_ref(name: HubName, commit: str) -> None:
    """Makes a name's branch or tag stand for this commit."""
    if commit_of(name) != commit:
        _write(name.repository, _ref_path(name), commit.encode())


def remember_pin(repository: str, commit: str) -> None:
    """Gives a commit a ref of its own name, which tells it from one that a branch left behind."""
    _write(repository, _ref_path(HubName(repository, commit)), commit.encode())


def refs(repository: str) -> list[Path]:
    """The files of its branches, tags and pinned commits."""
    return [path for path in repository_folder(repository).glob("refs/**/*") if path.is_file()]


def _ref_path(name: HubName) -> Path:
    return repository_folder(name.repository) / "refs" / name.revision


def snapshot(name: HubName, commit: str) -> Checkpoint:
    """One commit's files, of which any may be missing."""
    folder = repository_folder(name.repository) / "snapshots" / commit
    checkpoint = Checkpoint(str(name), folder, commit)
    checkpoint.variant = name.variant
    if name.variant:
        checkpoint.published = _read_published(checkpoint)
    return checkpoint


def absence_mark(snapshot: Checkpoint, name: str) -> Path:
    """The file by which the cache remembers that a commit does not have one."""
    return snapshot.folder.parents[1] / ".no_exist" / snapshot.folder.name / name


def remember_published(repository: str, snapshot: Checkpoint, files: Iterable[str]) -> None:
    """Stores a commit's GGUF files, so that a variant picks the same one with no network."""
    data = msgspec.json.encode(_Published(PUBLISHED_VERSION, sorted(files)))
    _write(repository, _published_path(snapshot), data)


def _read_published(snapshot: Checkpoint) -> set[str]:
    """Empty where another program filled the cache."""
    try:
        stored = msgspec.json.decode(_published_path(snapshot).read_bytes(), type=_Published)
    except (OSError, ValueError, msgspec.DecodeError):
        return set()
    return set(stored.files) if stored.version == PUBLISHED_VERSION else set()


def _published_path(snapshot: Checkpoint) -> Path:
    return snapshot.folder.parents[1] / ".inferry" / f"{snapshot.folder.name}.json"


def write_pull(name: HubName, record: bytes) -> None:
    """Each name has a file of its own, so that two pulls at once lose nothing."""
    digest = hashlib.sha256(str(name).encode()).hexdigest()[:16]
    folder = repository_folder(name.repository) / ".inferry"
    _write(name.repository, folder / f"pulled-{digest}.json", record)


def pull_paths() -> list[Path]:
    return sorted(cache_root().glob("models--*/.inferry/pulled-*.json"))


def lock_path(repository: str, name: str) -> Path:
    return cache_root() / ".locks" / repository_folder(repository).name / f"{name}.lock"


def _write(repository: str, path: Path, data: bytes) -> None:
    """Several workers may download one repository's files at once."""
    import filelock  # Slow to import, and a warm load never needs it.

    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(lock_path(repository, "inferry")):
        write_atomically(path, data)
