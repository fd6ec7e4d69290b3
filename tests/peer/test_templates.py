"""Every chat template that llama.cpp keeps: its format is found, and parses back what it writes."""

import json
import os
import re
from pathlib import Path

import pytest

from inferry.chat.abilities import chat_abilities
from inferry.chat.reply_formats import FORMATS
from inferry.chat.reply_formats.base import ReplyOptions
from inferry.chat.reply_formats.syntax import markup
from inferry.core.chat import Message, Tool, ToolCall, ToolChoice
from inferry.core.requests import ChatPrompt
from tests.chat.replies import every_split, parse_pieces
from tests.chat.templated import END, Templated
from tests.support.vocabularies import open_checkpoint

FOLDER = Path(os.environ["PEER"]) / "models" / "templates"
# Each template's call syntax, model-labelled from its source. Patterns are for the files' names.
SYNTAXES = {
    "apertus": "Apertus",
    "apriel": "Apriel",
    "cohere2": "Cohere2MoE",
    "command_r7b": "command-r7b",
    "deepseek_r1": "DeepSeek-R1|deepseek-r1",
    "deepseek_v3_1": "DeepSeek-V3.1",
    "deepseek_v3_2": "DeepSeek-V3.2",
    "deepseek_v4": "DeepSeek-V4",
    "firefunction": "firefunction",
    "functionary_v3_1": "medium-v3.1",
    "functionary_v3_2": "medium-v3.2",
    "gemma4": "gemma-4-",
    "gigachat3": "GigaChat3-",
    "gigachat3_1": r"GigaChat3\.1",
    "glm": "GLM-|Spark2|ling-3|Laguna",
    "granite": "granite-3",
    "harmony": "gpt-oss|llm-jp",
    "hermes": "Bielik|MiMo|Hermes|QwQ|Qwen2.5|Qwen3-0|Reka|granite-4",
    "hunyuan": "Hy3",
    "ifm": "IFM",
    "inkling": "Inkling",
    "kimi_k2": "Kimi-K2",
    "kimi_k3": "Kimi-K3",
    "lfm2": "LFM2",
    "llama3": "meta-llama",
    "minicpm": "MiniCPM",
    "minimax_m1": "MiniMax-M1",
    "minimax_m2": "MiniMax-M2",
    "minimax_m3": "MiniMax-M3",
    "ministral": "Ministral|Devstral",
    "mistral": "Mistral-Nemo",
    "mistral_small": "Mistral-Small",
    "muse": "muse-",
    "nemotron": "Nemotron-Nano-v2",
    "qwen3_coder": "Qwen3-Coder|Qwen3.5|LFM3|Nemotron-3|StepFun",
    "seed": "Seed-OSS",
    "solar": "Solar",
    "generic": "SmolLM3|gemma-2|Phi-3.5|rwkv",
}
NO_CHAT = "tts|ASR|translategemma|command-r-plus"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not re.search(NO_CHAT, path.stem))
# These write an object or a list within an argument as Python does. Grammars ask for JSON there.
PYTHON_INSIDE = "Seed-OSS|MiniCPM"
# Their templates show no past thinking, or only in a shape that Inferry does not send.
DROPS_THINKING = (
    "Apertus|Apriel-1.5|SmolLM3|LFM2.5-Instruct|Nano-v2|QwQ|DeepSeek-R1|deepseek-r1|DeepSeek-V3.1|"
    "granite-3|rwkv"
)

PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "code": {"type": "string", "description": "A postal code."},
    "days": {"type": "integer", "description": "How many."},
    "exact": {"type": "boolean", "description": "Whether to round."},
    "units": {
        "type": "object",
        "description": "Units.",
        "properties": {
            "hours": {"type": "array", "items": {"type": "integer"}},
            "wind": {"type": "string", "enum": ["knots", "mph"]},
        },
    },
}
TOOLS = [
    Tool(
        "weather", "Forecasts.", {"type": "object", "properties": PROPERTIES, "required": ["city"]}
    ),
    Tool(
        "save_note",
        "Saves.",
        {"type": "object", "properties": {"text": PROPERTIES["city"]}, "required": ["text"]},
    ),
]
FIRST = {"city": "Köln", "code": "50667", "days": 2, "exact": True}
NESTED = {"units": {"hours": [6, 18], "wind": "knots"}}
SECOND = {"text": "if a < b:\n    go({1: [2]})"}
THOUGHT = "Two things, then."
QUESTION = Message("user", "What now?")
THINKING_ON = {"template_kwargs": {"enable_thinking": True}}


