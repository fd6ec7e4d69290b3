"""The makers' defaults: those in advice.toml, over those that a checkpoint declares."""

import logging
import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from inferry.checkpoints.folder import Checkpoint
from inferry.core import checks
from inferry.core.errors import InvalidRequestError
from inferry.core.sampling import Sampling

SUPPRESSING_BIAS = -100

log = logging.getLogger("inferry")


class Advice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a model's makers recommend: one entry of advice.toml."""

    names: str = ""  # A pattern for the names of the models that it is for.
    sampling: Sampling = Sampling()
    end_tokens: list[str] = []  # By spelling. They add to the checkpoint's.
    template: dict[str, Any] = {}  # Variables for its chat template.
    skip_special_tokens: bool = True  # Where a request does not say.


def advice_for(checkpoint: Checkpoint) -> Advice:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    path = Path(checkpoint.source)
    in_hub_cache = path.parent.name == "snapshots"
    name = path.parents[1].name if in_hub_cache else f"{checkpoint.folder.name} {path.name}"
    names = f"{name} {checkpoint.own_name}"
    for advice in msgspec.convert(table["models"], list[Advice]):
        if re.search(advice.names, names, re.IGNORECASE):
            return advice
    return Advice()


def sampling_defaults(checkpoint: Checkpoint) -> Sampling:
    advised = advice_for(checkpoint).sampling.over(_declared_sampling(checkpoint))
    return checkpoint.own_defaults.over(advised)


def _declared_sampling(checkpoint: Checkpoint) -> Sampling:
    """What the makers ask for in generation_config.json."""
    declared = checkpoint.read_optional("generation_config.json")
    values = {
        name: declared.get(name) for name in ("repetition_penalty", "repetition_context_size")
    }
    values["max_tokens"] = declared.get("max_new_tokens")
    if declared.get("do_sample") is not False:
        values |= {name: declared.get(name) for name in ("temperature", "top_p", "top_k", "min_p")}
    if declared.get("do_sample") and values["temperature"] is None:
        values["temperature"] = 1.0
    ends = declared.get("eos_token_id")
    if ends is None:
        ends = checkpoint.config.get("eos_token_id")
    values["end_token_ids"] = [ends] if isinstance(ends, int) else ends
    suppressed = declared.get("suppress_tokens")
    if suppressed and isinstance(suppressed, list):  # Such as Gemma 4's tokens for images.
        values["logit_bias"] = dict.fromkeys(map(str, suppressed), SUPPRESSING_BIAS)
    usable: dict[str, Any] = {}
    for name, value in values.items():
        try:
            usable |= Sampling.of({name: checks.whole(value)}).given()
        except InvalidRequestError as error:  # Requests can still give their own.
            log.warning("ignoring a default of %s: %s", checkpoint.source, error)
    return Sampling(**usable)
