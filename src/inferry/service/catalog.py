"""Which models a request may name, and which one answers where it names none."""

import contextlib

import msgspec

from inferry.core.errors import ModelNotFoundError
from inferry.core.hub_names import parse_hub_name
from inferry.core.options import ModelOptions, locate
from inferry.core.requests import DescribeRequest
from inferry.service.job_state import JobState
from inferry.service.previews import Previews
from inferry.service.supervisor import Supervisor

DEFAULT_TAG = ":latest"  # Ollama's clients add it to any name that has no tag.


class CatalogConfig(msgspec.Struct, frozen=True):
    """The models that are served, and whether a request may name others."""

    named: dict[str, ModelOptions]  # By served name. The first is the default.
    # The options, apart from the source, of any other model. With None, no other is served.
    others: ModelOptions | None = None
    trusted: bool = False  # Whether requests come from this machine's user, and may name paths.
    defaults: list[str] = []  # If any, the only ones that answer a request that names none.

    @property
    def sources(self) -> dict[str, str]:
        return {name: options.source for name, options in self.named.items()}

    def served_name(self, name: str) -> str:
        """All the spellings of one hub name stand for one served model."""
        for spelling in (name, name.removesuffix(DEFAULT_TAG)):
            if spelling in self.named:
                return spelling
        hub_name = parse_hub_name(name)
        if hub_name is None:
            return name
        for served in self.named:
            if parse_hub_name(served) == hub_name:
                return served
        # A trusted name may be a path, and each has its own spelling in a batch's results.
        return name if self.trusted else str(hub_name)

    def options_for(self, name: str) -> ModelOptions | None:
        name = self.served_name(name)
        if name in self.named or self.others is None:
            return self.named.get(name)
        if self.trusted:
            return msgspec.structs.replace(self.others, source=locate(name))
        # It is a hub name even if a folder here has the same one.
        from_hub = (hub_name := parse_hub_name(name)) and "/" in hub_name.repository
        return msgspec.structs.replace(self.others, source=name) if from_hub else None


class Catalog:
    """Finds the served model for a request, and registers one that it is allowed to add."""

    def __init__(self, supervisor: Supervisor, config: CatalogConfig) -> None:
        self.supervisor = supervisor
        self.config = config
        self.previews = Previews(supervisor)
        for name, options in config.named.items():
            supervisor.register(options, name)

    async def choose(self, name: str | None, purpose: str | None) -> str:
        """The served name. With none given, that of the first model that is for this purpose."""
        if purpose and not name:
            return await self._first_for(purpose)
        if name and (options := self.config.options_for(name)):
            self.supervisor.register(options, self.config.served_name(name))
        return self.find(name)

    async def _first_for(self, purpose: str) -> str:
        """The first model that is for this purpose.

        A model whose files do not say what it is for is loaded, if no other will do.
        """
        models = self.supervisor.served_models()
        if self.config.trusted:  # Or one batch row's model would depend on the rows before it.
            allowed = self.config.defaults or self.config.named
            models = [model for model in models if model.name in allowed]
        if len(models) == 1:
            # It will say why it cannot do the task, or do it although it was not made to.
            return models[0].name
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
            if preview.purposes is None:
                await self._describe(model.name, background=False)  # If it fails, the next may do.
                (loaded,) = await self.previews.of([model])
                if purpose in (loaded.purposes or ()):
                    return model.name
        raise ModelNotFoundError(
            f"none of the served models ({', '.join(model.name for model in models)}) is for "
            f"{purpose}; name one, or serve another with -m",
            param="model",
        )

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

    def find(self, name: str | None) -> str:
        """The served name. Without one, the first model answers."""
        served = [model.name for model in self.supervisor.served_models()]
        if not name:
            return served[0]
        for spelling in (name, self.config.served_name(name)):
            if spelling in served:
                return spelling
        raise ModelNotFoundError(
            f"the model {name[:200]!r} is not served here; the served models are "
            f"{', '.join(served)}. To serve one under that name, start the server with "
            f"`-m {name[:200]}=SOURCE`",
            param="model",
        )

    def release(self, name: str) -> None:
        """Forgets a name that came with a request and never loaded."""
        with contextlib.suppress(ModelNotFoundError):
            if name not in self.config.named and self.supervisor.served_model(name).info is None:
                self.supervisor.forget(name)
                self.previews.forget(name)
