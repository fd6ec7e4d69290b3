"""Which models a request may name."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

from inferry.checkpoints import advice, hub, kinds
from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import InferryError, ModelNotFoundError
from inferry.core.options import DEFAULT_QUANT, ModelOptions
from inferry.core.sampling import Sampling
from inferry.openai_api.messages import Json
from inferry.server.config import Config
from inferry.service.slot import Slot
from inferry.service.supervisor import Supervisor


class Catalog:
    def __init__(self, supervisor: Supervisor, config: Config) -> None:
        self._supervisor, self._config = supervisor, config
        self._created = int(time.time())
        for name, options in config.models.items():
            supervisor.register(options, name)

    async def first_for(self, purpose: str, load: Callable[[str], Awaitable[None]]) -> str:
        """A model whose files do not say what it is for is loaded, if no other will do."""
        slots = self._supervisor.slots()
        for slot in slots:
            if purpose in (_purposes(slot) or ()):
                return slot.name
        for slot in slots if len(slots) > 1 else ():
            if _purposes(slot) is None:
                await load(slot.name)
                if purpose in (_purposes(slot) or ()):
                    return slot.name
        if len(slots) == 1:
            return slots[0].name  # It says why it cannot, or does so although it was not made to.
        raise ModelNotFoundError(
            f"none of the served models ({', '.join(slot.name for slot in slots)}) is for "
            f"{purpose}; name one, or serve another with -m",
            param="model",
        )

    def admit(self, name: str | None) -> str:
        """As `find`; but where downloads are allowed, a hub name becomes a served model."""
        new = name not in self._config.models and self._config.server.allow_download
        if name and new and "/" in name and hub.is_hub_name(name):
            # It is a hub name even if a folder here has the same one: no request names a path.
            options = msgspec.structs.replace(self._config.other_models, source=name)
            self._supervisor.register(options, name)
        return self.find(name)

    def find(self, name: str | None) -> str:
        """The served name. Without one, the first model answers."""
        served = [slot.name for slot in self._supervisor.slots()]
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
            if name not in self._config.models and self._supervisor.slot(name).info is None:
                self._supervisor.forget(name)

    def describe(self, slot: Slot) -> Json:
        """It reads files for a model that has never loaded."""
        options, info = slot.options, slot.info
        revision, defaults = (info.revision, info.defaults) if info else _declared(options)
        purposes = _purposes(slot)
        return {
            "id": slot.name,
            "object": "model",
            "created": self._created,
            "owned_by": "inferry",
            "state": slot.state,
            "revision": revision,
            "backend": info and info.backend,
            "tasks": info.tasks if info else sorted(purposes or ()),
            "quantization": info.quantization if info else options.quant or _usual_quant(options),
            "max_model_len": info.context if info else options.context,
            "defaults": (info.image_defaults if info else None) or defaults,
        }


def _on_disk(options: ModelOptions) -> Checkpoint | None:
    found = (hub.open_folder if Path(options.source).is_absolute() else hub.open_cached)(
        options.source
    )
    return found and hub.look_inside(found)


def _usual_quant(options: ModelOptions) -> str | None:
    """Only where its configuration tells."""
    with contextlib.suppress(InferryError):
        found = _on_disk(options)
        plain = (
            found
            and found.has_safetensors
            and not found.config.keys() & {"quantization", "quantization_config"}
        )
        if found and plain and found.config.get("model_type") in kinds.DECODER_TYPES:
            return DEFAULT_QUANT
    return None


def _declared(options: ModelOptions) -> tuple[str | None, Sampling]:
    with contextlib.suppress(InferryError):  # Its load will say what is wrong.
        if checkpoint := _on_disk(options):
            return checkpoint.revision, options.defaults.over(advice.sampling_defaults(checkpoint))
    return None, options.defaults


def _purposes(slot: Slot) -> set[str] | None:
    """None where only a load can tell. A classifier can embed too, but is not for that."""
    if slot.options.source.lower().endswith(".gguf"):
        return {"text"}  # Its header is slow to read.
    if slot.info and slot.info.tasks and "feature-extraction" not in slot.info.tasks[:-1]:
        return set(slot.info.tasks)
    try:
        checkpoint = _on_disk(slot.options)
        return kinds.purposes(checkpoint) if checkpoint else None
    except InferryError:
        return set()
