"""The handle of a text model."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack, overload

from inferry.api import inputs
from inferry.api.handle import Handle
from inferry.api.inputs import GenerateOptions, PromptInput, PromptOptions, ReplyOptions
from inferry.api.job import Job
from inferry.api.parsing import parser_of
from inferry.core import checks, requests
from inferry.core.errors import InferryError, InvalidRequestError
from inferry.core.generation import Generation, ToolRun, attach_parser
from inferry.core.options import DEFAULT_QUANT
from inferry.core.results import Detokenization, Perplexity, Tokenization
from inferry.core.sampling import Sampling
from inferry.service.job_state import JobState

if TYPE_CHECKING:
    from inferry.backends.base import Logits
    from inferry.targets.base import VisionModel

TOKENIZED_AT_ONCE = 2**19  # Characters.
TOOL_ROUNDS = 10


class TextModel(Handle):
    """A text model, from `Session.text`. It loads on first use, and again after an unload.

    A prompt is text, a list of token ids, or a list of chat messages. `generate` and `submit` put
    text to a chat model as the user's message, unless `raw` is set. All else takes text as it is.
    """

    def submit(
        self, prompt: PromptInput, *, job_id: str | None = None, **options: Unpack[GenerateOptions]
    ) -> Job:
        """Starts a generation, and returns at once."""
        prompts, is_batch = inputs.as_batch(prompt)
        if is_batch:
            checks.refuse("prompt", "one prompt (`generate` takes a list of them)", prompts)
        request = inputs.generate_request(prompts[0], options)
        parser = parser_of(options.get("json_schema"), request)
        return Job(self._supervisor, self._supervisor.submit(self.name, request, job_id), parser)

    @overload
    def generate(self, prompt: PromptInput, **options: Unpack[GenerateOptions]) -> Generation: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Iterable[PromptInput], **options: Unpack[GenerateOptions]
    ) -> list[Generation]: ...
    def generate(self, prompt: Any, **options: Unpack[GenerateOptions]) -> Any:
        """Generates for one prompt, or for a list of prompts as one batch."""
        prompts, is_batch = inputs.as_batch(prompt)
        batch = [inputs.generate_request(each, options) for each in prompts]
        results: list[Generation] = []
        try:
            for job, request in zip(self._run(batch), batch, strict=True):
                parser = parser_of(options.get("json_schema"), request)
                attach_parser(job.generation.choices, parser)
                results.append(job.generation)
        except InferryError as error:
            if is_batch:
                error.args = (f"prompt {len(results)}: {error}",)
                error.finished = results
            raise
        return results if is_batch else results[0]

    def run_tools(
        self,
        prompt: PromptInput,
        tools: Sequence[Callable[..., Any]],
        *,
        max_rounds: int = TOOL_ROUNDS,
        on_message: Callable[[dict[str, Any]], object] | None = None,
        **options: Unpack[ReplyOptions],
    ) -> ToolRun:
        """Generates, runs the functions that the model calls, and repeats until it answers.

        After `max_rounds` replies with calls, the model must answer without its tools. `on_message`
        gets each reply and each result as it joins the conversation.
        """
        from inferry.api.tool_loop import ToolLoop  # Slow to import.

        return ToolLoop(self.submit, prompt, tools, max_rounds, on_message, options).run()

    async def run_tools_async(
        self,
        prompt: PromptInput,
        tools: Sequence[Callable[..., Any]],
        *,
        max_rounds: int = TOOL_ROUNDS,
        on_message: Callable[[dict[str, Any]], object] | None = None,
        **options: Unpack[ReplyOptions],
    ) -> ToolRun:
        """As `run_tools`. Cancelling the awaiting task cancels the job."""
        from inferry.api.tool_loop import ToolLoop  # Slow to import.

        loop = ToolLoop(self.submit, prompt, tools, max_rounds, on_message, options)
        return await loop.run_async()

    @overload
    def logits(  # type: ignore[overload-overlap]
        self,
        prompt: PromptInput,
        positions: Iterable[int] | None = None,
        **options: Unpack[PromptOptions],
    ) -> "Logits": ...
    @overload
    def logits(
        self,
        prompt: Iterable[PromptInput],
        positions: Iterable[int] | None = None,
        **options: Unpack[PromptOptions],
    ) -> "list[Logits]": ...
    def logits(
        self, prompt: Any, positions: Iterable[int] | None = None, **options: Unpack[PromptOptions]
    ) -> Any:
        """Float32 logits, a row for each position (all by default; -1 is the last).

        A list of prompts gives a list of arrays.
        """
        prompts, is_batch = inputs.as_batch(prompt)
        chosen = None if positions is None else checks.positions(positions)
        batch = [
            requests.LogitsRequest(inputs.prompt_of(each, options), chosen) for each in prompts
        ]
        arrays = list(map(_logits_of, self._run(batch)))
        return arrays if is_batch else arrays[0]

    def iter_logits(
        self, prompt: PromptInput, rows: int = 128, **options: Unpack[PromptOptions]
    ) -> "Iterator[Logits]":
        """Every position's logits, `rows` at a time, so that memory stays flat."""
        rows = checks.integer("rows", rows, 1)
        parsed = inputs.prompt_of(prompt, options)
        if isinstance(parsed, requests.TokenPrompt):
            count = len(parsed.tokens)
        else:
            count = len(self._ask(requests.TokenizeRequest(parsed), Tokenization).tokens)
        for start in range(0, count, rows):  # The cache keeps what came before.
            positions = list(range(start, min(start + rows, count)))
            yield from map(_logits_of, self._run([requests.LogitsRequest(parsed, positions)]))

    def perplexity(self, text: str, window: int = 512) -> Perplexity:
        """Scores the second half of each whole window of tokens, as `llama-perplexity` does."""
        window = checks.integer("window", window, 4, self.load().context)
        bos = self.tokenize("").tokens[:1]  # If the model has one, it opens every window.
        size = min(TOKENIZED_AT_ONCE, self._supervisor.limits.tokenize_characters)
        tokens = bos.copy()
        for start in range(0, len(text), size):
            tokens += self.tokenize(text[start : start + size], add_special_tokens=False).tokens
        if len(tokens) < window:
            raise InvalidRequestError(
                f"the text has {len(tokens)} tokens, fewer than one window of {window}",
                param="window",
            )
        batch = (
            requests.GenerateRequest(
                prompts=[requests.TokenPrompt(bos + tokens[start + len(bos) : start + window])],
                sampling=Sampling(max_tokens=0),
                prompt_logprobs=True,
            )
            for start in range(0, len(tokens) - window + 1, window)
        )
        logprobs = []
        for job in self._run(batch):
            second_half = job.generation.choices[0].prompt_logprobs[window // 2 + 1 :]
            logprobs += [token.logprob or 0 for token in second_half]
        value = math.exp(-math.fsum(logprobs) / len(logprobs))
        return Perplexity(value, len(tokens) // window, len(logprobs))

    def tokenize(
        self, prompt: PromptInput, *, details: bool = False, **options: Unpack[PromptOptions]
    ) -> Tokenization:
        """The prompt's token ids. `details` adds pieces, offsets, word ids, type ids and masks."""
        request = requests.TokenizeRequest(inputs.prompt_of(prompt, options), bool(details))
        return self._ask(request, Tokenization)

    def detokenize(self, tokens: Sequence[int]) -> str:
        request = requests.DetokenizeRequest(checks.token_ids("tokens", tokens))
        return self._ask(request, Detokenization).text

    def as_vision_model(self) -> "VisionModel":
        """This model in the form that `inferry.batch.Client` runs. Programs need not call it."""
        from inferry.targets.local import local_model  # Other callers need not wait for it.

        return local_model(self._supervisor, self.name, self._identity())

    def _identity(self) -> str:
        """Text that differs between two models that could answer differently.

        It is part of the hash by which OCR knows the pages that it may reuse, so a change to its
        form makes every stored journal start again.
        """
        options = self._supervisor.served_model(self.name).options
        text = f"{options.source} {options.quant or DEFAULT_QUANT} upscale={options.upscale}"
        return f"{text} kv={options.kv}" if options.kv else text


def _logits_of(job: JobState) -> "Logits":
    import numpy as np  # A caller who only generates need not wait for it.

    shape, data = job.logits()
    return np.frombuffer(data, np.float32).reshape(shape.rows, shape.vocab_size)
