"""llama.cpp's `/infill`, which llama.vim and llama.vscode use to complete code."""

import time
from collections.abc import Callable
from typing import Any

import msgspec

from inferry.core import checks
from inferry.core.events import Update
from inferry.core.generation import Usage
from inferry.core.requests import GenerateRequest, InfillFile, InfillPrompt
from inferry.protocols.errors import ErrorDetails, unsupported
from inferry.protocols.fields import Json
from inferry.protocols.openai.bodies import GenerationBody
from inferry.protocols.openai.errors import error_body
from inferry.protocols.openai.streams import EventStream
from inferry.protocols.openai.translation import generate_request
from inferry.protocols.server_events import data_event
from inferry.service.job_state import JobState


class ExtraFile(msgspec.Struct):
    text: str
    filename: str = ""
    time: Any = None  # When the editor picked it. A model is not shown this.


class InfillBody(GenerationBody, kw_only=True):
    """`prompt` is the cursor's line so far, and follows `input_prefix`."""

    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] = msgspec.field(default_factory=list)
    prompt: str = ""
    n_indent: int = 0
    t_max_predict_ms: float = 0
    response_fields: list[str] = msgspec.field(default_factory=list)

    # These steer llama.cpp's own machinery.
    id_slot: int | None = None
    samplers: list[str] | str | None = None
    t_max_prompt_ms: float | None = None

    def ignored_hints(self) -> list[str]:
        names = ("id_slot", "samplers", "t_max_prompt_ms")
        return super().ignored_hints() + [name for name in names if getattr(self, name) is not None]

    @property
    def only_warms_cache(self) -> bool:
        return self.n_predict == 0


def infill_request(body: InfillBody) -> GenerateRequest:
    if body.n != 1:
        raise unsupported("n", "an n other than 1")
    checks.integer("n_indent", body.n_indent, 0)
    if body.only_warms_cache:  # A request for no tokens would compute nothing.
        body = msgspec.structs.replace(body, n_predict=1)
    files = [InfillFile(file.filename, file.text) for file in body.input_extra]
    prefix = body.input_prefix + body.prompt
    prompt = InfillPrompt(prefix, body.input_suffix, files, trim=True, param="input_prefix")
    # llama.vim sends no temperature, and wants the likeliest code.
    return msgspec.structs.replace(generate_request(body, prompts=[prompt]), fallback_temperature=0)


class _LineLimits:
    """Finds where a reply must end: at a line with too little indentation, or one that is late."""

    def __init__(self, least_indent: int, most_seconds: float) -> None:
        self._least_indent = least_indent
        self._most_seconds = most_seconds  # With 0 or less, there is no limit.
        self._indent: int | None = None  # Of the new line, while it has only spaces and tabs.

    def find_end(self, text: str, seconds: float) -> int | None:
        """How much of this further text belongs to the reply, if the reply ends within it."""
        is_late = 0 < self._most_seconds < seconds
        for index, character in enumerate(text):
            if self._indent is not None:
                if character in " \t":
                    self._indent += 1
                    continue
                if self._indent < self._least_indent:
                    return index
                self._indent = None
            if character == "\n":
                if is_late:
                    return index + 1
                self._indent = 0
        return None


class InfillWriter(EventStream):
    """The writer of one reply, whole or streamed. It calls `stop_job` at a limit on lines."""

    def __init__(self, body: InfillBody, job: JobState, stop_job: Callable[[], object]) -> None:
        self._body = body
        self._job = job
        self._stop_job = stop_job
        self._limits = _LineLimits(body.n_indent, body.t_max_predict_ms / 1000)
        self._pieces: list[str] = []
        self._last_update = Update()
        self._is_cut = False

    def add(self, update: Update) -> str:
        """Takes the job's next update, and gives the text that it adds to the reply."""
        if self._is_cut or self._body.only_warms_cache:
            return ""
        self._last_update = update
        now = time.monotonic()
        end = self._limits.find_end(update.text, now - (self._job.output.first_token_at or now))
        if end is not None:
            self._is_cut = True
            self._stop_job()
        self._pieces.append(update.text[:end])
        return self._pieces[-1]

    def whole(self) -> Json:
        return self._summary("".join(self._pieces))

    def write(self, update: Update) -> bytes:
        text = self.add(update)
        return data_event({"index": 0, "content": text, "stop": False}) if text else b""

    def ending(self, error: ErrorDetails | None) -> bytes:
        return data_event(error_body(*error) if error else self._summary(""))

    def _summary(self, content: str) -> Json:
        usage = self._job.generation.usage
        timings = self._job.generation.timings
        predicted = 0 if self._body.only_warms_cache else usage.completion_tokens
        stop_type, stopping_word = self._stop()
        reply = {
            "index": 0,
            "content": content,
            "stop": True,
            "model": self._job.model,
            "stop_type": stop_type,
            "stopping_word": stopping_word,
            "tokens_predicted": predicted,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.prompt_tokens + predicted,
            "timings": {
                "cache_n": usage.cached_tokens,
                **_speed("prompt", usage.prompt_tokens - usage.cached_tokens, timings.prefill),
                **_speed("predicted", predicted, timings.decode),
                **_drafts(usage),
            },
        }
        return _select(reply, self._body.response_fields) if self._body.response_fields else reply

    def _stop(self) -> tuple[str, str]:
        """llama.cpp's word for why the reply ended, and the stop string if there was one."""
        reason = self._last_update.stop_reason
        if self._is_cut or self._last_update.finish_reason != "stop":
            return "limit", ""
        if reason in ("cancelled", "loop"):
            return "limit", ""
        return ("word", reason) if isinstance(reason, str) else ("eos", "")


def _drafts(usage: Usage) -> Json:
    if not usage.drafted_tokens:
        return {}
    return {"draft_n": usage.drafted_tokens, "draft_n_accepted": usage.accepted_tokens}


def _speed(stage: str, tokens: int, seconds: float) -> Json:
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": 1000 * seconds,
        f"{stage}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{stage}_per_second": tokens / seconds if seconds else 0.0,
    }


def _select(reply: Json, paths: list[str]) -> Json:
    """The values at paths such as "timings/prompt_n", each under its whole path."""
    timings = {f"timings/{name}": value for name, value in reply["timings"].items()}
    by_path = reply | timings
    return {path: by_path[path] for path in paths if path in by_path}
