"""A served model that says what a test tells it to, and shows the test its prompts.

    with serve_scripted(tmp_path) as (server, model):
        model.will_say(think("Easy.") + call("weather", city="Köln"), "It rains.")
        ...  # The next two generations say these. Any later ones repeat the last.
        assert "Köln" in model.prompts[1].text

The server, the worker, the chat template, the reply format, the grammars and the cache are all the
real ones. Only the logits are replaced, by `scripted_worker.py`. So a grammar that forbids the
script's next words overrules it, as it would a real model.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import inferry
from inferry.system import process
from tests.support import twins
from tests.support.server import serve

NAME = "scripted"
# Hermes's calls, and thinking that is kept until the next user's message.
TEMPLATE = """{%- if tools %}<|start|>system
Call a tool as <tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>. The tools:
{%- for tool in tools %}
{{ tool | tojson }}
{%- endfor %}<|end|>
{% endif %}
{%- if reasoning_effort is defined %}<|start|>system
Effort: {{ reasoning_effort }}<|end|>
{% endif %}
{%- set last = namespace(user=-1) %}
{%- for message in messages %}
{%- if message.role == "user" %}{% set last.user = loop.index0 %}{% endif %}
{%- endfor %}
{%- for message in messages %}<|start|>{{ message.role }}
{% if message.reasoning_content and loop.index0 > last.user %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}
{{- "\\n" if message.content or not loop.first }}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|end|>
{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}
{%- endif %}"""
FILL_TOKENS = [
    "<|fim_prefix|>",
    "<|fim_suffix|>",
    "<|fim_middle|>",
    "<|file_sep|>",
    "<|repo_name|>",
]
# So small that an agent's long prompt costs little.
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 65536,
}


def think(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, /, **arguments):
    spelled = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{spelled}\n</tool_call>"


class Prompt(NamedTuple):
    text: str
    tokens: list[int]


class ScriptedModel:
    """The script, and the prompts that have come since it was set. Both outlast a server."""

    def __init__(self, folder):
        self._replies = folder / "replies.json"
        self._prompts = folder / "prompts.jsonl"
        self.will_say("Hello!")

    def will_say(self, *replies):
        self._replies.write_text(json.dumps(replies))
        self._prompts.write_text("")

    @property
    def prompts(self):
        return [Prompt(**json.loads(line)) for line in self._prompts.read_text().splitlines()]


def save_checkpoint(folder, template=TEMPLATE, added=()):
    checkpoint = folder / "checkpoint"
    if not checkpoint.exists():
        tokenizer = twins.make_tokenizer(template=template, added=[*twins.ADDED, *added])
        tokenizer.add_special_tokens({"additional_special_tokens": FILL_TOKENS})
        twins.save(checkpoint, "llama", tokenizer=tokenizer, **SHAPE)
    return checkpoint


@contextlib.contextmanager
def open_scripted(folder):
    """Gives a `TextModel` in this process's own session, and its script."""
    start_child = process.start_child
    with pytest.MonkeyPatch.context() as patch, inferry.Session() as session:
        patch.setenv("SCRIPT_FOLDER", str(folder))
        patch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[2])])
        patch.setattr(
            process, "start_child", lambda _: start_child("tests.support.scripted_worker")
        )
        handle = session.text(save_checkpoint(folder), threads=1)
        handle.load()
        patch.undo()
        yield handle, ScriptedModel(folder)


@contextlib.contextmanager
def serve_scripted(folder, *arguments, template=TEMPLATE, added=(), key=None):
    """Gives a server, and its first model, which is named "scripted".

    `added` are tokens for another `template`. `arguments` are more flags for `inferry serve`.
    """
    checkpoint = save_checkpoint(folder, template, added)
    model = ScriptedModel(folder)
    with serve(
        "-m",
        f"{NAME}={checkpoint}",
        *arguments,
        key=key,
        command=(sys.executable, "-m", "tests.support.scripted_worker"),
        cwd=Path(__file__).parents[2],
        env=os.environ | {"SCRIPT_FOLDER": str(folder)},
    ) as server:
        yield server, model
