"""A text model with no weights, in the test's process. It says what it is told, where it may."""

import functools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

from inferry.chat.model import TextModel
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.requests import GenerateRequest
from inferry.core.sampling import Sampling
from inferry.service.job_output import gather
from tests.support import vocabularies

TEMPLATE = """{% if tools %}Answer, or write <tool_call>. {{ tools | tojson }}{% endif %}
{%- for message in messages %}<|start|>{{ message.role }}
{{ message.content | trim }}
{%- for call in message.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}</s>
{% endfor %}{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""
EXECUTOR = ThreadPoolExecutor(1)


@functools.cache
def _byte_level():
    return vocabularies.byte_level(vocabularies.AWKWARD, 300) | {"pre": "gpt-2"}


def save_vocabulary(path, special=("<|start|>",), added=("<think>", "</think>"), **keys):
    """A GGUF file with a byte-level vocabulary, and these tokens at its end."""
    base = _byte_level()
    kinds = [vocabularies.CONTROL] * len(special) + [vocabularies.USER_DEFINED] * len(added)
    more = {"tokens": [*base["tokens"], *special, *added], "token_type": base["token_type"] + kinds}
    return vocabularies.save(path, base | more | keys, template=TEMPLATE)


class SteeredModel:
    def __init__(self, path, context=4096, limits=None, **options):
        self.checkpoint = checkpoint = vocabularies.open_checkpoint(path)
        self.tokenizer = Tokenizer(checkpoint)
        backend = SimpleNamespace(
            vocab_size=self.tokenizer.size,
            supports_rollback=False,
            tower=None,
            processor=None,
            why_no_tower=None,
        )
        options = ModelOptions(source=str(path), **options)
        self.model = TextModel(checkpoint, options, backend, context, limits or Limits(), EXECUTOR)

    def prepare(self, *prompts, sampling=None, **fields):
        sampling = Sampling.of({"drafts": False} | (sampling or {}))
        request = GenerateRequest(prompts=list(prompts), sampling=sampling, **fields)
        return self.model.prepare_generation(request)

    def prompt_tokens(self, prompt):
        return self.model.prompts.encode(prompt).tokens.tolist()

    def say(self, text, prompt, **fields):
        """The choice in which the model tries to write this text, and then to end.

        Once a grammar has forced it off the text, it gives up, and the choice is None.
        """
        rest = text.encode()
        spellings = list(map(self.tokenizer.token_bytes, range(self.tokenizer.size)))
        run = next(self.prepare(prompt, **fields).runs)
        tokens = run.sequence.tokens
        updates = list(run.start())
        while not run.done:
            scores = [len(each) if rest.startswith(each) else 0 for each in spellings]
            row = np.array([scores], np.float32)
            row[0, self.tokenizer.token_id("</s>")] += 0.5
            length = len(tokens)
            run.sequence.logit_positions.clear()
            updates += run.accept([length - 1], row)
            if run.pending:
                updates += run.resume()
            written = b"".join(spellings[token] for token in tokens[length:])
            if not rest.startswith(written):
                return None
            rest = rest.removeprefix(written)
        return gather(updates, 1)[0]
