"""What is known of a model before it loads."""

import msgspec

from inferry.checkpoints import hub
from inferry.checkpoints.folder import Checkpoint
from inferry.core.options import ModelOptions
from inferry.core.sampling import Sampling
from inferry.service.wire import Needs


class ModelFiles(msgspec.Struct, frozen=True):
    """A model's files on this machine, taken together."""

    size: int = 0
    modified_at: float = 0.0  # Unix time.
    digest: str = ""  # Of their names, sizes and times. It changes when any of them does.


class ModelPreview(msgspec.Struct, kw_only=True):
    """What a model's configuration, headers and chat template say of it.

    A field keeps its default where they do not tell: the model may not be downloaded yet, or may
    be damaged. Its load will say what is wrong.
    """

    files: ModelFiles = ModelFiles()
    revision: str | None = None
    purposes: set[str] | None = None  # `text`, `vision` or tasks. None where only a load can tell.
    has_two_kinds: bool = False  # Whether it is an encoder that generates text when asked to.
    defaults: Sampling = Sampling()  # The makers', without those of the model's options.
    architecture: str | None = None
    file_format: str | None = None
    parameters: int | None = None
    quantization: str | None = None  # The one that a load will have.
    context: int | None = None  # The longest, which the memory budget may yet shorten.
    needs: Needs | None = None  # What its worker will ask of that budget.
    hidden_size: int | None = None
    chat_template: str | None = None
    reply_format: str | None = None  # None for a model with no chat template.
    generic_reply_format: bool | None = None
    thinks: bool = False
    infills: bool = False
    writes_doctags: bool = False  # Whether it was made to read documents, as granite-docling was.


def on_disk(options: ModelOptions) -> Checkpoint | None:
    """The model, if it is here already. A GGUF model's header is read, which is slow."""
    found = hub.open_local(options.source)
    return found and hub.look_inside(found)
