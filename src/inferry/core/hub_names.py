"""The names of models on the hub, in all the ways that people write them."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

MAIN = "main"
MAX_LENGTH = 1000

# No part of a name begins with a dot, so that none can lead out of a folder of the cache.
_REPOSITORY = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_REVISION = re.compile(r"(?!.*\.\.)\w[\w.+-]{0,99}(/\w[\w.+-]{0,99}){0,7}", re.ASCII)
_VARIANT = re.compile(r"[\w.+-]{1,200}(/\w[\w.+-]{0,199}){0,7}")
_COMMIT = re.compile(r"[0-9a-f]{40}", re.IGNORECASE)

_SITE = re.compile(r"(https?://)?(www\.)?(hf|huggingface)\.co/|hf://", re.IGNORECASE)
# The address of a page or a file. Only a revision under `refs/` can be told to have slashes.
_PAGE = re.compile(
    r"(?P<repository>[^/]+/[^/]+)/(tree|blob|resolve)/"
    r"(?P<revision>refs/[^/]+/[^/]+|[^/]+)(/(?P<variant>.+))?"
)
_NAME = re.compile(
    r"(?P<repository>[^@:]+)(@(?P<revision>[^@:]+))?"
    r"(:(?P<variant>[^@:]+)(@(?P<last_revision>[^@:]+))?)?"
)


class HubName(NamedTuple):
    """OWNER/MODEL[@REVISION][:QUANT], which is also what `str` gives."""

    repository: str
    revision: str = MAIN  # A branch, a tag or a commit.
    variant: str = ""  # Picks a GGUF file, by its quantization or its name.

    @property
    def is_commit(self) -> bool:
        """Whether the revision is a commit's full hash, which no update can move."""
        return bool(_COMMIT.fullmatch(self.revision))

    def __str__(self) -> str:
        revision = "" if self.revision == MAIN else f"@{self.revision}"
        variant = f":{self.variant}" if self.variant else ""
        return self.repository + revision + variant


def parse_hub_name(text: str) -> HubName | None:
    """Reads a hub name, or an address on the hub's site. For anything else it gives None."""
    if len(text) > MAX_LENGTH:
        return None
    site = _SITE.match(text)
    parts = _address_parts(text[site.end() :]) if site else _parts(_NAME.fullmatch(text))
    if not parts or {"revision", "last_revision"} <= parts.keys():
        return None
    revision = parts.get("revision") or parts.get("last_revision") or MAIN
    variant = parts.get("variant", "")
    if not (_REPOSITORY.fullmatch(parts["repository"]) and _REVISION.fullmatch(revision)):
        return None
    if variant and not _VARIANT.fullmatch(variant):
        return None
    if _COMMIT.fullmatch(revision):
        revision = revision.lower()
    if variant.lower() == "latest":  # Ollama's tag for the default.
        variant = ""
    return HubName(parts["repository"], revision, variant)


def _address_parts(address: str) -> dict[str, str]:
    """The parts of what follows the site's name."""
    path, _, query = address.partition("#")[0].partition("?")
    path = path.rstrip("/")
    found = _PAGE.fullmatch(path) or _NAME.fullmatch(path)
    parts = {key: unquote(value) for key, value in _parts(found).items()}
    if parts and (shown := parse_qs(query).get("show_file_info")):  # A model page's open file.
        parts["variant"] = shown[0]
    return parts


def _parts(found: re.Match[str] | None) -> dict[str, str]:
    groups = found.groupdict() if found else {}
    return {key: value for key, value in groups.items() if value}
