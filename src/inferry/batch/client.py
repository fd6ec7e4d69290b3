"""The batch client."""

import contextlib
import copy
import os
from collections.abc import AsyncIterator, Iterable
from typing import Any

from inferry.batch.local import LocalTransport
from inferry.batch.profile import Profile
from inferry.batch.records import Item, Result
from inferry.batch.runner import Order, Runner
from inferry.batch.transport import Transport
from inferry.core import checks
from inferry.core.spans import span
from inferry.system.concurrency import for_each, run_blocking


class Client:
    """`target` is a `Session` with `model`, a `TextModel`, or an OpenAI-compatible URL.

    Further keywords change the profile's `Settings`.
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
        self._transport: Transport
        if isinstance(target, str):
            from inferry.batch.remote import RemoteTransport  # The SDK is slow to import.

            name = None if model is None else os.fspath(model)
            self._transport = RemoteTransport(target, name, api_key, self.profile.settings)
            return
        if hasattr(target, "transport"):  # A model that a higher layer knows how to reach.
            self._transport = target.transport(self.profile.settings)
            return
        if hasattr(target, "text"):
            target = target.text(model or self.profile.model)
        if not hasattr(target, "submit"):
            checks.refuse("target", "a Session, a TextModel or a URL", target)
        self._transport = LocalTransport(target, self.profile.settings)

    def run(self, items: Iterable[Item]) -> list[Result]:
        """The results, in the items' order. An item that fails has its error in its result.

        A mistake in an item itself, such as an unknown type of prompt, is raised before any runs.
        """
        return run_blocking(self.run_async(items))

    async def run_async(self, items: Iterable[Item]) -> list[Result]:
        orders = [Order.of(item, self.profile) for item in items]
        results: dict[int, Result] = {}
        with span("batch", items=len(orders)):
            async with open_runner(self) as runner:

                async def run_one(index: int) -> None:
                    with span("item", index=index):
                        results[index] = await runner.run(orders[index])

                await for_each(
                    range(len(orders)), run_one, min(len(orders), self.profile.settings.concurrency)
                )
        return [results[index] for index in range(len(orders))]


@contextlib.asynccontextmanager
async def open_runner(client: Client) -> AsyncIterator[Runner]:
    """For work whose next items depend on its results."""
    transport = copy.copy(client._transport)  # A connection belongs to one event loop.
    async with transport.connect():
        yield Runner(transport, client.profile)


def model_identity(client: Client) -> str:
    return client._transport.identity
