"""The chat itself: it reads a message or a command, acts on it, and reads the next."""

import asyncio
import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from prompt_toolkit.history import InMemoryHistory
from rich.console import Console
from rich.text import Text

from inferry.api.job import Job
from inferry.api.session import Session
from inferry.cli import terminal
from inferry.cli.chat import commands
from inferry.cli.chat.conversation import Conversation, ImagePart, Message
from inferry.cli.chat.editor import Editor, open_editor, unquoted
from inferry.cli.chat.history import PrivateHistory
from inferry.cli.chat.models import ChatModel
from inferry.cli.chat.replies import ReplyDisplay, describe_speed
from inferry.core.errors import Failure, InvalidRequestError
from inferry.core.events import Failed, Update
from inferry.core.generation import Generation
from inferry.core.limits import Limits
from inferry.system import host
from inferry.system.files import printable, real_path

NONE = "none"  # Removes the system message, or the attached images.


class Chat:
    """A conversation with a model on a terminal.

    An error or Ctrl-C ends only the message or the command at hand. Each of those changes the
    conversation only once it has something to add, so a failure leaves it as it was.
    """

    def __init__(
        self,
        session: Session,
        model: ChatModel,
        *,
        model_options: dict[str, Any],
        sampling: dict[str, Any],
        system: str | None,
        keeps_history: bool,
    ) -> None:
        self._session = session
        self._model = model
        self._model_options = model_options
        self._sampling = sampling
        self._keeps_history = keeps_history
        self._conversation = Conversation(system, [])
        self._images: list[ImagePart] = []  # For the next message.
        self._file: Path | None = None  # Where the conversation was last saved or loaded.
        self._console = Console(stderr=True)
        self._editor: Editor

    def run(self) -> None:
        """Returns when the user leaves."""
        history = PrivateHistory(host.chat_folder()) if self._keeps_history else InMemoryHistory()
        with open_editor(history, commands.CommandCompleter()) as self._editor:
            self._say("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.")
            while (text := self._read()) is not None:
                try:
                    command = commands.read_command(text)
                    if command is None:
                        self._ask(unquoted(text))
                    elif command.name == "/exit":
                        return
                    else:
                        self._obey(command)
                except KeyboardInterrupt:
                    self._say("\nStopped.")
                except BrokenPipeError:
                    raise  # Nobody reads the replies any more.
                except Exception as error:  # Not even a fault of ours should cost the conversation.
                    self._report(Failure.of(error))

    def attach(self, path: Path) -> None:
        """Adds an image to the next message."""
        if not self._model.sees:
            raise InvalidRequestError(
                f"{self._model.name} cannot see images; choose a model that can, with -m or /model"
            )
        limits = Limits()
        limits.enforce("images", len(self._images) + 1, "the message", "images")
        self._images.append(ImagePart.read(path, limits))
        self._say(f"{printable(path.name)} goes with your next message.")

    def _read(self) -> str | None:
        """The next text that is not blank, or None for Ctrl-D."""
        while True:
            self._console.line()
            try:
                text = self._editor.read()
            except EOFError:
                return None
            except KeyboardInterrupt:
                self._say("To leave, press Ctrl-D or type /exit.")
                continue
            if unquoted(text).strip():
                return text

    def _obey(self, command: commands.Command) -> None:
        match command:
            case "/help", _:
                self._say(commands.help_text(), "none")
            case "/clear", _:
                self._clear()
            case "/system", argument:
                self._set_system(unquoted(argument))
            case "/model", argument:
                self._switch_model(argument)
            case "/image", argument if argument.lower() == NONE:
                self._images = []
                self._say("No image goes with your next message.")
            case "/image", argument:
                with self._editor.interruptible():
                    self.attach(commands.read_path(argument))
            case "/save", argument:
                self._save(commands.read_path(argument) if argument else self._file)
            case "/load", argument:
                self._load(commands.read_path(argument))

    def _ask(self, text: str) -> None:
        conversation = self._conversation
        question = Message.question(text, self._images)
        max_tokens = self._sampling.get("max_tokens")
        with self._editor.interruptible():  # It may wait for an idle model to load again.
            first = self._model.first_that_fits(conversation, question, max_tokens)
        prompt = conversation.prompt(first, question, sees=self._model.sees)
        job = self._model.handle.submit(prompt, **self._sampling)
        with job, contextlib.suppress(KeyboardInterrupt):  # A signal, and not the key.
            asyncio.run(self._show_reply(job))
        *_, ending = job
        assert not isinstance(ending, Update)
        reply = ending.result
        if isinstance(ending, Failed):
            self._report(ending.error)
        elif reply.tokens:
            self._say(describe_speed(reply))
        if reply.text or reply.reasoning:
            self._add_turn(question, reply, first)
        else:
            self._say("There was no reply, so the message is left out. The Up key recalls it.")

    async def _show_reply(self, job: Job) -> None:
        waiting = self._console.status("", spinner_style="dim")
        with self._editor.listening(job.cancel), contextlib.closing(ReplyDisplay()) as display:
            if terminal.can_draw_on(sys.stderr):
                waiting.start()
            try:
                async for event in job:
                    waiting.stop()
                    display.show(event)
            finally:
                waiting.stop()

    def _add_turn(self, question: Message, reply: Generation, first_seen: int) -> None:
        conversation = self._conversation
        conversation.messages += [
            question,
            Message("assistant", reply.text, reply.reasoning or None),
        ]
        self._images = []
        if first_seen > conversation.first_seen:
            self._say(
                "The context is full, so the model no longer sees the first "
                f"{terminal.count(first_seen, 'message')}. /save still keeps them all."
            )
        conversation.first_seen = first_seen

    def _clear(self) -> None:
        self._conversation = Conversation(self._conversation.system, [])
        self._images = []
        self._file = None
        self._say("The conversation starts afresh.")

    def _set_system(self, text: str) -> None:
        if text:
            self._conversation.system = None if text.lower() == NONE else text
        system = self._conversation.system
        self._say("There is no system message." if system is None else f"System: {system}")

    def _switch_model(self, name: str) -> None:
        if name:
            self._say(f"Loading {name}")
            with self._editor.interruptible():
                self._model = self._model.switch(self._session, name, self._model_options)
            self._conversation.first_seen = 0  # Its context may be larger.
        self._say(f"{self._model.name}: {self._model.info.summary()}")
        self._mention_unseen_images()

    def _save(self, path: Path | None) -> None:
        if path is None:
            raise InvalidRequestError("/save needs a file the first time, as in /save notes.json")
        if os.path.exists(path):  # noqa: PTH110 (pathlib's raises for a name that is too long)
            if not path.is_file():
                raise InvalidRequestError(f"{printable(path)} is a folder or a device, not a file")
            is_ours = self._file is not None and real_path(path) == real_path(self._file)
            if not (is_ours or self._editor.confirm(f"Replace {printable(path)}?")):
                self._say("Nothing was saved.")
                return
        self._conversation.save(path, self._model.info.source)
        self._file = path
        count = terminal.count(len(self._conversation.messages), "message")
        self._say(f"Saved {count} in {printable(path)}.")

    def _load(self, path: Path) -> None:
        with self._editor.interruptible():
            self._conversation, model = Conversation.load(path)
        self._file = path
        messages = self._conversation.messages
        self._say(f"Loaded {terminal.count(len(messages), 'message')} from {printable(path)}.")
        if model and model != self._model.info.source:
            self._say(f"It was saved with another model, which /model {model} would load.")
        self._mention_unseen_images()
        for message in messages[-2:]:
            if message.role == "user":
                self._say(f"\n> {message.text}", "none")
            else:
                with contextlib.closing(ReplyDisplay()) as display:
                    display.show(Update(text=message.text))

    def _mention_unseen_images(self) -> None:
        has_images = self._images or any(each.images for each in self._conversation.messages)
        if has_images and not self._model.sees:
            self._say("This model cannot see the images. They stay in the conversation.")

    def _report(self, failure: Failure) -> None:
        self._say(f"inferry: {failure.message}", "red")

    def _say(self, text: str, style: str = "dim") -> None:
        self._console.print(Text(terminal.harmless(text), style))
