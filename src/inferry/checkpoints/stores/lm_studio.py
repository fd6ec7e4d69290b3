"""LM Studio's store: a folder PUBLISHER/MODEL for each repository, with GGUF or MLX files in it."""

import contextlib
import functools
import logging
import os
from pathlib import Path

import msgspec

from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.stores.base import FoundModel, children, variants_in
from inferry.core.errors import InferryError, ModelNotFoundError
from inferry.core.paths import expand_home
from inferry.system.files import read_text

PROGRAM = "LM Studio"
SCHEME = "lmstudio://"

log = logging.getLogger("inferry")


class _Settings(msgspec.Struct, rename="camel"):
    downloads_folder: str = ""


def root() -> Path:
    home = _home()
    path = home / "settings.json"
    try:
        chosen = msgspec.json.decode(read_text(path), type=_Settings).downloads_folder
    except (InferryError, msgspec.DecodeError, RecursionError) as error:
        chosen = ""
        if os.path.lexists(path):
            _warn_once(f"LM Studio's usual folder is used, since {path} cannot be read: {error}")
    return home / expand_home(chosen or "models")


@functools.lru_cache(1)
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _home() -> Path:
    """LM Studio notes its own folder in a file. That is how it finds it too, on every system."""
    if chosen := os.environ.get("LMSTUDIO_HOME"):
        return expand_home(chosen).absolute()
    user = expand_home("~")
    with contextlib.suppress(InferryError):
        if pointer := read_text(user / ".lmstudio-home-pointer").strip():
            return user / expand_home(pointer)
    older = user / ".cache" / "lm-studio"
    return older if children(older) else user / ".lmstudio"


def _repositories() -> dict[str, Path]:
    folders = (folder for publisher in children(root()) for folder in children(publisher))
    return {f"{folder.parent.name}/{folder.name}": folder for folder in folders if children(folder)}


def models() -> list[FoundModel]:
    found = []
    for repository, folder in _repositories().items():
        with contextlib.suppress(OSError):  # It is being deleted.
            for variant, files in variants_in(Checkpoint(repository, folder)):
                name = repository + variant
                size = sum((folder / file).stat().st_size for file in files)
                found.append(FoundModel(SCHEME + name, name, size))
    return found


def open_model(name: str) -> Checkpoint:
    """`name` is PUBLISHER/MODEL, and may end in :QUANT or :FILE, as a hub name does."""
    repository, _, variant = name.partition(":")
    folder = _repositories().get(repository)
    if folder is None:
        raise ModelNotFoundError(f"LM Studio has no {repository} in {root()}", param="model")
    checkpoint = Checkpoint(SCHEME + name, folder)
    checkpoint.variant = variant
    return checkpoint
