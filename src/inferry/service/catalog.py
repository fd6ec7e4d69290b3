"""Which models a request may name, and which one answers where it names none."""

import asyncio
import contextlib
import functools
from collections.abc import Callable

import msgspec

from inferry.checkpoints import names, short_names
from inferry.core.errors import InvalidRequestError, ModelNotFoundError
from inferry.core.hub_names import parse_hub_name
from inferry.core.options import ModelOptions, locate
from inferry.core.requests import DescribeRequest
from inferry.service.job_state import JobState
from inferry.service.previews import Previews
from inferry.service.served_model import ServedModel
from inferry.service.served_stores import PULLED, ServedStores
from inferry.service.supervisor import Supervisor

DEFAULT_TAG = ":latest"  # Ollama's clients add it to any name that has no tag.
REMEMBERED_NAMES = 1024


class CatalogConfig(msgspec.Struct, frozen=True, dict=True):
    """The models that are served, and whether a request may name others."""

    named: dict[str, ModelOptions]  # By served name. The first is the default.
    # The options, apart from the source, of any other model. With None, no other is served.
    others: ModelOptions | None = None
    trusted: bool = False  # Whether requests come from this machine's user, and may name paths.
    defaults: list[str] = []  # If any, the only ones that answer a request that names none.
    stores: ServedStores | None = None  # Only a server has any.
    found: dict[str, ModelOptions] = {}  # By served name: what those held at the last look.

    @property
    def sources(self) -> dict[str, str]:
        return {name: options.source for name, options in self.named.items()}

    @functools.cached_property
    def served(self) -> dict[str, ModelOptions]:
        return self.named | self.found

    def served_name(self, name: str) -> str:
        """All the spellings of one hub name stand for one served model, and so do short names."""
        for spelling in (name, name.removesuffix(DEFAULT_TAG)):
            if spelling in self.served:
                return spelling
        hub_name = parse_hub_name(name)
        for served in self.served:
            if hub_name and parse_hub_name(served) == hub_name:
                return served
        if self.trusted:
            # A trusted name may be a path, and each has its own spelling in a batch's results.
            return self._named_by_short_name(name) or name
        if self._may_download(name):
            return str(hub_name)
        matches = short_names.matching(str(hub_name or name), self.served)
        return matches[0] if len(matches) == 1 else name

    def options_for(self, name: str) -> ModelOptions | None:
        name = self.served_name(name)
        if name in self.served or self.others is None:
            return self.served.get(name)
        if self.trusted:
            return msgspec.structs.replace(self.others, source=self._whole_name(locate(name)))
        # It is a hub name even if a folder here has the same one.
        may_download = self._may_download(name)
        return msgspec.structs.replace(self.others, source=name) if may_download else None

    def _may_download(self, name: str) -> bool:
        hub_name = parse_hub_name(name)
        return bool(self.others and hub_name and "/" in hub_name.repository)

    def _named_by_short_name(self, name: str) -> str | None:
        with contextlib.suppress(InvalidRequestError):
            located = locate(name)
            whole = self._whole_name(located)
            for served, options in self.named.items():
                if whole != located and options.source == whole:
                    return served
        return None

    def _whole_name(self, source: str) -> str:
        return self._remembering_resolve(source)

    @functools.cached_property
    def _remembering_resolve(self) -> Callable[[str], str]:
        """A batch asks for each row, and a name must mean one model throughout."""
        return functools.lru_cache(REMEMBERED_NAMES)(_resolve_if_unique)


def _resolve_if_unique(source: str) -> str:
    """A name that fits several models stays as it is, and the error of its load lists them."""
    try:
        return names.resolve(source)
    except InvalidRequestError:
        return source


