"""From code with a gap to the tokens that ask a model to fill it."""

import re

from inferry.checkpoints.infill import InfillSyntax
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.requests import InfillFile, InfillPrompt

# Requests name neither the repository nor the file with the gap. These are what llama.cpp writes.
REPOSITORY_NAME = "myproject\n"
OWN_FILE_NAME = "filename\n"
SNIPPET_HEADING = "\n\n--- snippet ---\n\n"  # For a model that has no token to part files.
SUFFIX_SHARE = 0.25  # Of the room, where neither side of the gap fits.
USUAL_TOKEN_LENGTH = 4  # In characters.
HTML_TAG = re.compile("</?[a-z0-9]+>")


class InfillEncoder:
    """Writes one model's prompts for filling in the middle."""

    def __init__(self, tokenizer: Tokenizer, syntax: InfillSyntax) -> None:
        self._tokenizer = tokenizer
        self._syntax = syntax
        # Once a model writes any marker, it has left the gap.
        self.ends = [token for marker in syntax.markers for token in self._marker(marker)]
        self._encode = tokenizer.text_encoder(_control_tokens(tokenizer) | set(self.ends))

    def encode(self, prompt: InfillPrompt) -> list[int]:
        prefix = self._encode(self._as_beginning(prompt.prefix))
        files = [self._file(file) for file in prompt.files]
        return self._assemble(files, prefix, self._encode(prompt.suffix))

    def encode_within(self, prompt: InfillPrompt, size: int) -> list[int]:
        """At most `size` tokens, if the markers fit: the code nearest the gap, and whole files."""
        room = max(0, size - len(self._assemble([], [], [])))
        prefix = self._part(self._as_beginning(prompt.prefix), room, from_end=True)
        suffix = self._part(prompt.suffix, room, from_end=False)
        suffix = suffix[: max(int(room * SUFFIX_SHARE), room - len(prefix))]
        prefix = prefix[max(0, len(prefix) + len(suffix) - room) :]

        room = size - len(self._assemble([[]], prefix, suffix))
        files = []
        for file in reversed(prompt.files):
            if room <= 0:
                break
            heading = self._heading(file)
            text = self._part(file.text, room, from_end=False)
            room -= len(heading) + len(text)
            if room >= 0:
                files.append(heading + text)
        return self._assemble(files[::-1], prefix, suffix)

    def _assemble(self, files: list[list[int]], prefix: list[int], suffix: list[int]) -> list[int]:
        syntax = self._syntax
        tokens = self._tokenizer.first_tokens()
        if files:
            if syntax.repository:
                tokens += self._marker(syntax.repository) + self._encode(REPOSITORY_NAME)
            for file in files:
                tokens += file
            if syntax.file:
                tokens += self._marker(syntax.file) + self._encode(OWN_FILE_NAME)
        prefix = self._marker(syntax.prefix) + prefix
        suffix = self._marker(syntax.suffix) + suffix
        if syntax.middle is None:
            return tokens + suffix + prefix
        return tokens + prefix + suffix + self._marker(syntax.middle)

    def _file(self, file: InfillFile) -> list[int]:
        return self._heading(file) + self._encode(file.text)

    def _heading(self, file: InfillFile) -> list[int]:
        if self._syntax.file:
            return self._marker(self._syntax.file) + self._encode(file.name + "\n")
        return self._encode(SNIPPET_HEADING)

    def _marker(self, spelling: str) -> list[int]:
        token = self._tokenizer.token_id(spelling)
        return [] if token is None else [token]

    def _as_beginning(self, text: str) -> str:
        """SentencePiece's models learnt a prefix with the space that begins all their texts."""
        return " " + text if text and self._tokenizer.strips_first_space else text

    def _part(self, text: str, count: int, *, from_end: bool) -> list[int]:
        """The tokens at one end of a text: all of them, or else more than `count`."""
        length = (count + 1) * USUAL_TOKEN_LENGTH
        while True:
            tokens = self._encode(text[-length:] if from_end else text[:length])
            if len(tokens) > count or length >= len(text):
                return tokens
            length *= 2


def _control_tokens(tokenizer: Tokenizer) -> set[int]:
    """The markers, but for the tags of HTML, which Gemma's vocabulary has as ordinary text."""
    if tokenizer.token_id("</b>") not in tokenizer.markers:
        return tokenizer.markers
    tags = {token for token in tokenizer.markers if HTML_TAG.fullmatch(tokenizer.piece(token))}
    return (tokenizer.markers - tags) | tokenizer.special.keys()
