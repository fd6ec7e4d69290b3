"""Refuses the settings that a model would cut short, ignore or fail on."""

import copy
import threading
from collections.abc import Iterable

from inferry.backends.torch.diffusion.families import Base
from inferry.core import checks
from inferry.core.drawing import ImageSettings
from inferry.core.errors import ContextLengthError, InvalidRequestError


class Checker:
    """Any thread may call it, also while the family's pipeline draws."""

    def __init__(self, family: Base, tokenizers: Iterable[str], truncates: bool) -> None:
        pipeline = family.pipeline
        self._family, self._scheduler, self._truncates = family, pipeline.scheduler, truncates
        # Tokenizers change their own settings as they are called, so these are copies.
        self._tokenizers = {name: copy.deepcopy(getattr(pipeline, name)) for name in tokenizers}
        self._counting = threading.Lock()

    def check(self, settings: ImageSettings) -> None:
        family, guidance = self._family, settings.guidance
        if not family.takes_guidance and guidance not in (0, 1):
            checks.refuse("guidance", f"1 or 0, since this {family.title} is distilled", guidance)
        if not family.embeds_guidance and 0 < guidance < 1:
            checks.refuse("guidance", "above 1; or 1 or 0 for none", guidance)
        if settings.negative_prompt and not (
            family.takes_negative_prompt and family.is_guided(settings)
        ):
            needs = family.takes_negative_prompt and not family.embeds_guidance
            why = "needs guidance above 1" if needs else f"means nothing to this {family.title}"
            raise InvalidRequestError(f"negative_prompt {why}", param="negative_prompt")
        for name in () if self._truncates else ("prompt", "negative_prompt"):
            with self._counting:
                count, most = family.count_tokens(self._tokenizers, getattr(settings, name) or "")
            if count > most:
                raise ContextLengthError(
                    f"{name} has {count} tokens, and {family.title} reads {most}; shorten it, or "
                    "give the model the option truncate",
                    param=name,
                )
        try:
            family.check_steps(copy.deepcopy(self._scheduler), settings.steps)
        except (ValueError, IndexError, ZeroDivisionError) as error:
            scheduler = type(self._scheduler).__name__
            raise InvalidRequestError(
                f"this model's {scheduler} cannot take {settings.steps} steps: {error}",
                param="steps",
            ) from None
