"""The keyboard: a line editor for messages, and Ctrl-C while a reply streams."""

import contextlib
import re
from collections.abc import Callable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session, get_app_session
from prompt_toolkit.completion import Completer
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import History
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.key_binding import ConditionalKeyBindings, KeyBindings, KeyPress, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle
from prompt_toolkit.utils import is_dumb_terminal

BLOCK_QUOTES = '"""'
OPENING_QUOTES = re.compile(f"(?:/system +)?{BLOCK_QUOTES}")


class Editor:
    """Reads messages. Enter sends one, unless it was pasted or lies within triple quotes."""

    def __init__(self, history: History, completer: Completer) -> None:
        self._keyboard = get_app_session().input
        keys = KeyBindings()
        keys.add("enter")(_send_or_break_line)
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        keys.add("c-c")(_discard)
        self._session: PromptSession[str] = PromptSession(
            [("bold", "> ")],
            multiline=True,
            prompt_continuation="  ",
            history=history,
            completer=completer,
            complete_style=CompleteStyle.READLINE_LIKE,
            complete_while_typing=False,
            key_bindings=ConditionalKeyBindings(keys, ~is_searching),  # A search has its own.
            input_processors=[TabsProcessor(char1=" ", char2=" ")],  # Or a pasted tab shows as ^I.
            enable_suspend=True,
        )

    def read(self) -> str:
        """Raises `EOFError` for Ctrl-D, and `KeyboardInterrupt` for Ctrl-C on an empty line."""
        typed = self._session.prompt()
        return typed.encode(errors="replace").decode()  # A paste may have bytes that are no text.

    def confirm(self, question: str) -> bool:
        try:
            answer: str = PromptSession().prompt(f"{question} (y/n) ")
        except (EOFError, KeyboardInterrupt):
            return False
        return answer.strip().lower() in ("y", "yes")

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        """Within the block, Ctrl-C raises `KeyboardInterrupt`."""
        return self._keyboard.cooked_mode()

    @contextlib.contextmanager
    def listening(self, on_interrupt: Callable[[], object]) -> Iterator[None]:
        """Reads the keyboard during a reply, from the running event loop.

        Ctrl-C calls `on_interrupt`. Other keys wait for the next prompt.
        """
        screen = get_app_session().output
        typed_ahead: list[KeyPress] = []

        def read_keys() -> None:
            for press in self._keyboard.read_keys():
                if press.key == Keys.ControlC:
                    on_interrupt()
                else:
                    typed_ahead.append(press)
            if self._keyboard.closed:  # The terminal has gone.
                on_interrupt()

        with contextlib.ExitStack() as stack:
            stack.callback(store_typeahead, self._keyboard, typed_ahead)
            stack.enter_context(self._keyboard.attach(read_keys))
            if not is_dumb_terminal():
                screen.enable_bracketed_paste()
                screen.flush()
                stack.callback(screen.flush)
                stack.callback(screen.disable_bracketed_paste)
            yield


@contextlib.contextmanager
def open_editor(history: History, completer: Completer) -> Iterator[Editor]:
    """Takes the keyboard for the block.

    Keys are not echoed into a reply, and Ctrl-C is a key like any other. So it cannot strike
    between a reply's end and its place in the conversation, however often it is pressed.
    """
    # The editor stays on the terminal even where the replies go to a pipe.
    output = create_output(always_prefer_tty=True)
    with create_app_session(output=output) as session, session.input.raw_mode():
        yield Editor(history, completer)


def unquoted(text: str) -> str:
    """The text without any triple quotes that it was typed in."""
    trimmed = text.rstrip()
    if trimmed.startswith(BLOCK_QUOTES) and trimmed.endswith(BLOCK_QUOTES):
        return trimmed[len(BLOCK_QUOTES) : -len(BLOCK_QUOTES)].strip("\n")
    return text


def _is_open_block(text: str) -> bool:
    opening = OPENING_QUOTES.match(text)
    return opening is not None and BLOCK_QUOTES not in text[opening.end() :]


def _send_or_break_line(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if _is_open_block(buffer.text):
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


def _discard(event: KeyPressEvent) -> None:
    if event.current_buffer.text:
        event.current_buffer.reset()
    else:
        event.app.exit(exception=KeyboardInterrupt)
