"""The batch client."""

import contextlib
import os
from collections.abc import AsyncIterator, Iterable
from typing import Any

from inferry.batch.profile import Profile
from inferry.batch.records import Item, Result
from inferry.batch.runner import CheckedItem, Runner
from inferry.core import checks
from inferry.system.concurrency import for_each, run_blocking
from inferry.system.spans import span
from inferry.targets.base import VisionModel
from inferry.targets.pacing import Pacing


class Client:
    """Sends many images to one vision model, and retries those that fail or loop.

    `target` is a `Session` with `model`, a `TextModel`, or an OpenAI-compatible URL. Further
    keywords change the profile's `Settings`.
    """

    def __init__(
        self,
        target: Any,
        model: str | os.PathLike[str] | None = None,
        *,
        profile: str | os.PathLike[str] | Profile = "plain",
        api_key: str | None = None,
        **settings: Any,
    ) -> None:
        self.profile = Profile.load(profile).with_settings(settings)
        self._model = _find_model(target, model, api_key, self.profile)

    def run(self, items: Iterable[Item]) -> list[Result]:
        """The results, in the items' order. An item that fails has its error in its result.

        A mistake in an item itself, such as an unknown type of prompt, is raised before any runs.
        """
        return run_blocking(self.run_async(items))

    async def run_async(self, items: Iterable[Item]) -> list[Result]:
        checked = [CheckedItem.of(item, self.profile) for item in items]
        indices = range(len(checked))
        results: dict[int, Result] = {}
        with span("batch", items=len(checked)):
            async with open_runner(self, waits_out_outages=False) as runner:

                async def run_one(index: int) -> None:
                    with span("item", index=index):
                        results[index] = await runner.run(checked[index])

                await for_each(indices, run_one, runner.target.window)
        return [results[index] for index in indices]


@contextlib.asynccontextmanager
async def open_runner(client: Client, *, waits_out_outages: bool) -> AsyncIterator[Runner]:
    """Connects for one run. OCR uses it directly, since its next items depend on its results.

    `waits_out_outages` decides only where the settings have no `outage_wait`.
    """
    settings = client.profile.settings
    outage_wait = settings.outage_wait
    if outage_wait is None:
        outage_wait = settings.timeout if waits_out_outages else 0
    model = client._model  # noqa: SLF001 (this module's own class)
    target = model.make_target(Pacing(settings.concurrency, settings.timeout))
    async with target.connect():
        yield Runner(target, client.profile, outage_wait)


def model_identity(client: Client) -> str:
    return client._model.identity  # noqa: SLF001 (this module's own class)


def _find_model(
    target: Any, model: str | os.PathLike[str] | None, api_key: str | None, profile: Profile
) -> VisionModel:
    """`Session` and `TextModel` are in a higher layer, so they are known by their methods."""
    if isinstance(target, VisionModel):
        return target
    if isinstance(target, str):
        from inferry.targets.remote import remote_model  # The SDK is slow to import.

        return remote_model(target, None if model is None else os.fspath(model), api_key)
    if hasattr(target, "text"):
        target = target.text(model or profile.model)
    if not hasattr(target, "as_vision_model"):
        checks.refuse("target", "a Session, a TextModel or a URL", target)
    local: VisionModel = target.as_vision_model()
    return local
