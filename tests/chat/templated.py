"""A chat template with a small vocabulary of its own, and what a model would write under it."""

import codecs
import dataclasses
import json
from functools import cached_property

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from inferry.chat.grammars import enforceable_tools
from inferry.chat.guidance import GrammarCompiler
from inferry.chat.probe import reply_in
from inferry.chat.renderer import ChatRenderer
from inferry.chat.reply_formats.base import ReplyOptions
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tokenizer import QUOTE_MARK, Tokenizer
from inferry.core.limits import Limits
from inferry.core.requests import ChatPrompt

END = "</s>"
# Tokens that reach across the edges of markup, as those of real vocabularies do.
WORDS = ['{"', '":', '",', '"}', "}}", "}]", ">Ċ", "Ċ<", "ĊĊ", "</", '">', '="', "><", "Ġ{", 'Ġ"']


def small_vocabulary():
    """The bytes, and a few pairs of them."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *WORDS]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    built = tokenizers.Tokenizer(models.BPE(vocabulary, [tuple(word) for word in WORDS]))
    built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    built.decoder = decoders.ByteLevel()
    return built


class Templated:
    """`special` and `added` are markers for the vocabulary, which may be a tokenizer.json."""

    def __init__(
        self,
        folder,
        template,
        special=(),
        added=(),
        tool_format="auto",
        image=None,
        vocabulary=None,
    ):
        built = tokenizers.Tokenizer.from_str(vocabulary) if vocabulary else small_vocabulary()
        built.add_special_tokens(["<s>", END, *special])
        built.add_tokens(list(added))
        folder.mkdir(exist_ok=True)
        built.save(str(folder / "tokenizer.json"))
        config = {"bos_token": "<s>", "eos_token": END, "chat_template": template}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        self.checkpoint = Checkpoint(str(folder), folder)
        self.tokenizer = Tokenizer(self.checkpoint)
        self.renderer = ChatRenderer(self.checkpoint, self.tokenizer, tool_format, image)
        self.format = self.renderer.reply_format

    def render(self, messages, tools=(), **fields):
        text = self.renderer.render(ChatPrompt(messages, list(tools), **fields))
        return text.replace(QUOTE_MARK, "")

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def markers_in(self, prompt):
        """The added tokens of a prompt, as the model gets it."""
        tokens = self.tokens(self.renderer.render(prompt))
        return [self.tokenizer.piece(each) for each in tokens if each in self.tokenizer.markers]

    def reply_to(self, question, answer, tools, **fields):
        """The prompt for a question, and what the template writes after it for this answer."""
        prompt = self.render([question], tools, **fields)
        whole = self.render([question, answer], tools, add_generation_prompt=False, **fields)
        return prompt, reply_in(whole, prompt, question.content)

    def pieces(self, tokens, options):
        """Each token's text as the parser gets it: without the special tokens that it ignores."""
        visible = set(self.format.markers(options))
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        hidden = {token for token, text in self.tokenizer.special.items() if text not in visible}
        data = [self.tokenizer.token_bytes(token) for token in tokens if token not in hidden]
        return [decoder.decode(each) for each in data] or [""]

    @cached_property
    def ends(self):
        tokens = map(self.tokenizer.token_id, [END, *self.format.end_tokens])
        return [token for token in tokens if token is not None]

    @cached_property
    def _compiler(self):
        return GrammarCompiler(self.tokenizer, self.tokenizer.size, self.ends)

    def guide(self, options: ReplyOptions, answer=None):
        tools = enforceable_tools(options.callable_tools, Limits()).tools
        options = dataclasses.replace(options, tools=tools)
        grammar = self.format.grammar(options, answer, self._compiler.special_token)
        thinking_tokens = self.format.thinking_tokens
        return self._compiler.guide(grammar, "tools", self.ends, options.thinking, thinking_tokens)

    def refused_part(self, reply, options, answer=None):
        """The end of the reply, from the token that its grammar refuses; None if all is allowed."""
        guide = self.guide(options, answer)
        tokens = [*self.tokens(reply), self.ends[0]]
        for index, token in enumerate(tokens):
            if not guide.mask[token]:
                return self.tokenizer.decode(tokens[index:])
            if token not in self.ends:
                guide.advance(token)
        return None
