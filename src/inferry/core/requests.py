"""What a job asks of a worker. Every front door builds these same records."""

from typing import Any, Literal

import msgspec

from inferry.core import checks
from inferry.core.chat import ImageInput, Message, Tool, ToolChoice
from inferry.core.errors import InvalidRequestError
from inferry.core.images import TEXT_TO_IMAGE, ImageDefaults, Lora
from inferry.core.limits import Limits
from inferry.core.sampling import Sampling
from inferry.core.tasks import Input, Picture, Ranking, TaskParameters, task_of

# For how many idle seconds the model stays loaded after a request: if negative or infinite, for
# ever, and if None, for as long as the session's settings say.
KeepAlive = float | None


class TextPrompt(msgspec.Struct, frozen=True, tag=True):
    """Text to continue. Special tokens in it are parsed."""

    text: str
    add_special_tokens: bool = True


class TokenPrompt(msgspec.Struct, frozen=True, tag=True):
    """Token ids to continue."""

    tokens: list[int]


class ChatPrompt(msgspec.Struct, frozen=True, tag=True):
    """A conversation, which the model's chat template turns into tokens."""

    messages: list[Message]
    tools: list[Tool] = []
    template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    or_text: bool = False  # A model with no chat template continues the one message's text.

    @property
    def images(self) -> list[ImageInput]:
        parts = (part for message in self.messages for part in message.parts)
        return [part for part in parts if isinstance(part, ImageInput)]


class InfillFile(msgspec.Struct, frozen=True):
    """Another file of the repository, or a part of one, for the model to see."""

    name: str
    text: str


class InfillPrompt(msgspec.Struct, frozen=True, tag=True):
    """Code with a gap, which the reply fills in. No special token is parsed in any of its texts."""

    prefix: str
    suffix: str
    files: list[InfillFile] = []  # The most useful comes last.
    trim: bool = False  # Whether to leave out what lies furthest from the gap, rather than refuse.
    param: str = "suffix"  # What the caller calls it, for errors.

    @property
    def texts(self) -> list[str]:
        of_files = [text for file in self.files for text in (file.name, file.text)]
        return [*of_files, self.prefix, self.suffix]


Prompt = TextPrompt | TokenPrompt | ChatPrompt | InfillPrompt


class Constraint(msgspec.Struct, frozen=True):
    """What the reply must match. A schema, and a list of choices, are JSON text."""

    kind: Literal["json_schema", "regex", "choice", "grammar"]
    source: str
    param: str  # What the caller calls it, for errors.


