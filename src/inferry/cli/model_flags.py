"""The flags that say how a model is loaded. Each is declared once, with the commands that take it.

To give a new field of `ModelOptions` a flag, add one `ModelFlag` to `FLAGS`. Its value then reaches
each of its commands in their `model_options`.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

from inferry.core import checks
from inferry.core.options import BACKENDS, DEVICES, KV_TYPES, QUANTS, absolute, locate_draft

# The model options that the user gave, by their names in `ModelOptions`.
GivenOptions = dict[str, Any]

TEXT_COMMANDS = ("run", "serve", "batch", "ocr", "bench", "perplexity", "show")


class ModelFlag(NamedTuple):
    """A flag, and the field of `ModelOptions` that it sets."""

    option: str
    kind: Any  # The type that Typer parses.
    declaration: Any  # Typer's `Option`.
    commands: tuple[str, ...]
    default: Any = None
    convert: Callable[[Any], Any] | None = None  # From the flag's value to the option's.


def _named_loras(texts: list[str]) -> dict[str, str]:
    """Each path starts in the working folder, even for a model from the configuration."""
    loras = {}
    for text in texts:
        name, _, path = text.partition("=")
        if not (name and path):
            checks.refuse("lora", "NAME=FILE", text)
        loras[name] = absolute("lora", path)
    return loras


def _part_flag(option: str, help_text: str) -> ModelFlag:
    """For a part of an image model that comes from a folder of its own."""
    return ModelFlag(option, Path | None, Option(metavar="DIR", help=help_text), ("image",))


_STAGED = Option("--staged/--warm", help="Load an image model's parts in turn, or keep them all.")

FLAGS = [
    ModelFlag(
        "quant",
        str | None,
        Option(metavar="|".join(QUANTS), help="How float weights are packed (q8; encoders q16)."),
        (*TEXT_COMMANDS, "pipe", "pull"),
    ),
    ModelFlag(
        "quant",
        str | None,
        Option(metavar="q8|q4|f16|f32", help="Pack or convert float weights."),
        ("image",),
    ),
    ModelFlag(
        "kv",
        str | None,
        Option(
            metavar="|".join(KV_TYPES),
            help="How the cache keeps keys and values (q16; f32 with --quant f32).",
        ),
        TEXT_COMMANDS,
    ),
    ModelFlag(
        "draft",
        str | None,
        Option(
            metavar="MODEL|none",
            help="A small model that drafts tokens (the model's own prediction head).",
        ),
        ("run", "serve", "batch", "ocr", "pull"),  # Bench measures plain decoding.
        convert=locate_draft,  # In the working folder, even for a model from the configuration.
    ),
    ModelFlag(
        "backend",
        str | None,
        Option(metavar="|".join(BACKENDS), help="What runs the model."),
        (*TEXT_COMMANDS, "pipe", "image", "pull"),
    ),
    ModelFlag(
        "device",
        str | None,
        Option(metavar="|".join(DEVICES), help="Where the model runs."),
        (*TEXT_COMMANDS, "pipe", "image"),
    ),
    ModelFlag(
        "context",
        int | None,
        Option(
            metavar="N",
            help="Tokens of a prompt and its reply (all that the model has and that fit).",
        ),
        (
            "run",
            "serve",
            "batch",
            "ocr",
            "bench",
            "pipe",
            "show",
        ),  # For perplexity, it is the window.
    ),
    ModelFlag(
        "cache_tokens",
        int | None,
        Option(metavar="N", help="Tokens that each model's cache keeps for reuse (16,384)."),
        ("serve",),
    ),
    ModelFlag(
        "disk_cache",
        bool,
        Option("--no-disk-cache", help="Neither write long prompts to disk nor read them from it."),
        ("run", "serve", "batch"),
        default=False,
        convert=lambda no_disk_cache: not no_disk_cache,
    ),
    ModelFlag(
        "threads",
        int | None,
        Option(metavar="N", help="Threads (one for each usable core)."),
        (*TEXT_COMMANDS, "pipe", "image"),
    ),
    ModelFlag(
        "tool_format",
        str | None,
        Option(
            metavar="auto|generic|hermes|llama3|mistral",
            help="How the model writes tool calls: one of these, or another format of the manual.",
        ),
        ("serve",),
    ),
    ModelFlag(
        "upscale",
        bool,
        Option("--no-upscale", help="Give a small image only the tiles that its size needs."),
        ("run", "serve", "ocr"),
        default=False,
        convert=lambda no_upscale: not no_upscale,
    ),
    ModelFlag(
        "truncate",
        bool,
        Option(
            "--truncate",
            help="Cut an input that is too long for an encoder or an image model, "
            "and not refuse it.",
        ),
        ("serve", "batch", "pipe", "image"),
        default=False,
    ),
    ModelFlag(
        "onnx_file",
        str | None,
        Option(metavar="NAME", help="Which of a model's ONNX files to run."),
        ("serve", "batch", "pipe", "pull"),
    ),
    ModelFlag(
        "onnx_providers",
        list[str] | None,
        Option(
            "--onnx-provider",
            metavar="NAME",
            help="An ONNX Runtime execution provider; repeatable.",
        ),
        ("serve", "pipe"),
    ),
    ModelFlag("staged", bool | None, _STAGED, ("serve",)),
    ModelFlag("staged", bool | None, _STAGED, ("image",), default=True),
    ModelFlag(
        "loras",
        list[str] | None,
        Option("--lora", metavar="NAME=FILE", help="A LoRA that requests may name."),
        ("serve",),
        convert=_named_loras,
    ),
    _part_flag("text_encoder", "Another text encoder."),
    _part_flag("text_encoder_2", "Another second text encoder."),
    _part_flag("transformer", "Another transformer or UNet."),
    _part_flag("vae", "Another VAE."),
    ModelFlag(
        "vae_tile",
        int | None,
        Option(metavar="N", help="Decode in tiles of this side, past it (1024)."),
        ("image",),
    ),
]


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command its flags from `FLAGS`, in place of its parameter `model_options`.

    Typer builds a command's options from its signature, so that is what the wrapper replaces.
    """
    flags = [flag for flag in FLAGS if command.__name__ in flag.commands]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        given: GivenOptions = {}
        for flag in flags:
            value = arguments.pop(flag.option)
            is_unset_switch = flag.kind is bool and not value
            if value is not None and not is_unset_switch:
                given[flag.option] = flag.convert(value) if flag.convert else value
        command(model_options=given, **arguments)

    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        if parameter.name == "model_options":
            parameters += [_as_parameter(flag) for flag in flags]
        else:
            parameters.append(parameter)
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _as_parameter(flag: ModelFlag) -> inspect.Parameter:
    return inspect.Parameter(
        flag.option,
        inspect.Parameter.KEYWORD_ONLY,
        default=flag.default,
        annotation=Annotated[flag.kind, flag.declaration],
    )
