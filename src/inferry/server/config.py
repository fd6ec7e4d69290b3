"""What a server serves and how: from inferry.toml, with flags laid over it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from inferry.checkpoints import names
from inferry.core import checks
from inferry.core.errors import InvalidRequestError
from inferry.core.hub_names import parse_hub_name
from inferry.core.limits import Limits
from inferry.core.options import DEFAULT_MODEL, DEFAULT_PORT, ModelOptions, absolute, locate
from inferry.service.catalog import CatalogConfig
from inferry.service.served_stores import PULLED, STORES, ServedStores
from inferry.service.settings import IDLE_TRIM_SECONDS, IDLE_UNLOAD_SECONDS, idle_seconds
from inferry.system.files import read_toml

FORMAT_VERSION = 1


class ServerOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[server]` table of inferry.toml, which the flags of `serve` override."""

    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    api_key: str | None = None
    allow_hosts: list[str] = []
    allow_origins: list[str] = []
    allow_image_hosts: list[str] = []
    allow_download: bool = False
    stores: list[str] = []  # Those of `STORES` whose models are served too.
    allow_unauthenticated: bool = False
    preload: bool = False
    drain: float = 30
    state_dir: str | None = None
    store_responses: bool = True
    disk_cache: bool = True  # With false, no model keeps its prompts on disk.
    memory: int | str | None = None
    max_active_jobs: int | None = None
    idle_trim: float | str = IDLE_TRIM_SECONDS  # These two may be "never".
    idle_unload: float | str = IDLE_UNLOAD_SECONDS

    def __post_init__(self) -> None:
        checks.integer("port", self.port, 0, 65535)
        for store in self.stores:
            checks.one_of("store", store, STORES)
        checks.number("drain", self.drain, 0, 1e6)
        idle_seconds("idle_trim", self.idle_trim)
        idle_seconds("idle_unload", self.idle_unload)
        if self.api_key is not None and (not self.api_key or self.api_key != self.api_key.strip()):
            raise InvalidRequestError(
                "api_key must not be empty, nor begin or end with a space", param="api_key"
            )


class _ConfigFile(msgspec.Struct, forbid_unknown_fields=True):
    server: ServerOptions = ServerOptions()
    limits: Limits = Limits()
    models: dict[str, dict[str, Any]] = {}


class Config(msgspec.Struct, frozen=True):
    """All of a server's settings, once its file and its flags have been merged."""

    server: ServerOptions
    limits: Limits
    models: dict[str, ModelOptions]  # By served name. The first is the default.
    other_models: ModelOptions  # For a model that only a request names. Its source is replaced.

    @property
    def catalog(self) -> CatalogConfig:
        others = self.other_models if self.server.allow_download else None
        stores = ServedStores(self.server.stores, self.other_models) if self.server.stores else None
        return CatalogConfig(self.models, others, stores=stores)


def read_config(
    path: Path | None,
    models: list[str],
    server_flags: Mapping[str, Any],
    model_flags: Mapping[str, Any],
    limit_flags: list[str],
) -> Config:
    """Merges the file, if there is one, with the flags. A flag of None was not given.

    Each of `models` is `SOURCE` or `alias=SOURCE`. Where no model is given at all, the default one
    is served, and so are those that were pulled.
    """
    file, served = _read_file(path, model_flags) if path else (_ConfigFile(), {})
    model_flags = _with_server_wide(file.server, model_flags)
    server = msgspec.structs.asdict(file.server) | _given(server_flags)
    if not (models or served):
        models = [DEFAULT_MODEL]
        server["stores"] = [PULLED, *server["stores"]]
    flagged: dict[str, ModelOptions] = {}
    for text in models:
        name, source = _split_alias(text)
        has_alias = name != source
        if not (has_alias or name in served):
            name = _served_name(source)
        if name in flagged or (name in served and has_alias):
            raise InvalidRequestError(f"two models are named {name}", param="model")
        flagged[name] = served.get(name) or names.resolved(ModelOptions.of(source, model_flags))
    return Config(
        checks.record("", server, ServerOptions),
        file.limits.with_flags(limit_flags),
        flagged | served,
        names.resolved(ModelOptions.of(DEFAULT_MODEL, model_flags)),
    )


def _served_name(source: str) -> str:
    """A model that is given by a short name is served by its store's, to which that still leads."""
    located = locate(source)
    whole = names.resolve(located)
    is_whole = whole == located and "://" not in whole
    return source if is_whole else whole.rpartition("://")[2]


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _with_server_wide(server: ServerOptions, model_flags: Mapping[str, Any]) -> Mapping[str, Any]:
    """The flags, with what the `[server]` table sets for every model."""
    return model_flags if server.disk_cache else {**model_flags, "disk_cache": False}


def _split_alias(text: str) -> tuple[str, str]:
    alias, equals, source = text.partition("=")
    if not equals or parse_hub_name(text) or os.path.exists(locate(text)):  # noqa: PTH110 (as in locate)
        return text, text
    if not alias or not source:
        checks.refuse("model", "SOURCE or alias=SOURCE", text)
    return alias, source


def _read_file(
    path: Path, model_flags: Mapping[str, Any]
) -> tuple[_ConfigFile, dict[str, ModelOptions]]:
    with read_toml(path, FORMAT_VERSION, "config") as fields:
        file = checks.record("", fields, _ConfigFile)
        model_flags = _with_server_wide(file.server, model_flags)
        served = {}
        if file.server.state_dir is not None:
            state_dir = absolute("state_dir", file.server.state_dir, path.parent)
            file.server = msgspec.structs.replace(file.server, state_dir=state_dir)
        for name, table in file.models.items():
            source = locate(table.pop("source", name), path.parent)
            options = ModelOptions.of(source, table | _given(model_flags), path.parent)
            served[name] = names.resolved(options)
    return file, served
