"""Paths as people write them."""

import os
from pathlib import Path


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expands `~`. A tilde that names no user stays in the name, where pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