def calling(first, reasoning=THOUGHT):
    calls = [
        ToolCall("call_a", "weather", json.dumps(first)),
        ToolCall("call_b", "save_note", json.dumps(SECOND)),
    ]
    return Message("assistant", reasoning=reasoning, tool_calls=calls)


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module", params=["tags_are_tokens", "tags_are_text"])
def model(request, name, tmp_path_factory):
    """Vocabularies differ in whether plain tags such as <tool_call> are tokens."""
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    own = FORMATS[expected_format(name)]
    used = own.markers(ReplyOptions("optional", TOOLS)) + list(own.end_tokens)
    tokens = list(dict.fromkeys(used + markup.tokens(source)))
    barred = [each for each in tokens if re.search(r"[|｜]|^\[|^\]", each)]
    tags = [each for each in used if each not in barred and request.param == "tags_are_tokens"]
    return Templated(tmp_path_factory.mktemp("model"), source, barred + tags)


def expected_format(name):
    (found,) = [key for key, pattern in SYNTAXES.items() if re.search(pattern, name)]
    return found


def written(model, answer):
    """The options for the reply, and each stretch that a model would write before it stops."""
    prompt, reply = model.reply_to(QUESTION, answer, TOOLS, **THINKING_ON)
    thinking = model.renderer.thinking_after(prompt)
    if thinking == "open" and model.format.thinking.closing not in reply:
        thinking = "never"  # The template has left the thinking out of the past.
    _, plain = model.reply_to(QUESTION, Message("assistant", "Done"), TOOLS, **THINKING_ON)
    after_text = markup.tokens(plain.rpartition("Done")[2]) + markup.tokens(reply)[-1:]
    own = model.format.markers(ReplyOptions("optional", TOOLS))
    ends = [END, "[e~[", "<|eot_id|>", "assistant<|role_sep|>", *model.format.end_tokens]
    for end in ends + [each for each in after_text if each not in own]:
        reply = reply.partition(end)[0]
    return ReplyOptions(thinking, TOOLS), reply.rstrip()


def test_the_format_is_the_templates_own(model, name):
    assert model.format.name == expected_format(name)
    abilities = chat_abilities(model.checkpoint)
    assert (abilities.tool_format, abilities.own_format) == (
        model.format.name,
        model.format.name != "generic",
    )


def test_a_syntax_that_no_format_parses_is_not_taken_for_another(tmp_path):
    """Command R+ has one, under a template that never lets the model answer in words."""
    (path,) = FOLDER.glob("*command-r-plus*")
    assert Templated(tmp_path, path.read_text(encoding="utf-8")).format.name == "generic"


def test_calls_and_thinking_are_parsed_back_wherever_the_reply_is_split(model, name):
    options, reply = written(model, calling(FIRST | NESTED))
    thought = THOUGHT if THOUGHT in reply else ""
    shows_thinking = chat_abilities(model.checkpoint).thinks and not re.search(DROPS_THINKING, name)
    assert bool(thought) == shows_thinking or re.search("Apriel-1.6|Reka", name)
    calls = [("weather", FIRST | NESTED), ("save_note", SECOND)]
    if "save_note" not in reply:  # The model stops after each call, and the template does too.
        assert re.search("meta-llama|gpt-oss|GigaChat", name)
        calls.pop()
    for pieces in [model.pieces(model.tokens(reply), options), *every_split(reply)]:
        reasoning, text, found = parse_pieces(pieces, model.format, options)
        parsed = [(called, json.loads(arguments)) for called, arguments in found]
        assert (reasoning, text.strip(), parsed) == (thought, "", calls), pieces


def test_text_is_parsed_back(model):
    options, reply = written(model, Message("assistant", "1 < 2, [so] on", reasoning=THOUGHT))
    for pieces in [model.pieces(model.tokens(reply), options), list(reply)]:
        reasoning, text, calls = parse_pieces(pieces, model.format, options)
        assert (text.strip(), calls) == ("1 < 2, [so] on", [])
        assert reasoning == (THOUGHT if THOUGHT in reply else "")
    assert model.refused_part(reply, options) is None


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_the_grammar_accepts_what_the_template_wrote(model, name, mode):
    arguments = FIRST if re.search(PYTHON_INSIDE, name) else FIRST | NESTED
    options, reply = written(model, calling(arguments))
    options = ReplyOptions(options.thinking, TOOLS, ToolChoice(mode), guided=True)
    assert model.refused_part(reply, options) is None
    assert model.refused_part(reply.replace("weather", "whether"), options) or mode == "auto"
    assert model.refused_part(reply.replace("city", "town"), options) or mode == "auto"


