"""A new syntax is one class and one line in the registry, and nothing else has to know it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from inferry.chat.model import TextModel
from inferry.chat.reply_formats import FORMATS
from inferry.chat.reply_formats.base import ReplyOptions
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tokenizer import QUOTE_MARK
from inferry.core.chat import Message, Tool, ToolCall, ToolChoice
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.requests import ChatPrompt, Constraint, GenerateRequest
from inferry.core.sampling import Sampling
from inferry.core.tool_formats import TOOL_FORMATS
from tests.chat.made_up_formats import Channels, Pairs
from tests.chat.replies import every_split, join_calls, parse_pieces
from tests.support import tool, twins

LABEL = tool("label", {"text": {"type": "string", "maxLength": 4}, "size": {"enum": [1, 12]}})
LIGHT = tool("light", {"on": {"type": "boolean"}})
TOOLS = [Tool(**each["function"]) for each in (LABEL, LIGHT)]
CALLS = [("label", '{"text": "12", "size": 12}'), ("light", '{"on": true}')]
HELLO = [Message("user", "Hello")]
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


def manuals_example():
    page = Path(__file__).parents[2] / "docs" / "adding-a-reply-format.md"
    code = re.search(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)[1]
    names = {}
    exec(code, names)
    return names["Ministral"]()


# Each format, with its markers, which become special tokens, and a template that it recognizes.
NEW_FORMATS = {
    "pairs": (
        Pairs(),
        ["<ponder>", "</ponder>", "<do>", "</do>", "<wait>"],
        TURNS + "{% if enable_thinking %}<ponder>{% endif %}",
    ),
    "channels": (Channels(), ["<on>", "<says>"], TURNS + "{# <says> #}"),
    "manual": (manuals_example(), ["[THINK]", "[/THINK]", "[ARGS]"], TURNS + "{# [ARGS] #}"),
}


class NoiseModel:
    """A text model in this process, whose logits are random numbers."""

    def __init__(self, folder, markers, template, executor):
        self.tokenizer = twins.make_tokenizer(template=template)
        self.tokenizer.add_tokens(markers, special_tokens=True)
        self.tokenizer.save_pretrained(folder)
        backend = SimpleNamespace(
            vocab_size=len(self.tokenizer), tower=None, processor=None, supports_rollback=False
        )
        checkpoint = Checkpoint(str(folder), folder)
        options = ModelOptions(source=str(folder))
        self.model = TextModel(checkpoint, options, backend, 4096, Limits(), executor)

    def token(self, marker):
        return self.tokenizer.convert_tokens_to_ids(marker)

    def replies(self, prompt, bias=None, **fields):
        """Sixteen replies, each sampled from whatever the grammar allows."""
        logit_bias = {self.token(marker): amount for marker, amount in (bias or {}).items()}
        sampling = Sampling(temperature=1, seed=0, max_tokens=1000, logit_bias=logit_bias)
        request = GenerateRequest(prompts=[prompt], sampling=sampling, n=16, **fields)
        rng = np.random.default_rng(0)
        return [self._finish(run, rng) for run in self.model.prepare_generation(request).runs]

    def _finish(self, run, rng):
        updates = list(run.start())
        while not run.done:
            position = run.sequence.logit_positions.pop()
            updates += run.accept([position], rng.random((1, len(self.tokenizer)), np.float32))
            if run.pending:
                updates += run.resume()
        return SimpleNamespace(
            reasoning="".join(update.reasoning for update in updates),
            reasoning_tokens=sum(update.reasoning_tokens for update in updates),
            text="".join(update.text for update in updates),
            calls=join_calls([delta for update in updates for delta in update.tool_calls]),
            tokens=[token for update in updates for token in update.tokens],
            finish_reason=updates[-1].finish_reason,
        )


@pytest.fixture
def plug_in(monkeypatch, tmp_path):
    def plug_in(name):
        reply_format, markers, template = NEW_FORMATS[name]
        monkeypatch.setitem(FORMATS, name, reply_format)
        return NoiseModel(tmp_path, markers, template, executor)

    with ThreadPoolExecutor(1) as executor:
        yield plug_in


def test_the_option_names_every_format():
    assert sorted(TOOL_FORMATS) == sorted(["auto", *FORMATS])


@pytest.mark.parametrize(
    ("name", "output", "expected"),
    [
        (
            "pairs",
            "<ponder>\nHm <do>.\n</ponder> On it.\n"
            "<do>label:text=12;size=12;</do>\n<do>light:on=true;</do>",
            ("Hm <do>.", "On it.", CALLS),
        ),
        ("pairs", "<do>label:text=a;si", ("", "", [("label", '{"text": "a"')])),
        ("pairs", "A <do>nothing: b <do>", ("", "A <do>nothing: b <do>", [])),
        ("pairs", "<think>a</think><tool_call>{}", ("", "<think>a</think><tool_call>{}", [])),
        ("channels", "<on>notes<says>Hm.<on>final<says>1 < 2", ("Hm.", "1 < 2", [])),
        ("channels", '<on>notes<says>Hm.<on>light<says>{"on": true}', ("Hm.", "", CALLS[1:])),
        (
            "manual",
            '[THINK]Hm.[/THINK]On it.[TOOL_CALLS]label[ARGS]{"text": "12", "size": 12}'
            '[TOOL_CALLS]light[ARGS]{"on": true}',
            ("Hm.", "On it.", CALLS),
        ),
        ("manual", "Say [TOOL_CALLS] first", ("", "Say [TOOL_CALLS] first", [])),
    ],
)
def test_every_split_gives_the_same_result(name, output, expected):
    reply_format = NEW_FORMATS[name][0]
    for pieces in every_split(output):
        assert parse_pieces(pieces, reply_format, ReplyOptions("optional", TOOLS)) == expected


@pytest.mark.parametrize("name", NEW_FORMATS)
def test_whatever_the_grammar_allows_is_parsed_as_valid_calls(plug_in, name):
    model = plug_in(name)
    prompt = ChatPrompt(HELLO, TOOLS)
    schemas = {each.name: each.parameters for each in TOOLS}
    no_thinking = {"pairs": {"<ponder>": -100}, "manual": {"[THINK]": -100}}.get(name)
    replies = model.replies(prompt, no_thinking, tool_choice=ToolChoice("required"))
    assert {(reply.finish_reason, reply.text) for reply in replies} == {("tool_calls", "")}
    calls = [call for reply in replies for call in reply.calls]
    assert {called for called, _ in calls} == set(schemas)
    for called, arguments in calls:
        jsonschema.validate(json.loads(arguments), schemas[called])

    named = model.replies(prompt, no_thinking, tool_choice=ToolChoice("required", "light", False))
    assert [[called for called, _ in reply.calls] for reply in named] == [["light"]] * 16


@pytest.mark.parametrize("opened", [False, True])
def test_a_constraint_begins_after_other_thinking_tags(plug_in, opened):
    model = plug_in("pairs")
    prompt = ChatPrompt(HELLO, template_kwargs={"enable_thinking": opened})
    bias = {"<ponder>": 4, "</ponder>": 4}
    replies = model.replies(prompt, bias, constraint=Constraint("choice", '["yes"]', "choices"))
    assert {(reply.text, reply.finish_reason) for reply in replies} == {("yes", "stop")}
    thinkers = [reply for reply in replies if reply.reasoning]
    assert thinkers
    for reply in thinkers:
        assert reply.reasoning_tokens == reply.tokens.index(model.token("</ponder>")) + 1


def test_a_format_may_put_its_own_markers_around_a_constraint(plug_in):
    model = plug_in("channels")
    replies = model.replies(ChatPrompt(HELLO), constraint=Constraint("regex", "[xy]{3}", "regex"))
    assert {bool(reply.reasoning) for reply in replies} == {False, True}
    for reply in replies:
        notes = f"<on>notes<says>{reply.reasoning}" if reply.reasoning else ""
        assert re.fullmatch("[xy]{3}", reply.text)
        assert model.tokenizer.decode(reply.tokens) == f"{notes}<on>final<says>{reply.text}"


def test_a_formats_own_token_ends_a_reply(plug_in):
    model = plug_in("pairs")
    replies = model.replies(ChatPrompt(HELLO), {"<wait>": 100})
    assert [reply.tokens for reply in replies] == [[model.token("<wait>")]] * 16


def test_past_calls_are_spelled_in_the_new_syntax(plug_in):
    called = Message("assistant", tool_calls=[ToolCall("a", *CALLS[0])])
    prompt = ChatPrompt([*HELLO, called, Message("tool", "done")], TOOLS)
    text = plug_in("pairs").model.prompts.encode(prompt).text.replace(QUOTE_MARK, "")
    assert text.endswith(
        "<do>function_name:argument_name=value;</do>[user]Hello"
        "[assistant]<do>label:text=12;size=12;</do>[user]<tool_response>\ndone\n</tool_response>"
    )
