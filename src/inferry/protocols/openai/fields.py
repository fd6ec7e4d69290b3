"""Reads a body: each field is honoured, refused by name, harmless, or reported as unknown."""

import functools
import logging
import re
from typing import Any, TypeVar, get_args

import msgspec

from inferry.core import checks
from inferry.core.errors import InvalidRequestError
from inferry.protocols.openai.messages import unsupported

# Fields of OpenAI, vLLM and llama.cpp that cannot change a result here.
HARMLESS = {
    "annotations",
    "cache_control",
    "disable_any_whitespace",
    "disable_fallback",
    "include_obfuscation",
    "index",
    "parsed",
    "parsed_arguments",
    "guided_decoding_backend",
    "metadata",
    "prediction",
    "priority",
    "prompt_cache_breakpoint",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
}
# Those that would, each with the one value that asks for nothing.
NEUTRAL: dict[str, object] = {
    "add_special_tokens": False,
    "allowed_token_ids": None,
    "audio": None,
    "bad_words": [],
    "best_of": 1,
    "cache_salt": None,
    "chat_template": None,
    "disable_additional_properties": False,
    "documents": [],
    "dry_multiplier": 0,
    "dynatemp_range": 0,
    "echo": False,
    "function_call": "none",
    "functions": [],
    "guidance_scale": None,
    "guided_whitespace_pattern": None,
    "include_reasoning": True,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "logits_processors": [],
    "lora": [],
    "max_chunks_per_doc": None,
    "max_completion_tokens": None,
    "max_tokens_per_doc": None,
    "min_keep": 0,
    "min_tokens": 0,
    "mirostat": 0,
    "modalities": ["text"],
    "moderation": None,
    "n_probs": 0,
    "num_inference_steps": None,
    "output_compression": 100,
    "partial_images": 0,
    "prefix": False,
    "prompt_embeds": None,
    "prompt_logprobs": None,
    "rank_fields": None,
    "raw_scores": False,
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "samplers": None,
    "store": False,
    "stream": False,
    "structural_tag": None,
    "style": None,
    "suffix": "",
    "tfs_z": 1,
    "tools": [],
    "top_a": 0,
    "top_n_sigma": -1,
    "truncate_prompt_tokens": None,
    "truncation_direction": "right",
    "typical_p": 1,
    "use_beam_search": False,
    "verbosity": "medium",
    "web_search_options": None,
    "whitespace_pattern": None,
    "xtc_probability": 0,
}

Body = TypeVar("Body", bound=msgspec.Struct)

BACKGROUND_HEADER = "X-Inferry-Background"
MOST_NAMED_FIELDS = 16
MOST_REMEMBERED_FIELDS = 1024

log = logging.getLogger("inferry")


class UnknownFields:
    """Logs each field that we have never heard of, once."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def note(self, unknown: list[str]) -> list[str]:
        """Returns the names in a form that is safe in a header."""
        names = [
            re.sub(r"[^\w.-]", "?", name[:64], flags=re.ASCII) or "?"
            for name in unknown[:MOST_NAMED_FIELDS]
        ]
        for name in names:
            if name not in self._logged and len(self._logged) < MOST_REMEMBERED_FIELDS:
                self._logged.add(name)
                log.warning("ignoring the unknown field %s", name)
        return names


def read_body(data: Any, kind: type[Body]) -> tuple[Body, list[str]]:
    """The body, and the names of the fields that we have never heard of. A null is no field."""
    if not isinstance(data, dict):
        raise InvalidRequestError("the body must be a JSON object")
    unknown: dict[str, None] = {}
    return checks.record("", _known(data, kind, "", unknown), kind), list(unknown)


def _known(value: Any, kind: type[msgspec.Struct], path: str, unknown: dict[str, None]) -> Any:
    """The value with only the fields that its record has, at every depth."""
    if isinstance(value, list):
        return [
            _known(each, kind, path, unknown) if isinstance(each, dict) else each for each in value
        ]
    if not isinstance(value, dict):
        return value
    fields, records = {}, _records_within(kind)
    for name, each in value.items():
        if each is None and (name in records or name in NEUTRAL):
            continue
        if name in records:
            each = checks.whole(each)
            fields[name] = (
                _known(each, inner, f"{path}{name}.", unknown) if (inner := records[name]) else each
            )
        elif name in NEUTRAL:
            if each != NEUTRAL[name]:
                raise unsupported(path + name)
        elif name not in HARMLESS:
            unknown[path + name] = None
    return fields


@functools.cache
def _records_within(kind: type[msgspec.Struct]) -> dict[str, type[msgspec.Struct] | None]:
    """Each field's name, and the kind of record that it holds, if any."""

    def find(hint: Any) -> type[msgspec.Struct] | None:
        if isinstance(hint, type) and issubclass(hint, msgspec.Struct):
            return hint
        return next(filter(None, map(find, get_args(hint))), None)

    tag = {"type": None} if kind.__struct_config__.tag else {}
    return tag | {field.name: find(field.type) for field in msgspec.structs.fields(kind)}