class Catalog:
    """Finds the served model for a request, and registers one that it is allowed to add."""

    def __init__(self, supervisor: Supervisor, config: CatalogConfig) -> None:
        self.supervisor = supervisor
        self.config = config
        self.previews = Previews(supervisor)
        self._stores = config.stores
        self._looking = asyncio.Lock()
        for name, options in config.named.items():
            supervisor.register(options, name)
        if self._stores:
            self._serve_found(self._stores.models(config.named))

    async def models(self) -> list[ServedModel]:
        """All the served models, with what the stores hold now. Those given by name are first."""
        if self._stores:
            async with self._looking:  # So that an older look never follows a newer one.
                self._serve_found(await asyncio.to_thread(self._stores.models, self.config.named))
        return self.supervisor.served_models()

    def _serve_found(self, now: dict[str, ModelOptions]) -> None:
        """A model that has gone or changed is served as it was for as long as it is loaded."""
        for name, options in self.config.found.items():
            if now.get(name) != options:
                self._forget(name)
        served = {model.name for model in self.supervisor.served_models()}
        found = {name: options for name, options in self.config.found.items() if name in served}
        for name, options in now.items():
            if name not in served:
                found[self.supervisor.register(options, name)] = options
        self.config = msgspec.structs.replace(self.config, found=found)

    async def choose(self, name: str | None, purpose: str | None) -> str:
        """The served name. With none given, that of the first model that is for this purpose."""
        if purpose and not name:
            return await self._first_for(purpose)
        if name:
            await self._look_for(name)
            if options := self.config.options_for(name):
                self.supervisor.register(options, self.config.served_name(name))
        return self._find(name)

    async def _look_for(self, name: str) -> None:
        """It may have been pulled just now, and must then not be taken as short for another."""
        if (
            name not in self.config.served
            and name.removesuffix(DEFAULT_TAG) not in self.config.served
        ):
            await self.models()

    async def _first_for(self, purpose: str) -> str:
        """The first model that is for this purpose. One from a store comes after all the others."""
        given = [
            model
            for model in self.supervisor.served_models()
            if model.name not in self.config.found
        ]
        if self.config.trusted:  # Or one batch row's model would depend on the rows before it.
            allowed = self.config.defaults or self.config.named
            given = [model for model in given if model.name in allowed]
        # A lone model will say why it cannot do the task, or do it although it was not made to.
        lone = given[0].name if len(given) == 1 else None
        if lone and not self._stores:
            return lone
        name = await self._first_among(given, purpose, may_load=not lone or purpose == "text")
        if name is None:
            found = [model for model in await self.models() if model.name in self.config.found]
            name = await self._first_among(found, purpose, may_load=False) or lone
        if name is None:
            served = ", ".join([*(model.name for model in given), *self.config.found])
            raise ModelNotFoundError(
                f"none of the served models ({served}) is for {purpose}; name one, or serve "
                "another with -m",
                param="model",
            )
        return name

    async def _first_among(
        self, models: list[ServedModel], purpose: str, *, may_load: bool
    ) -> str | None:
        """A model whose files do not say what it is for may be loaded, if no other will do."""
        previewed = list(zip(models, await self.previews.of(models), strict=True))
        if purpose == "ocr":  # One that was made for documents, or else any that sees.
            for model, preview in previewed:
                if preview.writes_doctags:
                    return model.name
            purpose = "vision"
        for model, preview in previewed:
            if purpose in (preview.purposes or ()):
                return model.name
        for model, preview in previewed:
            if purpose == "text" and preview.has_two_kinds:
                return model.name
        for model, preview in previewed:
            if preview.purposes is None and may_load:
                await self._describe(model.name, background=False)  # If it fails, the next may do.
                (loaded,) = await self.previews.of([model])
                if purpose in (loaded.purposes or ()):
                    return model.name
        return None

    async def load(self, name: str, *, background: bool = False) -> None:
        (await self._describe(name, background=background)).raise_failure()

    async def _describe(self, name: str, *, background: bool) -> JobState:
        job = self.supervisor.submit(name, DescribeRequest(), background=background)
        try:
            await job.wait_async()
        finally:
            self.supervisor.cancel(job)
        return job

    def serves(self, name: str) -> bool:
        """Whether a request may name this model."""
        return self.config.options_for(name) is not None

    async def find(self, name: str | None) -> str:
        """The served name. Without one, the first model answers."""
        if name:
            await self._look_for(name)
        return self._find(name)

    def _find(self, name: str | None) -> str:
        """Its errors name only served models."""
        served = [model.name for model in self.supervisor.served_models()]
        if not name:
            return served[0]
        for spelling in (name, self.config.served_name(name)):
            if spelling in served:
                return spelling
        short_names.choose(name, self.config.served)  # It refuses a name that fits several.
        shown = name[:200]
        advice = f"To serve one under that name, start the server with `-m {shown}=SOURCE`"
        if self._stores and PULLED in self._stores.names:
            advice = f"A model is served once `inferry pull` has fetched it. {advice}"
        if question := short_names.suggestion(name, served):
            advice = f"{question} {advice}"
        raise ModelNotFoundError(
            f"the model {shown!r} is not served here; the served models are {', '.join(served)}. "
            f"{advice}",
            param="model",
        )

    def release(self, name: str) -> None:
        """Forgets a name that came with a request and never loaded."""
        with contextlib.suppress(ModelNotFoundError):
            if name not in self.config.served and self.supervisor.served_model(name).info is None:
                self._forget(name)

    def _forget(self, name: str) -> None:
        self.supervisor.forget(name)
        self.previews.forget(name)
