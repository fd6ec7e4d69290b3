"""What a server's list of models tells about the weights behind each name."""

import json

import msgspec

from inferry.protocols.fields import Json


class _ModelList(msgspec.Struct):
    data: list[Json]


def read_list(content: bytes) -> list[Json]:
    try:
        return msgspec.json.decode(content, type=_ModelList).data
    except (ValueError, msgspec.DecodeError):
        return []


def fingerprint_among(listed: list[Json], name: str | None) -> str | None:
    """That of the named model; or, with no name, of all that could answer."""
    facts = [_facts_of(entry) for entry in _candidates(listed, name)]
    return f"served: {json.dumps(facts)}" if any(facts) else None


def has_yet_to_hash(listed: list[Json], name: str | None) -> bool:
    """Our own server reads a large file for its fingerprint only if it is asked to."""
    return any(
        entry.get("owned_by") == "inferry" and entry.get("fingerprint", "") is None
        for entry in _candidates(listed, name)
    )


def _candidates(listed: list[Json], name: str | None) -> list[Json]:
    named = [entry for entry in listed if entry.get("id") == name]
    if name and named:
        return named
    # llama.cpp answers for any name with its one model.
    answers_any_name = len(listed) == 1 and listed[0].get("owned_by") == "llamacpp"
    return listed if not name or answers_any_name else []


def _facts_of(entry: Json) -> object:
    """The most that each kind of server says. Only ours tells two trainings of a model apart."""
    owner = entry.get("owned_by")
    meta = entry.get("meta")
    if owner == "llamacpp" and isinstance(meta, dict):
        return [meta.get("n_params"), meta.get("size")]
    if owner == "vllm":
        return entry.get("root")  # The path or hub name that it loaded.
    return entry.get("fingerprint")
