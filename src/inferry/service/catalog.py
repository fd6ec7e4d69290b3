"""Which models a request may name, and which one answers where it names none."""

import contextlib
from pathlib import Path

import msgspec

from inferry.checkpoints import hub, kinds
from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import InferryError, ModelNotFoundError
from inferry.core.options import ModelOptions, locate
from inferry.core.requests import DescribeRequest
from inferry.service.job_state import JobState
from inferry.service.served_model import ServedModel
from inferry.service.supervisor import Supervisor


class CatalogConfig(msgspec.Struct, frozen=True):
    named: dict[str, ModelOptions]  # By served name. The first is the default.
    others: ModelOptions | None = None  # But for its source, those of a model that is not named.
    trusted: bool = False  # Whether requests come from this machine's user, and may name paths.
    defaults: list[str] = []  # If any, the only ones that answer a request that names none.

    @property
    def sources(self) -> dict[str, str]:
        return {name: options.source for name, options in self.named.items()}

    def options_for(self, name: str) -> ModelOptions | None:
        if name in self.named or self.others is None:
            return self.named.get(name)
        if self.trusted:
            return msgspec.structs.replace(self.others, source=locate(name))
        # It is a hub name even if a folder here has the same one.
        from_hub = "/" in name and hub.is_hub_name(name)
        return msgspec.structs.replace(self.others, source=name) if from_hub else None


class Catalog:
    def __init__(self, supervisor: Supervisor, offer: CatalogConfig) -> None:
        self.supervisor, self.offer = supervisor, offer
        for name, options in offer.named.items():
            supervisor.register(options, name)

    async def choose(self, name: str | None, purpose: str | None) -> str:
        """The served name. With none given, that of the first model that is for this purpose."""
        if purpose and not name:
            return await self._first_for(purpose)
        if name and (options := self.offer.options_for(name)):
            self.supervisor.register(options, name)
        return self.find(name)

    async def _first_for(self, purpose: str) -> str:
        """A model whose files do not say what it is for is loaded, if no other will do."""
        slots = self.supervisor.slots()
        if self.offer.trusted:  # Or one batch row's model would depend on the rows before it.
            slots = [
                slot for slot in slots if slot.name in (self.offer.defaults or self.offer.named)
            ]
        if len(slots) == 1:
            return slots[0].name  # It says why it cannot, or does so although it was not made to.
        for slot in slots:
            if purpose in (purposes_of(slot) or ()):
                return slot.name
        for slot in slots:
            if purposes_of(slot) is None:
                await self._describe(slot.name, background=False)  # If it fails, the next may do.
                if purpose in (purposes_of(slot) or ()):
                    return slot.name
        raise ModelNotFoundError(
            f"none of the served models ({', '.join(slot.name for slot in slots)}) is for "
            f"{purpose}; name one, or serve another with -m",
            param="model",
        )

    async def load(self, name: str, *, background: bool = False) -> None:
        (await self._describe(name, background=background)).raise_failure()

    async def _describe(self, name: str, *, background: bool) -> JobState:
        ticket = self.supervisor.submit(name, DescribeRequest(), background=background)
        try:
            await ticket.wait_async()
        finally:
            self.supervisor.cancel(ticket)
        return ticket

    def find(self, name: str | None) -> str:
        """The served name. Without one, the first model answers."""
        served = [slot.name for slot in self.supervisor.slots()]
        if not name or name in served:
            return name or served[0]
        raise ModelNotFoundError(
            f"the model {name[:200]!r} is not served here; the served models are "
            f"{', '.join(served)}. To serve one under that name, start the server with "
            f"`-m {name[:200]}=SOURCE`",
            param="model",
        )

    def release(self, name: str) -> None:
        """Forgets a name that came with a request and never loaded."""
        with contextlib.suppress(ModelNotFoundError):
            if name not in self.offer.named and self.supervisor.slot(name).info is None:
                self.supervisor.forget(name)


def on_disk(options: ModelOptions) -> Checkpoint | None:
    found = (hub.open_folder if Path(options.source).is_absolute() else hub.open_cached)(
        options.source
    )
    return found and hub.look_inside(found)


def purposes_of(slot: ServedModel) -> set[str] | None:
    """None where only a load can tell. A classifier can embed too, but is not for that."""
    if slot.options.source.lower().endswith(".gguf"):
        return {"text"}  # Its header is slow to read.
    if slot.info and slot.info.tasks and "feature-extraction" not in slot.info.tasks[:-1]:
        return set(slot.info.tasks)
    try:
        checkpoint = on_disk(slot.options)
        return kinds.purposes(checkpoint) if checkpoint else None
    except InferryError:
        return set()
