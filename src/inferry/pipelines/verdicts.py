"""The prompt with which a language model is asked whether a document answers a query."""

import re

from inferry.checkpoints.tokenizer import Quoter
from inferry.pipelines.texts import EncodedText, TextPreprocessor

FIELD = re.compile(r"\{(instruction|query|document)\}")


class VerdictPrompt:
    """A reranker's template. What is put into it stays text, so no document can end its turn."""

    def __init__(self, texts: TextPreprocessor, template: str, instruction: str) -> None:
        self._texts = texts
        self._pieces = FIELD.split(template)  # Fixed text and the names of fields, by turns.
        self._instruction = instruction  # Unless a request has its own.
        tokenizer = texts.tokenizer
        self._quote = Quoter(tokenizer.piece(token) for token in tokenizer.markers)

    @property
    def takes_instruction(self) -> bool:
        return "instruction" in self._pieces[1::2]

    def encode(self, instruction: str | None, query: str, document: str, name: str) -> EncodedText:
        """The filled template, whose two texts are the query and the document."""
        fields = {"instruction": instruction or self._instruction}
        fields |= {"query": query, "document": document}
        prompt = self._pieces[0]
        spans = {}
        for field, fixed in zip(self._pieces[1::2], self._pieces[2::2], strict=True):
            text = self._quote(fields[field])
            spans[field] = range(len(prompt), len(prompt) + len(text))
            prompt += text + fixed
        return self._texts.encode_prompt(prompt, (spans["query"], spans["document"]), name)
