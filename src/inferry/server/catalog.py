"""Which models a request may name."""

import contextlib
import time
from pathlib import Path

import msgspec

from inferry.checkpoints import hub
from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import InferryError, ModelNotFoundError
from inferry.core.options import ModelOptions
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

    def admit(self, name: str | None, sees: bool) -> str:
        """As `find`; but where downloads are allowed, a hub name becomes a served model.

        With no name, the first model that may be able to see answers a request that needs one.
        """
        if sees and not name:
            slots = self._supervisor.slots()
            name = min(slots, key=lambda slot: {True: 0, None: 1, False: 2}[_sees(slot)]).name
        new = name not in self._config.models and self._config.server.allow_download
        if name and new and "/" in name and hub.HUB_NAME.fullmatch(name):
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
        return {
            "id": slot.name,
            "object": "model",
            "created": self._created,
            "owned_by": "inferry",
            "state": slot.state,
            "revision": revision,
            "backend": info and info.backend,
            "quantization": options.quant,
            "max_model_len": info.context if info else options.context,
            "defaults": defaults,
        }


def _on_disk(options: ModelOptions) -> Checkpoint | None:
    return (hub.open_folder if Path(options.source).is_absolute() else hub.open_cached)(
        options.source
    )


def _declared(options: ModelOptions) -> tuple[str | None, Sampling]:
    with contextlib.suppress(InferryError):  # Its load will say what is wrong.
        if checkpoint := _on_disk(options):
            return checkpoint.revision, options.defaults.over(checkpoint.sampling_defaults())
    return None, options.defaults


def _sees(slot: Slot) -> bool | None:
    """None for a model that is still to be downloaded."""
    if slot.info:
        return slot.info.sees_images
    try:
        checkpoint = _on_disk(slot.options)
        return "vision_config" in checkpoint.config if checkpoint else None
    except InferryError:
        return False
