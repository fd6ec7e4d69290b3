"""`inferry run`: one answer, or a chat."""

import contextlib
import re
import sys
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from inferry.cli import options, terminal
from inferry.cli.model_flags import GivenOptions, with_model_flags
from inferry.core.errors import ContextLengthError, InvalidRequestError
from inferry.core.options import DEFAULT_MODEL
from inferry.system import process
from inferry.system.files import decode_text

if TYPE_CHECKING:
    from inferry.api.job import Job
    from inferry.api.text import TextModel
    from inferry.core.generation import Generation

INTERRUPTED = 130
MODEL_NAME = re.compile(r"[\w.-]+/[\w.:-]+|\S+\.gguf", re.IGNORECASE)
# A terminal would act on these, and a model can be made to write them.
CONTROL_CHARACTERS = dict.fromkeys((*range(9), 11, 12, *range(14, 32), *range(127, 160)), "�")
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
    if model == DEFAULT_MODEL and prompt and MODEL_NAME.fullmatch(prompt[0]):  # Ollama's habit.
        terminal.note(f"inferry: {prompt[0]} is read as the prompt; put -m before a model's name")
    text = _read_prompt(prompt, raw)
    if raw and (system is not None or text is None or image):
        raise InvalidRequestError(
            "--raw needs a prompt, and takes no --system or --image", param="raw"
        )
    opening = [] if system is None else [{"role": "system", "content": system}]
    images = []
    if image:
        from inferry.media.images import image_input  # Slow to import.

        images = [{"type": "image", "image": image_input(path)} for path in image]
    with terminal.open_session(memory=memory) as session:
        handle = session.text(model, **model_options)
        info = handle.load()
        terminal.note(f"{model}: {info.summary()}")
        has_template = info.tokenizer and info.tokenizer.chat_template
        if "text" in info.tasks and not (raw or has_template):
            terminal.note(f"{model} has no chat template, so it continues the prompt")
        if text is None:
            _chat(handle, opening, images, sampling)
            return
        given = [*opening, _question(text, images)] if opening or images else text
        job = handle.submit(given, raw=raw, **sampling)
        result = _print_as_json(job) if as_json else _stream(job)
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


def _question(text: str, images: list[Any]) -> dict[str, Any]:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}]}


def _print_as_json(job: "Job") -> "Generation":
    """Ctrl-C ends the answer, and prints what it has."""
    with contextlib.suppress(KeyboardInterrupt):
        job.result()
    job.cancel()
    result = job.result()
    terminal.print_json({name: getattr(result, name) for name in JSON_FIELDS})
    return result


def _stream(job: "Job") -> "Generation":
    """Prints the answer to stdout and thinking to stderr. Ctrl-C ends it, and keeps its text."""
    from inferry.core.events import Update

    replacements = CONTROL_CHARACTERS if sys.stdout.isatty() else {}
    has_text = False
    is_thinking = False
    try:
        for event in job:
            if not isinstance(event, Update):
                continue
            if event.reasoning:
                reasoning = event.reasoning.translate(CONTROL_CHARACTERS)
                print(reasoning, end="", file=sys.stderr, flush=True)
                is_thinking = True
            if is_thinking and (event.text or event.finish_reason):
                terminal.note("\n")
                is_thinking = False
            if event.text:
                print(event.text.translate(replacements), end="", flush=True)
                has_text = True
    except KeyboardInterrupt:
        job.cancel()
    if has_text:
        print(flush=True)
    result = job.result()
    terminal.note(_describe_speed(result))
    return result


def _describe_speed(result: "Generation") -> str:
    usage = result.usage
    prefill = (usage.prompt_tokens - usage.cached_tokens) / (result.timings.prefill or 1)
    line = f"{usage.prompt_tokens} prompt tokens at {prefill:.0f}/s, {usage.completion_tokens} new"
    if usage.completion_tokens > 1:
        line += f" at {(usage.completion_tokens - 1) / result.timings.decode:.1f}/s"
    if usage.drafted_tokens:
        line += f"; {usage.accepted_tokens} of {usage.drafted_tokens} drafted tokens accepted"
    if result.finish_reason == "length":
        line += "; cut short by the token limit"
    return line


def _chat(
    model: "TextModel", opening: list[dict[str, str]], images: list[Any], sampling: dict[str, Any]
) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` its editing keys and history)

    terminal.note("Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D leaves.")
    messages: list[dict[str, Any]] = [*opening]
    while True:
        try:
            line = input("> ")
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if line.strip() in ("/exit", "/quit", "/bye"):
            return
        if line.strip() == "/clear":
            messages = [*opening]
        elif line.strip():
            is_first_turn = messages == opening
            asked = [*messages, _question(line, images if is_first_turn else [])]
            try:
                messages = [*asked, _stream(model.submit(asked, **sampling)).message]
            except ContextLengthError as error:
                terminal.note(f"inferry: {error}; /clear starts afresh")
