"""The stores whose models a server offers, besides those that it was given by name."""

from collections.abc import Mapping

import msgspec

from inferry.checkpoints import stores
from inferry.checkpoints.stores import downloads
from inferry.checkpoints.stores.base import FoundModel
from inferry.core.options import ModelOptions

PULLED = "pulled"
STORES = (PULLED, *stores.OTHER_PROGRAMS)


class ServedStores(msgspec.Struct, frozen=True):
    """Some of `STORES`, and the options that the server's flags give to every model."""

    names: list[str]
    options: ModelOptions

    def models(self, named: Mapping[str, ModelOptions]) -> dict[str, ModelOptions]:
        """What they hold now besides `named`, by served name. It reads folders.

        A model goes by its store's name for it, or by its source where another has that name.
        """
        served = dict(named)
        for store in (each for each in STORES if each in self.names):
            for model in _models_in(store):
                is_taken = model.name in served and served[model.name].source != model.source
                if not model.problem:
                    name = model.source if is_taken else model.name
                    served.setdefault(name, self._options_for(model))
        return {name: options for name, options in served.items() if name not in named}

    def _options_for(self, model: FoundModel) -> ModelOptions:
        """It loads as it was pulled, unless the server's flags say otherwise."""
        usual = ModelOptions(source=model.source)
        as_pulled = {
            option: model.options[option]
            for option in downloads.PULL_OPTIONS
            if option in model.options and getattr(self.options, option) == getattr(usual, option)
        }
        return msgspec.structs.replace(
            self.options, source=model.source, download=False, **as_pulled
        )


def _models_in(store: str) -> list[FoundModel]:
    if store == PULLED:
        return downloads.pulled_models()
    found: list[FoundModel] = stores.OTHER_PROGRAMS[store].models()
    return found
