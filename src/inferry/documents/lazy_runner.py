"""The way to the vision model, which is not taken until a page needs it."""

import asyncio
from collections.abc import Callable

from inferry.batch.profile import Profile
from inferry.batch.runner import Runner


class LazyRunner:
    """A `Runner` whose profile may be chosen late.

    Where the caller names a model and no profile, the model's tokenizer decides, and that downloads
    and loads it. A document whose pages all have a text layer must do neither. So until `get` is
    called, `profile` is only a stand-in, which is good for rendering a page.
    """

    def __init__(self, runner: Runner, choose_profile: Callable[[], Profile] | None = None) -> None:
        self.target = runner.target
        self._runner = runner
        self._choose_profile = choose_profile
        self._lock = asyncio.Lock()

    @property
    def profile(self) -> Profile:
        return self._runner.profile

    @property
    def has_chosen(self) -> bool:
        return self._choose_profile is None

    async def get(self) -> Runner:
        """The runner, with the profile that the model needs."""
        async with self._lock:
            if self._choose_profile:
                profile = await asyncio.to_thread(self._choose_profile)
                self._runner = self._runner.with_profile(profile)
                self._choose_profile = None
        return self._runner
