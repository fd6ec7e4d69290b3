"""The makers' defaults in advice.toml."""

import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from inferry.checkpoints.folder import Checkpoint
from inferry.core.sampling import Sampling


class Advice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    names: str = ""
    sampling: Sampling = Sampling()
    end_tokens: list[str] = []  # By spelling. They add to the checkpoint's.
    template: dict[str, Any] = {}  # Variables for its chat template.


def advice_for(checkpoint: Checkpoint) -> Advice:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    path = Path(checkpoint.source)
    in_hub_cache = path.parent.name == "snapshots"
    name = path.parents[1].name if in_hub_cache else f"{checkpoint.folder.name} {path.name}"
    names = f"{name} {checkpoint.config.get('_name_or_path')}"
    entries = msgspec.convert(table["models"], list[Advice])
    return next((each for each in entries if re.search(each.names, names, re.IGNORECASE)), Advice())


def sampling_defaults(checkpoint: Checkpoint) -> Sampling:
    return advice_for(checkpoint).sampling.over(checkpoint.sampling_defaults())
