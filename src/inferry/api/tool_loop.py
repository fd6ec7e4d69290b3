"""A conversation in which a model's tool calls are run, until it answers."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import pydantic_core

from inferry.api import inputs
from inferry.api.functions import FunctionTool, WrongCallError
from inferry.api.job import Job
from inferry.core import checks
from inferry.core.chat import ToolCall
from inferry.core.generation import Generation, ToolRun
from inferry.system.concurrency import run_blocking

NOT_FOR_A_CONVERSATION = ("raw", "suffix", "continue_final_message")
# A model whose tools are only taken away goes on imitating its earlier calls, as text.
ANSWER_NOW = "No more tools can be called. Answer my question in words, from the results so far."

log = logging.getLogger("inferry")


class ToolLoop:
    """One run of `TextModel.run_tools`.

    A round is one reply and its calls, which run in their order. Whatever goes wrong with a call
    becomes its result, so that the model can try again.
    """

    def __init__(
        self,
        submit: Callable[..., Job],
        prompt: object,
        functions: Iterable[Callable[..., Any]],
        max_rounds: int,
        on_message: Callable[[dict[str, Any]], object] | None,
        options: Mapping[str, Any],
    ) -> None:
        for name in NOT_FOR_A_CONVERSATION:
            if options.get(name):
                checks.refuse(name, "left out, where tools are run", options[name])
        if options.get("n") not in (None, 1):
            checks.refuse("n", "1, where tools are run", options["n"])
        functions = checks.items("tools", functions)
        if not (functions and all(map(callable, functions))):
            checks.refuse("tools", "a list of functions (`generate` takes schemas)", functions)
        tools = [FunctionTool(function) for function in functions]
        self._submit = submit
        self._tools = {tool.name: tool for tool in tools}
        self._max_rounds = checks.integer("max_rounds", max_rounds, 1)
        self._on_message = on_message
        self._options = {**options, "tools": [tool.definition for tool in tools]}
        self._messages = inputs.conversation_of(prompt, self._options.pop("images", None))
        self._replies: list[Generation] = []

    def run(self) -> ToolRun:
        """Plain functions run in the caller's thread."""
        while True:
            with self._ask() as job:
                calls = self._take_reply(job.result())
            if not calls:
                return self._result()
            for call in calls:
                try:
                    value = self._bind(call)()
                    if inspect.isawaitable(value):
                        value = run_blocking(_awaited(value))
                    content = _as_text(value)
                except Exception as error:
                    content = _describe_failure(call, error)
                self._add_result(call, content)

    async def run_async(self) -> ToolRun:
        """Plain functions run in another thread, so that they do not hold up the event loop."""
        while True:
            calls = self._take_reply(await self._ask())
            if not calls:
                return self._result()
            for call in calls:
                try:
                    bound = self._bind(call)
                    if inspect.iscoroutinefunction(bound):
                        value = bound()
                    else:
                        value = await asyncio.to_thread(bound)
                    if inspect.isawaitable(value):
                        value = await value
                    content = _as_text(value)
                except Exception as error:
                    content = _describe_failure(call, error)
                self._add_result(call, content)

    def _ask(self) -> Job:
        options = dict(self._options)
        messages = self._messages
        if len(self._replies) == self._max_rounds:
            options["tool_choice"] = "none"
            messages = [*messages, {"role": "user", "content": ANSWER_NOW}]
        elif self._replies:  # A call that was forced in every round would never let it answer.
            options["tool_choice"] = "auto"
        return self._submit(messages, **options)

    def _take_reply(self, reply: Generation) -> list[ToolCall]:
        """Adds a reply to the conversation, and gives the calls to run."""
        self._replies.append(reply)
        was_cut_short = reply.finish_reason == "length" or reply.stop_reason == "cancelled"
        message = reply.message
        if was_cut_short or self._is_out_of_rounds:
            message.pop("tool_calls", None)  # A call with no result would spoil the next turn.
        self._add(message)
        return reply.tool_calls if "tool_calls" in message else []

    @property
    def _is_out_of_rounds(self) -> bool:
        return len(self._replies) > self._max_rounds

    def _bind(self, call: ToolCall) -> Callable[[], Any]:
        if call.name not in self._tools:
            known = ", ".join(self._tools)
            raise WrongCallError(f"there is no tool named {call.name}; the tools are {known}")
        return self._tools[call.name].bind(call.arguments)

    def _add_result(self, call: ToolCall, content: str) -> None:
        self._add({"role": "tool", "tool_call_id": call.id, "name": call.name, "content": content})

    def _add(self, message: dict[str, Any]) -> None:
        self._messages.append(message)
        if self._on_message:
            self._on_message(message)

    def _result(self) -> ToolRun:
        return ToolRun(self._messages, self._replies, self._is_out_of_rounds)


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value


def _as_text(value: object) -> str:
    """Text stays as it is, and anything else becomes JSON."""
    if isinstance(value, str):
        return value
    return pydantic_core.to_json(value, fallback=_plain).decode()


def _plain(value: Any) -> Any:
    """For what pydantic does not know: NumPy's values as lists and numbers, and others as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _describe_failure(call: ToolCall, error: Exception) -> str:
    if isinstance(error, WrongCallError):
        return f"Error: {error}"
    log.warning("the tool %s failed, and the model is told so", call.name, exc_info=error)
    return f"Error: {type(error).__name__}: {error}"
