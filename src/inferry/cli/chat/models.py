"""The model that a chat talks to, and how much of the conversation it is shown."""

from typing import Any

from inferry.api.session import Session
from inferry.api.text import TextModel
from inferry.cli.chat.conversation import Conversation, Message
from inferry.core.errors import ContextLengthError, InvalidRequestError, LimitError

# These describe one model, where the other flags describe this machine and the user's wishes.
OPTIONS_OF_ONE_MODEL = ("draft", "tool_format")
REPLY_ROOM = 1024  # Tokens that are kept free for a reply, or a quarter of a small context.


class ChatModel:
    """A loaded model that can chat."""

    def __init__(self, name: str, handle: TextModel) -> None:
        self.name = name
        self.handle = handle
        self.info = handle.load()
        if "text" not in self.info.tasks:
            raise InvalidRequestError(f"{name} cannot chat; it is for {', '.join(self.info.tasks)}")
        if not (self.info.tokenizer and self.info.tokenizer.chat_template):
            raise InvalidRequestError(
                f"{name} has no chat template, so it cannot chat; given a prompt, it continues that"
            )
        self.sees = "vision" in self.info.tasks

    def switch(self, session: Session, name: str, options: dict[str, Any]) -> "ChatModel":
        """Loads another model, and then unloads this one. After a failure this one still works."""
        shared = {key: value for key, value in options.items() if key not in OPTIONS_OF_ONE_MODEL}
        handle = session.text(name, **shared)
        if handle.name == self.handle.name:
            return self
        try:
            model = ChatModel(name, handle)
        except BaseException:
            handle.unload(force=True)  # It would go on downloading after Ctrl-C.
            raise
        self.handle.unload(force=True)
        return model

    def first_that_fits(
        self, conversation: Conversation, question: Message, max_tokens: int | None
    ) -> int:
        """The first message to show the model, so that there is room for the question's reply.

        Half of the messages go at a time. The prompt's start then stays the same for many turns,
        and the cache goes on serving it.
        """
        room = min(REPLY_ROOM, self.info.context // 4, max_tokens or REPLY_ROOM)
        first = conversation.first_seen
        while first < len(conversation.messages):
            prompt = conversation.prompt(first, question, sees=self.sees)
            if self._fits(prompt, self.info.context - room):
                break
            first = conversation.halfway_from(first)
        return first

    def _fits(self, prompt: list[dict[str, Any]], most_tokens: int) -> bool:
        try:
            return len(self.handle.tokenize(prompt).tokens) <= most_tokens
        except (ContextLengthError, LimitError):  # It has too many images or messages.
            return False
