"""How tokens are chosen, and when a generation ends."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec

from inferry.core import checks

# As in llama.cpp and Ollama. Unlike None, these two override a model's default.
NO_LIMIT = -1
RANDOM_SEED = -1
# The parameters, by their names in Ollama's requests and Modelfiles.
OLLAMA_NAMES = {
    "num_predict": "max_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_context_size",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "seed": "seed",
    "stop": "stop",
}


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The sampling parameters of a request, or a model's defaults for them.

    None leaves a value to the defaults. `Sampling.of` checks outside values and builds the record.
    """

    max_tokens: int | None = None  # Or NO_LIMIT.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repetition_context_size: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None  # Or RANDOM_SEED.
    stop: list[str] | None = None
    end_token_ids: list[int] | None = None  # These replace the model's,
    stop_token_ids: list[int] | None = None  # and these add to them.
    ignore_eos: bool | None = None
    drafts: bool | None = None  # They change only the speed, and are on unless this is false.

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Sampling":
        for name in values:
            checks.one_of("a sampling option", name, _CHECKS)
        given = {name: value for name, value in values.items() if value is not None}
        return cls(**{name: cls.check(name, value, name) for name, value in given.items()})

    @staticmethod
    def check(option: str, value: object, param: str) -> Any:
        """One option's clean value. An error calls the option `param`, as the caller does."""
        return _CHECKS[option](param, value)

    def given(self) -> dict[str, Any]:
        """The values that are set."""
        values = msgspec.structs.asdict(self)
        return {name: value for name, value in values.items() if value is not None}

    def over(self, defaults: "Sampling") -> "Sampling":
        """These values, with the defaults for any that are not set. Biases go token by token."""
        given = self.given()
        if self.logit_bias is not None and defaults.logit_bias:
            given["logit_bias"] = defaults.logit_bias | self.logit_bias
        return msgspec.structs.replace(defaults, **given)

    @property
    def ends(self) -> list[int]:
        """Every token that ends a generation."""
        tokens = list(self.stop_token_ids or [])
        if not self.ignore_eos:
            tokens += self.end_token_ids or []
        return tokens

    def without_penalties(self) -> "Sampling":
        return msgspec.structs.replace(
            self, repetition_penalty=None, presence_penalty=None, frequency_penalty=None
        )


def _logit_bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        checks.refuse(name, "a map from token ids to numbers", value)
    biases = {}
    for key, bias in value.items():
        spelled = isinstance(key, str) and key.isdecimal() and len(key) < 12  # JSON keys are text.
        token = checks.integer(name, int(key) if spelled else key, 0)
        biases[token] = checks.number(name, bias, -100, 100)
    return biases


def _stop(name: str, value: object) -> list[str]:
    strings = [value] if isinstance(value, str) else checks.items(name, value)
    if not all(isinstance(string, str) and string for string in strings):
        checks.refuse(name, "a string or a list of strings, none of them empty", value)
    return strings


def _distinct_tokens(name: str, value: object) -> list[int]:
    """Every choice copies the list, so it must be no longer than the vocabulary."""
    return list(dict.fromkeys(checks.token_ids(name, value)))


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_tokens": partial(checks.integer, low=NO_LIMIT, high=2**63 - 1),
    "temperature": partial(checks.number, low=0, high=2),
    "top_p": partial(checks.number, low=0, high=1),
    "top_k": partial(checks.integer, low=-1),  # 0 and -1 both turn it off.
    "min_p": partial(checks.number, low=0, high=1),
    "repetition_penalty": partial(checks.number, low=0.01, high=100),
    "repetition_context_size": partial(checks.integer, low=0),
    "presence_penalty": partial(checks.number, low=-2, high=2),
    "frequency_penalty": partial(checks.number, low=-2, high=2),
    "logit_bias": _logit_bias,
    "seed": partial(checks.integer, low=-(2**63), high=2**64 - 1),
    "stop": _stop,
    "end_token_ids": lambda name, value: _distinct_tokens(name, value) or None,
    "stop_token_ids": _distinct_tokens,
    "ignore_eos": partial(checks.record, kind=bool),
    "drafts": partial(checks.record, kind=bool),
}
