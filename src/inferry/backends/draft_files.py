"""Finds or downloads the model that the option `draft` names."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from inferry.backends.native import architectures
from inferry.checkpoints import hub, kinds
from inferry.checkpoints.folder import Checkpoint, pickled_weights
from inferry.checkpoints.gguf.files import gguf_files
from inferry.checkpoints.same_vocabulary import require_same_vocabulary
from inferry.core.errors import InferryError, UnsupportedModelError
from inferry.core.events import Progress
from inferry.core.options import NO_DRAFT, ModelOptions


def open_draft(
    main: Checkpoint,
    options: ModelOptions,
    on_progress: Callable[[Progress], None],
    *,
    refresh: bool = False,
) -> Checkpoint | None:
    """None where no draft model is named, or `main` is no text model. `main` needs no weights."""
    if not options.draft_source or kinds.kind_of(main) != "text":
        return None
    vet = partial(_refuse_unfit, main)
    try:
        found = hub.open_checkpoint(
            options.draft_source,
            download=options.download,
            select=_weight_files,
            vet=vet,
            on_progress=on_progress,
            refresh=refresh,
        )
        draft = hub.look_inside(found)
        vet(draft)
    except InferryError as error:
        if error.param != "draft":
            error.param = "draft"
            is_bare_word = len(Path(options.draft_source).parts) == 1  # Such as "off".
            hint = f" (for no draft model, give {NO_DRAFT!r})" if is_bare_word else ""
            error.args = (f"the draft model cannot be used{hint}: {error}",)
        raise
    return draft


def _weight_files(draft: Checkpoint) -> Iterator[str]:
    """A generator, so that the index of the shards is read only once it has been fetched."""
    yield from gguf_files(draft) or draft.weight_files()


def _refuse_unfit(main: Checkpoint, draft: Checkpoint) -> None:
    if kinds.kind_of(draft) != "text":
        raise UnsupportedModelError(f"{draft.source} generates no text")
    architectures.read_decoder(draft)
    if draft.revision and not (draft.file or draft.has_safetensors):
        raise pickled_weights(draft.source)
    require_same_vocabulary(main, draft)
