"""The models on this machine: in the hub's cache, and in the stores of Ollama and LM Studio.

Another program's store is only ever read. Its models have sources such as `ollama://llama3.2:1b`.
"""

from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.stores import downloads, lm_studio, ollama
from inferry.checkpoints.stores.base import FoundModel

OTHER_PROGRAMS = {"ollama": ollama, "lmstudio": lm_studio}  # By the scheme of their sources.


def local_models() -> list[FoundModel]:
    """No weights are opened, so some of these may be of a kind that does not run."""
    return downloads.cached_models() + other_programs_models()


def other_programs_models() -> list[FoundModel]:
    return [model for store in OTHER_PROGRAMS.values() for model in store.models()]


def owner_of(source: str) -> str | None:
    """The name of the program in whose store this model lies, if it lies in one."""
    scheme, separator, _ = source.partition("://")
    store = OTHER_PROGRAMS.get(scheme) if separator else None
    return store.PROGRAM if store else None


def open_in_place(source: str) -> Checkpoint:
    """Opens a model that has an `owner_of`."""
    scheme, _, name = source.partition("://")
    checkpoint: Checkpoint = OTHER_PROGRAMS[scheme].open_model(name)
    return checkpoint