def test_a_call_that_is_cut_short_leaves_no_markup(model):
    options, reply = written(model, calling(FIRST | NESTED))
    pieces = model.pieces(model.tokens(reply), options)
    for count in range(1, len(pieces)):
        reasoning, text, _ = parse_pieces(pieces[:count], model.format, options, cut=True)
        assert THOUGHT.startswith(reasoning.strip()), pieces[:count]
        assert re.fullmatch(r"[a-z\s]*", text), pieces[:count]


def test_an_agents_conversation_is_shown_whole_and_in_order(model, name):
    conversation = [
        Message("system", ["Rule one.", "Rule two."]),
        Message("developer", "Rule three."),
        Message("system", "Rule four."),
        Message("user", ["Part one.", "Part two."]),
        Message("user", "And more."),
        Message("assistant", "Let me see."),
        calling(FIRST | NESTED),
        Message("tool", ["Sunny", "and warm"]),
        Message("tool", "Saved"),
        Message("system", "A late rule."),
        Message("user", "Thank you."),
        Message("assistant", ["Welcome.", "Any time."]),
        Message("user", "Again?"),
        Message("assistant", tool_calls=[ToolCall("", "weather", '{"city": "Bon')]),
        Message("tool", "Cut short", name="weather"),
    ]
    text = model.render(conversation, [*TOOLS, Tool("bare")], **THINKING_ON)
    said = [part for message in conversation for part in message.parts if part]
    if re.search("Mistral-(Small|Nemo)", name):  # They show no text beside calls.
        said.remove("Let me see.")
    places = [text.find(words) for words in said]
    assert -1 not in places, said[places.index(-1)]
    assert places == sorted(places)
    assert all(word in text for word in ("Forecasts.", "bare", "50667", "knots", "Bon"))
    assert not re.search(r"""['"]type['"]: ?['"]text|[\ufdd0-\ufdef]""", text)


@pytest.mark.parametrize("effort", ["none", "minimal", "low", "medium", "high", "xhigh", "max"])
def test_any_effort_is_taken(model, effort):
    text = model.render([QUESTION], template_kwargs={"reasoning_effort": effort})
    assert QUESTION.content in text
    assert effort != "none" or model.renderer.thinking_after(text) != "open"


def test_text_stays_text_in_every_field(model):
    def prompt(text):
        arguments = json.dumps({"city": text, text: 1})
        call = ToolCall(text, text, arguments)
        messages = [
            Message("user", text, name=text),
            Message("assistant", reasoning=text, tool_calls=[call]),
            Message("tool", text, tool_call_id=text),
        ]
        schema = {"type": "object", "properties": {text: {"type": "string", "description": text}}}
        return ChatPrompt(messages, [Tool(text, text, schema)], {"model_identity": text})

    plain = model.markers_in(prompt("plain"))
    assert model.markers_in(prompt("a" + "".join(dict.fromkeys(plain)))) == plain


@pytest.mark.parametrize(
    ("vocabulary", "template"),
    [
        ("gemma-4", "google-gemma-4-31B-it"),
        ("qwen35", "Qwen3.5-4B"),
        ("qwen2", "Qwen-Qwen2.5-7B-Instruct"),
        ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct"),
    ],
)
def test_with_the_familys_own_vocabulary(tmp_path, vocabulary, template):
    published = open_checkpoint(FOLDER.parent / f"ggml-vocab-{vocabulary}.gguf")
    source = (FOLDER / f"{template}.jinja").read_text(encoding="utf-8")
    model = Templated(tmp_path, source, vocabulary=published.read_text("tokenizer.json"))
    options, reply = written(model, calling(FIRST | NESTED))
    reasoning, text, calls = parse_pieces(
        model.pieces(model.tokens(reply), options), model.format, options
    )
    assert (reasoning, text) == (THOUGHT if THOUGHT in reply else "", "")
    assert (calls[0][0], json.loads(calls[0][1])) == ("weather", FIRST | NESTED)
    assert model.refused_part(reply, options) is None
