"""`inferry run`: one answer, or a chat."""

import contextlib
import sys
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from inferry.cli import options, terminal
from inferry.cli.model_flags import GivenOptions, with_model_flags
from inferry.cli.model_in_prompt import warn_of_model_in_prompt
from inferry.core.errors import InvalidRequestError
from inferry.core.options import DEFAULT_MODEL
from inferry.system import process
from inferry.system.files import decode_text

if TYPE_CHECKING:
    from inferry.api.job import Job
    from inferry.core.generation import Generation

INTERRUPTED = 130
JSON_FIELDS = ("text", "reasoning", "tokens", "finish_reason", "stop_reason", "usage", "timings")


@with_model_flags
def run(
    prompt: Annotated[
        list[str] | None,
        Argument(metavar="PROMPT", help="A - in it, or no prompt, reads a pipe."),
    ] = None,
    model: options.Model = DEFAULT_MODEL,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="An image to ask about; repeatable.")
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt, with no chat template.")
    ] = False,
    max_tokens: Annotated[int | None, Option(metavar="N", help="The longest reply.")] = None,
    temperature: Annotated[float | None, Option(metavar="X", help="The model's own, or 0.")] = None,
    top_p: Annotated[
        float | None, Option(metavar="X", help="Keep tokens up to this total probability.")
    ] = None,
    top_k: Annotated[int | None, Option(metavar="N", help="Keep the N likeliest tokens.")] = None,
    min_p: Annotated[
        float | None, Option(metavar="X", help="Drop tokens below X times the likeliest.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(metavar="X", help="Above 1, it discourages repeats.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A stop string; repeatable.")
    ] = None,
    no_history: Annotated[
        bool, Option("--no-history", help="Do not keep what is typed in a chat.")
    ] = False,
    *,
    model_options: GivenOptions,
    memory: options.Memory = None,
    as_json: options.Json = False,
) -> None:
    """Stream one answer, or chat.

    The answer goes to stdout, and statistics to stderr. With no prompt or pipe, it opens a chat.
    """
    from inferry.core.sampling import Sampling

    values = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "stop": stop,
    }
    sampling = Sampling.of(values).given()
    if model == DEFAULT_MODEL and prompt:
        warn_of_model_in_prompt(prompt)
    text = _read_prompt(prompt, raw)
    if raw and (system is not None or text is None or image):
        raise InvalidRequestError(
            "--raw needs a prompt, and takes no --system or --image", param="raw"
        )
    images = []
    if image:
        from inferry.media.images import image_input  # Slow to import.

        images = [image_input(path) for path in image]  # A wrong path should not wait for a model.
    with terminal.open_session(memory=memory) as session:
        handle = session.text(model, **model_options)
        info = handle.load()
        terminal.note(f"{model}: {info.summary()}")
        if text is None:
            from inferry.cli.chat.loop import Chat
            from inferry.cli.chat.models import ChatModel

            chat = Chat(
                session,
                ChatModel(model, handle),
                model_options=model_options,
                sampling=sampling,
                system=system,
                keeps_history=not no_history,
            )
            for path in image or []:
                chat.attach(path)
            chat.run()
            return
        is_continued = raw or not (info.tokenizer and info.tokenizer.chat_template)
        if "text" in info.tasks and is_continued and not raw:
            terminal.note(f"{model} has no chat template, so it continues the prompt")
        job = handle.submit(text, raw=raw, system=system, images=images or None, **sampling)
        result = _print_as_json(job) if as_json else _stream(job, is_markdown=not is_continued)
        if result.stop_reason == "cancelled":
            raise Exit(INTERRUPTED)


def _read_prompt(words: list[str] | None, raw: bool) -> str | None:
    """The words, with the piped input in place of a "-". None asks for a chat."""
    if not words and sys.stdin and sys.stdin.isatty():
        return None
    if words and "-" not in words:
        # Reading it unasked would swallow the input of a shell loop, or wait on an idle pipe.
        if process.input_is_waiting():
            terminal.note(
                "inferry: the piped input is not read; put - in the prompt where it belongs"
            )
        return _not_empty(" ".join(words))
    piped = decode_text(sys.stdin.buffer.read() if sys.stdin else b"", "the input")
    if not raw:
        piped = piped.rstrip("\n")
    paragraphs = []
    for is_dash, group in groupby(words or ["-"], lambda word: word == "-"):
        paragraphs.append(piped if is_dash else " ".join(group))
    return _not_empty("\n\n".join(paragraphs))


def _not_empty(text: str) -> str:
    if not text.strip():
        raise InvalidRequestError("the prompt is empty", param="prompt")
    return text


def _print_as_json(job: "Job") -> "Generation":
    """Ctrl-C ends the answer, and prints what it has."""
    with contextlib.suppress(KeyboardInterrupt):
        job.result()
    job.cancel()
    result = job.result()
    terminal.print_json({name: getattr(result, name) for name in JSON_FIELDS})
    return result


def _stream(job: "Job", *, is_markdown: bool) -> "Generation":
    """Prints the answer to stdout and thinking to stderr. Ctrl-C ends it, and keeps its text."""
    from inferry.cli.chat.replies import ReplyDisplay, describe_speed

    display = ReplyDisplay(is_markdown=is_markdown)
    with job, contextlib.closing(display), contextlib.suppress(KeyboardInterrupt):
        for event in job:
            display.show(event)
    result = job.result()
    terminal.note(describe_speed(result))
    return result