class GenerateRequest(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """Asks for `n` replies to each prompt. Choice `i * n + j` is the `j`th for prompt `i`."""

    prompts: list[Prompt]
    sampling: Sampling = Sampling()
    fallback_temperature: float = 0.0  # Where neither the request nor the model gives one.
    n: int = 1
    logprobs: int | None = None  # How many alternatives to give beside each token's own.
    prompt_logprobs: bool = False
    echo: bool = False
    constraint: Constraint | None = None
    tool_choice: ToolChoice = ToolChoice()
    loop_guard: bool = False
    include_stop: bool = False  # Whether a reply keeps the stop string that ended it.
    skip_special_tokens: bool | None = None  # None leaves it to the model.
    cache_prompt: bool = True  # Whether its blocks are kept for reuse once it has ended.
    # How long they may stay on disk. With 0 nothing is written, and None leaves it to the model's
    # options. It counts only with `cache_prompt`.
    disk_cache_seconds: float | None = None
    keep_alive: KeepAlive = None


class LogitsRequest(msgspec.Struct, frozen=True, tag=True):
    """Asks for the logits at some positions of a prompt."""

    prompt: Prompt
    positions: list[int] | None = None  # All by default; negative ones count from the end.


class TokenizeRequest(msgspec.Struct, frozen=True, tag=True):
    """Asks for a prompt's `Tokenization`. The prompt need not fit the context."""

    prompt: Prompt
    details: bool = False
    pair: str | None = None  # A second text, for an encoder.
    count_only: bool = False  # Asks a text model for a `TokenCount` instead, of any length.


class PipelineRequest(msgspec.Struct, frozen=True, tag=True):
    """Asks an encoder for one output for each input."""

    parameters: TaskParameters  # Their kind is the task.
    inputs: list[Input]
    keep_alive: KeepAlive = None


class ImageRequest(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """Asks for `n` pictures. Picture `i` has the seed `seed + i`."""

    prompt: str
    negative_prompt: str | None = None
    given: ImageDefaults = ImageDefaults()
    seed: int
    n: int = 1
    loras: list[Lora] = []


class InspectRequest(msgspec.Struct, frozen=True, tag=True):
    """Refuses a task that does not fit the model, or gives its `PipelineInfo`."""

    parameters: TaskParameters


class DetokenizeRequest(msgspec.Struct, frozen=True, tag=True):
    """Asks for the text of token ids."""

    tokens: list[int]


class DescribeRequest(msgspec.Struct, frozen=True, tag=True):
    """Loads the model, and gives its `ModelInfo`."""

    keep_alive: KeepAlive = None


class ProfileRequest(msgspec.Struct, frozen=True, tag=True):
    """Gives the seconds spent in each op since it was last asked."""


# The requests that a worker answers without running the model.
Question = TokenizeRequest | DetokenizeRequest | DescribeRequest | ProfileRequest | InspectRequest
Request = GenerateRequest | LogitsRequest | PipelineRequest | ImageRequest | Question


def purpose_of(request: Request) -> str | None:
    """What a model must be for: `text`, `vision` or a task. None where any will do."""
    if isinstance(request, PipelineRequest | InspectRequest):
        return task_of(request.parameters)
    if isinstance(request, ImageRequest):
        return TEXT_TO_IMAGE
    tokenizes_chat = isinstance(request, TokenizeRequest) and isinstance(request.prompt, ChatPrompt)
    if isinstance(request, GenerateRequest | LogitsRequest) or tokenizes_chat:
        return "vision" if images_of(request) else "text"
    return None


def has_images_only_in_results(request: Request) -> bool:
    """If so, a model that cannot see may answer it too, and is told that they are left out."""
    roles = {
        message.role
        for prompt in _prompts_of(request)
        if isinstance(prompt, ChatPrompt)
        for message in prompt.messages
        if any(isinstance(part, ImageInput) for part in message.parts)
    }
    return roles == {"tool"}


def keep_alive_of(request: Request) -> KeepAlive:
    if isinstance(request, GenerateRequest | PipelineRequest | DescribeRequest):
        return request.keep_alive
    return None


def images_of(request: Request) -> list[ImageInput]:
    if isinstance(request, PipelineRequest):
        return [each.image for each in request.inputs if isinstance(each, Picture)]
    images = []
    for prompt in _prompts_of(request):
        if isinstance(prompt, ChatPrompt):
            images += prompt.images
    return images


def _prompts_of(request: Request) -> list[Prompt]:
    if isinstance(request, GenerateRequest):
        return request.prompts
    if isinstance(request, LogitsRequest | TokenizeRequest):
        return [request.prompt]
    return []


def check_request(request: Request, limits: Limits) -> None:
    """Refuses what can be seen to be wrong without the model."""
    match request:
        case GenerateRequest():
            _check_generation(request, limits)
        case TokenizeRequest(prompt=TextPrompt(text=text), count_only=False):
            size = len(text) + len(request.pair or "")
            limits.enforce("tokenize_characters", size, "prompt", "characters")
        case LogitsRequest() | TokenizeRequest():
            _check_prompt(request.prompt, limits)
        case PipelineRequest():
            _check_pipeline(request, limits)
        case ImageRequest():
            _check_image(request, limits)


def _check_pipeline(request: PipelineRequest, limits: Limits) -> None:
    documents = sum(
        len(each.documents) if isinstance(each, Ranking) else 1 for each in request.inputs
    )
    count = max(documents, len(request.inputs))  # A ranking may have no documents.
    limits.enforce("inputs", count, "inputs", "inputs or documents")
    limits.enforce("images", len(images_of(request)), "inputs", "images")


def _check_image(request: ImageRequest, limits: Limits) -> None:
    limits.enforce("n", request.n, "n")
    limits.enforce("loras", len(request.loras), "loras", "LoRAs")
    request.given.enforce(limits)
    for name, text in (("prompt", request.prompt), ("negative_prompt", request.negative_prompt)):
        limits.enforce("tokenize_characters", len(text or ""), name, "characters")


def _check_prompt(prompt: Prompt, limits: Limits) -> None:
    if isinstance(prompt, InfillPrompt):
        limits.enforce("inputs", len(prompt.files), "input_extra", "files")
    if not isinstance(prompt, ChatPrompt):
        return
    if not prompt.messages:
        checks.refuse("messages", "a list of at least one message", [])
    limits.enforce("messages", len(prompt.messages), "messages", "messages")
    limits.enforce("images", len(prompt.images), "messages", "images")
    limits.enforce("tools", len(prompt.tools), "tools", "tools")
    if len({tool.name for tool in prompt.tools}) < len(prompt.tools):
        raise InvalidRequestError("two tools have the same name", param="tools")


def _check_generation(request: GenerateRequest, limits: Limits) -> None:
    if not request.prompts:
        checks.refuse("prompt", "at least one prompt", [])
    limits.enforce("prompts", len(request.prompts), "prompt", "prompts")
    limits.enforce("n", request.n, "n")
    limits.enforce("choices", len(request.prompts) * request.n, "n", "choices over all prompts")
    limits.enforce("top_logprobs", request.logprobs or 0, "logprobs", "alternatives")
    stops = request.sampling.stop or []
    limits.enforce("stop_strings", len(stops), "stop", "strings")
    limits.enforce("stop_characters", max(map(len, stops), default=0), "stop", "characters")
    if constraint := request.constraint:
        limits.enforce("grammar_characters", len(constraint.source), constraint.param, "characters")
    choice = request.tool_choice
    for prompt in request.prompts:
        _check_prompt(prompt, limits)
        names = [tool.name for tool in prompt.tools] if isinstance(prompt, ChatPrompt) else []
        if choice.mode == "required" and not names:
            raise InvalidRequestError("tool_choice needs tools", param="tool_choice")
        if choice.name is not None:
            checks.one_of("tool_choice", choice.name, names)
