"""Previews of the served models, each read once and kept until its files change."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from inferry.checkpoints import hub
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.files import gguf_files
from inferry.checkpoints.gguf.projectors import is_named_as_projector
from inferry.core.errors import InferryError
from inferry.core.options import IN_MEMORY, ModelOptions
from inferry.service import wire
from inferry.service.preview import ModelFiles, ModelPreview
from inferry.service.served_model import ServedModel
from inferry.service.supervisor import Supervisor
from inferry.system import process
from inferry.system.channel import Channel

MOST_READING_SECONDS = 30  # For one model, which usually takes well under one.

log = logging.getLogger("inferry")


class _Wanted(NamedTuple):
    """A model, and the state of its files now."""

    model: ServedModel
    files: ModelFiles


class Previews:
    """Says what is known of each served model, without loading or downloading it.

    The files are read in a child process. A chat template is a stranger's program, and a GGUF
    header has a whole vocabulary, so neither should take the server's own time or memory.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._read: dict[str, ModelPreview] = {}  # By served name.
        self._reader = ThreadPoolExecutor(1, "inferry-previews")  # So there is one child at most.

    async def of(self, models: Sequence[ServedModel]) -> list[ModelPreview]:
        """A preview of each. Where a model has loaded, what its worker said takes precedence."""
        wanted = await asyncio.to_thread(
            lambda: [_Wanted(model, files_of(model.options)) for model in models]
        )
        if not all(map(self._is_read, wanted)):
            await asyncio.get_running_loop().run_in_executor(self._reader, self._read_all, wanted)
        return [self._as_served(model) for model in models]

    def forget(self, name: str) -> None:
        self._read.pop(name, None)

    def _is_read(self, wanted: _Wanted) -> bool:
        preview = self._read.get(wanted.model.name)
        return wanted.files == (preview.files if preview else ModelFiles())

    def _read_all(self, wanted: list[_Wanted]) -> None:
        unread = [each for each in wanted if not self._is_read(each)]
        while unread:
            self._read_with_one_child(unread)

    def _read_with_one_child(self, unread: list[_Wanted]) -> None:
        """Takes models off the list until it is empty, or one of them has cost us the child."""
        child, connection = process.start_child("inferry.service.preview_reader")
        connection.settimeout(MOST_READING_SECONDS)
        channel = Channel(connection)
        replies = channel.receive(ModelPreview)
        try:
            while unread:
                model, files = unread.pop(0)
                with contextlib.suppress(OSError):  # Then no reply comes either.
                    channel.send(wire.Open(model.options, self._supervisor.limits))
                preview = next(replies, None)
                self._read[model.name] = msgspec.structs.replace(
                    preview or ModelPreview(), files=files
                )
                if preview is None:
                    log.warning("the files of %s could not be read without loading it", model.name)
                    return
        finally:
            child.kill()
            child.wait()
            channel.close()

    def _as_served(self, model: ServedModel) -> ModelPreview:
        """What was read, with the model's options, the memory budget and any load applied."""
        options = model.options
        preview = msgspec.structs.replace(self._read.get(model.name) or ModelPreview())
        preview.defaults = options.defaults.over(preview.defaults)
        preview.quantization = preview.quantization or options.quant
        preview.context = preview.context or options.context
        if preview.needs and preview.needs.cache:
            with contextlib.suppress(InferryError):  # Its load will say why it does not fit.
                grant = self._supervisor.budget.plan(model.name, preview.needs, options, 1)
                preview.context = grant.context
        if info := model.info:
            preview.revision = info.revision
            preview.defaults = info.defaults
            preview.architecture = preview.architecture or info.architecture
            preview.quantization = info.quantization
            preview.context = info.context
            # A classifier can embed too, but is not for that.
            is_for_all_its_tasks = "feature-extraction" not in info.tasks[:-1]
            if info.tasks and is_for_all_its_tasks and not preview.has_two_kinds:
                preview.purposes = set(info.tasks)
        return preview


def files_of(options: ModelOptions) -> ModelFiles:
    """It opens none of the files. For a model that has none here, it gives the empty record."""
    if options.source.startswith(IN_MEMORY):
        return ModelFiles()
    try:
        found = hub.open_local(options.source)
        if found is None:
            return ModelFiles()
        names = gguf_files(found) or sorted(found.listing)
        stats = {name: (found.folder / name).stat() for name in names}
        # A GGUF model sees once its projector has come.
        projectors = sorted(filter(is_named_as_projector, _names_in_folder(found)))
    except (InferryError, OSError):
        return ModelFiles()
    described: list[object] = [
        (name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()
    ]
    described += projectors
    return ModelFiles(
        size=sum(stat.st_size for stat in stats.values()),
        modified_at=max((stat.st_mtime for stat in stats.values()), default=0.0),
        digest=hashlib.sha256(ascii((found.revision, described)).encode()).hexdigest(),
    )


def _names_in_folder(found: Checkpoint) -> set[str]:
    """The listing of a checkpoint that names one file has only that."""
    return {path.name for path in found.folder.glob("*")} if found.file else found.listing
