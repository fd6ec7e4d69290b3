"""Refuses the settings that a model would cut short, ignore or fail on."""

import copy
import threading
from collections.abc import Iterable

from inferry.backends.torch.diffusion.families.base import BaseFamily
from inferry.core import checks
from inferry.core.errors import ContextLengthError, InvalidRequestError
from inferry.core.images import ImageSettings


class SettingsChecker:
    """Checks a picture's settings. Any thread may call it, even while the pipeline draws."""

    def __init__(self, family: BaseFamily, tokenizers: Iterable[str], truncates: bool) -> None:
        pipeline = family.pipeline
        self._family = family
        self._scheduler = pipeline.scheduler
        self._truncates = truncates
        # Tokenizers change their own settings as they are called, so these are copies.
        self._tokenizers = {name: copy.deepcopy(getattr(pipeline, name)) for name in tokenizers}
        self._counting = threading.Lock()

    def check(self, settings: ImageSettings) -> None:
        self._check_guidance(settings.guidance)
        if settings.negative_prompt:
            self._check_negative_prompt(settings)
        if not self._truncates:
            self._check_length("prompt", settings.prompt)
            self._check_length("negative_prompt", settings.negative_prompt or "")
        self._check_steps(settings.steps)

    def _check_guidance(self, guidance: float) -> None:
        family = self._family
        if not family.takes_guidance and guidance not in (0, 1):
            checks.refuse("guidance", f"1 or 0, since this {family.title} is distilled", guidance)
        if not family.embeds_guidance and 0 < guidance < 1:
            checks.refuse("guidance", "above 1; or 1 or 0 for none", guidance)

    def _check_negative_prompt(self, settings: ImageSettings) -> None:
        family = self._family
        if not family.takes_negative_prompt or family.embeds_guidance:
            problem = f"means nothing to this {family.title}"
        elif not family.is_guided(settings):
            problem = "needs guidance above 1"
        else:
            return
        raise InvalidRequestError(f"negative_prompt {problem}", param="negative_prompt")

    def _check_length(self, name: str, prompt: str) -> None:
        with self._counting:
            count, most = self._family.count_tokens(self._tokenizers, prompt)
        if count > most:
            raise ContextLengthError(
                f"{name} has {count} tokens, and {self._family.title} reads {most}; shorten it, or "
                "give the model the option truncate",
                param=name,
            )

    def _check_steps(self, steps: int) -> None:
        try:
            self._family.check_steps(copy.deepcopy(self._scheduler), steps)
        except (ValueError, IndexError, ZeroDivisionError) as error:
            scheduler = type(self._scheduler).__name__
            raise InvalidRequestError(
                f"this model's {scheduler} cannot take {steps} steps: {error}",
                param="steps",
            ) from None
