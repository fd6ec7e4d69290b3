"""Paths as people write them."""

import os
from pathlib import Path


def expand_home(path: str | os.PathLike[str]) -> Path:
    """A tilde that names no user is part of the name, where pathlib's method would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
