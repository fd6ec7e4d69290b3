"""The session: every model, job and worker of one program."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, Self, overload

from inferry.api.images import ImageModel
from inferry.api.text import TextModel
from inferry.checkpoints.names import resolved
from inferry.core import checks
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import DEFAULT_MODEL, ModelOptions
from inferry.core.results import BatchSummary
from inferry.core.status import JobStatus, Status
from inferry.core.task_outputs import Answer, Detection, Entity, Label, LabelScores, RankedDocument
from inferry.service.settings import IDLE_TRIM_SECONDS, IDLE_UNLOAD_SECONDS, IdleSeconds, Settings
from inferry.service.supervisor import Supervisor

if TYPE_CHECKING:
    from inferry.api.pipeline import Pipeline
    from inferry.batch import Profile
    from inferry.documents.ocr import Ocr

EncoderSource = str | os.PathLike[str] | bytes | BinaryIO


class Session:
    """The models and jobs of one program. Any thread or event loop may use it.

    Each model runs in a worker process of its own.

    `memory` is the budget for workers, caches and results: bytes, or text such as "8GB"; by
    default 80% of the machine or its cgroup. An idle worker gives its cache back after `idle_trim`
    seconds, and exits after `idle_unload`. Either may be "never". `on_progress` hears of downloads
    and first loads, in another thread. Workers end with the program, at the latest.
    """

    def __init__(
        self,
        *,
        memory: int | str | None = None,
        max_active_jobs: int | None = None,
        idle_trim: IdleSeconds = IDLE_TRIM_SECONDS,
        idle_unload: IdleSeconds = IDLE_UNLOAD_SECONDS,
        limits: Limits | Mapping[str, int] | None = None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> None:
        settings = Settings.of(memory, max_active_jobs, idle_trim, idle_unload, limits)
        self._supervisor = Supervisor(settings, on_progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown(force=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        import asyncio  # A caller with a loop has it already, and others need not pay for it.

        await asyncio.to_thread(self.shutdown, force=True)

    def text(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        name: str | None = None,
        quant: str | None = None,
        kv: str | None = None,
        draft: str | os.PathLike[str] | None = None,
        backend: str | None = None,
        device: str | None = None,
        context: int | None = None,
        cache_tokens: int | None = None,
        disk_cache: bool | None = None,
        threads: int | None = None,
        tool_format: str | None = None,
        upscale: bool | None = None,
        defaults: Mapping[str, Any] | None = None,
        download: bool = True,
    ) -> TextModel:
        """A text model, from a hub name, a folder or a GGUF file.

        `draft` names a small model that speeds up its replies and never changes them, or is "none".
        The same arguments give the same worker.
        """
        values = {
            "quant": quant,
            "kv": kv,
            "draft": draft,
            "backend": backend,
            "device": device,
            "context": context,
            "cache_tokens": cache_tokens,
            "disk_cache": disk_cache,
            "threads": threads,
            "tool_format": tool_format,
            "upscale": upscale,
            "defaults": defaults,
            "download": download,
        }
        options = resolved(ModelOptions.of(model, values))
        name = self._supervisor.register(options, _checked_name(name), for_text=True)
        return TextModel(self._supervisor, name)

    @overload
    def pipeline(
        self,
        task: Literal["text-classification", "image-classification"],
        model: EncoderSource,
        **options: Any,
    ) -> "Pipeline[list[Label], list[list[Label]]]": ...
    @overload
    def pipeline(
        self, task: Literal["zero-shot-classification"], model: EncoderSource, **options: Any
    ) -> "Pipeline[LabelScores, list[LabelScores]]": ...
    @overload
    def pipeline(
        self, task: Literal["token-classification"], model: EncoderSource, **options: Any
    ) -> "Pipeline[list[Entity], Any]": ...
    @overload
    def pipeline(
        self, task: Literal["text-ranking"], model: EncoderSource, **options: Any
    ) -> "Pipeline[list[RankedDocument], list[list[RankedDocument]]]": ...
    @overload
    def pipeline(
        self, task: Literal["question-answering"], model: EncoderSource, **options: Any
    ) -> "Pipeline[list[Answer], list[list[Answer]]]": ...
    @overload
    def pipeline(
        self, task: Literal["object-detection"], model: EncoderSource, **options: Any
    ) -> "Pipeline[list[Detection], list[list[Detection]]]": ...
    @overload
    def pipeline(self, task: str, model: EncoderSource, **options: Any) -> "Pipeline": ...
    def pipeline(
        self,
        task: str,
        model: EncoderSource,
        *,
        name: str | None = None,
        quant: str | None = None,
        backend: str | None = None,
        device: str | None = None,
        context: int | None = None,
        threads: int | None = None,
        accept_token_ids: bool | None = None,
        onnx_file: str | bytes | BinaryIO | None = None,
        onnx_providers: Sequence[str] | Mapping[str, Mapping[str, Any]] | None = None,
        onnx_buckets: bool | Mapping[str, Any] | None = None,
        download: bool = True,
        **parameters: Any,
    ) -> "Pipeline":
        """An encoder task. It loads the model now, and refuses one that does not fit the task.

        The model is a hub name, a folder, or an ONNX file: its path, its bytes or a stream.
        Further keywords are the task's parameters. Pipelines with the same model and options share
        one worker.
        """
        from inferry.api.pipeline import Pipeline
        from inferry.protocols.openai.pipelines import read_task

        task = read_task(task)
        source = _name_or_bytes(model)
        onnx = _name_or_bytes(onnx_file)
        if isinstance(source, bytes):
            if onnx is not None:
                checks.refuse("onnx_file", "left out where the model is bytes", onnx)
            onnx = source
            source = None
        values = {
            "quant": quant,
            "backend": backend,
            "device": device,
            "context": context,
            "threads": threads,
            "accept_token_ids": accept_token_ids,
            "onnx_data" if isinstance(onnx, bytes) else "onnx_file": onnx,
            "onnx_providers": onnx_providers,
            "onnx_buckets": onnx_buckets,
            "download": download,
        }
        options = resolved(ModelOptions.of(source, values))
        return Pipeline(self._supervisor, task, options, _checked_name(name), parameters)

    def images(
        self,
        model: str | os.PathLike[str],
        *,
        name: str | None = None,
        quant: str | None = None,
        backend: str | None = None,
        device: str | None = None,
        threads: int | None = None,
        staged: bool | None = None,
        text_encoder: str | os.PathLike[str] | None = None,
        text_encoder_2: str | os.PathLike[str] | None = None,
        transformer: str | os.PathLike[str] | None = None,
        vae: str | os.PathLike[str] | None = None,
        vae_tile: int | None = None,
        safety_checker: bool | None = None,
        truncate: bool | None = None,
        loras: Mapping[str, str | os.PathLike[str]] | None = None,
        image_defaults: Mapping[str, Any] | None = None,
        download: bool = True,
    ) -> ImageModel:
        """A text-to-image model in diffusers' layout, from a hub name or a folder.

        Its parts take turns in memory where `staged` is true; by default, where they do not fit the
        budget together. Each may come from a folder of its own. `loras` gives names to files.
        """
        values = {
            "quant": quant,
            "backend": backend,
            "device": device,
            "threads": threads,
            "staged": staged,
            "text_encoder": text_encoder,
            "text_encoder_2": text_encoder_2,
            "transformer": transformer,
            "vae": vae,
            "vae_tile": vae_tile,
            "safety_checker": safety_checker,
            "truncate": truncate,
            "loras": loras,
            "image_defaults": image_defaults,
            "download": download,
        }
        options = resolved(ModelOptions.of(model, values))
        name = self._supervisor.register(options, _checked_name(name))
        return ImageModel(self._supervisor, name)

    def ocr(
        self,
        model: str | os.PathLike[str] | TextModel | None = None,
        *,
        profile: "str | os.PathLike[str] | Profile | None" = None,
        settings: Mapping[str, Any] | None = None,
        pages_at_once: int | None = None,
        **options: Any,
    ) -> "Ocr":
        """Reads PDFs and images with a vision model, by default granite-docling.

        The profile is `doctags`, `plain`, `surya`, `two-pass` or a TOML file. By default it is
        `doctags` for a model that knows DocTags, `surya` for a Surya model, and otherwise `plain`.
        `settings` change the profile's. Further keywords are those of `text`.
        """
        from inferry.api.ocr import ocr_of, ocr_source  # Slow to import.

        if isinstance(model, TextModel):
            if options:
                checks.refuse("model", "a name, where there are model options", model)
            return ocr_of(model, self._supervisor.limits, profile, settings, pages_at_once)
        source, profile = ocr_source(model, profile)
        handle = self.text(source, **options)
        return ocr_of(handle, self._supervisor.limits, profile, settings, pages_at_once)

    def batch(
        self,
        input: str | os.PathLike[str],
        output: str | os.PathLike[str],
        *,
        on_progress: Callable[[BatchSummary], object] | None = None,
    ) -> BatchSummary:
        """Runs a file in OpenAI's batch format, or resumes it. Other jobs go ahead of its rows.

        A row's model is the `name` of one of this session's, a hub name or a path. For a row that
        names none, the session's first model answers.
        """
        from inferry.batch_files.run import BatchRun
        from inferry.service.catalog import Catalog, CatalogConfig
        from inferry.targets.identity import row_identity
        from inferry.targets.local import LocalTarget

        default_options = ModelOptions(source=DEFAULT_MODEL)
        named = {model.name: model.options for model in self._supervisor.served_models()}
        if not named:
            named = {DEFAULT_MODEL: default_options}
        first_model = next(iter(named))
        config = CatalogConfig(named, default_options, trusted=True, defaults=[first_model])
        target = LocalTarget(Catalog(self._supervisor, config))
        run = BatchRun(target, self._supervisor.limits, partial(row_identity, config), on_progress)
        return run.convert_blocking(Path(input), Path(output))

    def jobs(self) -> list[JobStatus]:
        """The unfinished jobs, oldest first, and those in the background after all others."""
        return self._supervisor.jobs()

    def cancel(self, job_id: str) -> JobStatus:
        """Cancels a job. It raises `JobNotFoundError` for one that is unknown or has ended."""
        return self._supervisor.cancel_by_id(job_id)

    def status(self) -> Status:
        """Workers with their memory, queues and statistics, and the memory budget."""
        return self._supervisor.status()

    def shutdown(self, *, force: bool = False) -> None:
        """Ends every worker, for good. Unfinished jobs refuse it, unless `force` cancels them."""
        self._supervisor.shutdown(force)


def _checked_name(name: str | None) -> str | None:
    return None if name is None else checks.record("name", name, str)


def _name_or_bytes(given: Any) -> Any:
    """Reads a stream or a buffer into bytes. A name or a path stays as it is."""
    data = given.read() if hasattr(given, "read") else given
    return bytes(data) if isinstance(data, bytearray | memoryview) else data


def supervisor_of(session: Session) -> Supervisor:
    """For our own front doors, which make typed requests that the handles have no method for."""
    return session._supervisor  # noqa: SLF001 (this module's own class)
