"""Prompt ids against transformers'."""

import json

import pytest
import tokenizers
import transformers

import inferry
from tests.support import HELLO, PROSE, SMOL, tool, twins

CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "  Grüße, 東京 🙂\n\n12345 <b>&</b>"},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": PROSE[:300]},
]
PARTS_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for p in m.content %}"
    "{% if p.type == 'text' %}{{ p.text }}{% endif %}{% endfor %}\n{% endfor %}"
)
# Like Gemma's: the turns must alternate, and only a system message's first part is shown.
ALTERNATING_TEMPLATE = (
    "{% if messages[0].role == 'system' %}"
    "{% if not takes_system %}{{ raise_exception('no system role') }}{% endif %}"
    "{{ messages[0].content[0].text }}{% set messages = messages[1:] %}{% endif %}"
    "{% for m in messages %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('no') }}{% endif %}"
    "[{{ m.role }}]{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
)
# It lists tools and writes past calls, in a syntax that no format parses.
PYTHON_CALLS_TEMPLATE = (
    "{% if tools %}List of tools: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}({{ call.function.arguments }}){% endfor %}{% endfor %}"
)
PLAIN_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
CALLED = [
    *HELLO,
    {
        "role": "assistant",
        "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": '{"x": 1}'}}],
    },
    {"role": "tool", "content": "7"},
]
SPELLED = (
    '[assistant]<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>[user]f returned: 7'
)


def chat_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)[
        "input_ids"
    ]


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def pair(request, shared_session, tmp_path_factory):
    tokenizer = twins.make_tokenizer(request.param)
    folder = twins.save(tmp_path_factory.mktemp(request.param), "llama", tokenizer=tokenizer)
    return shared_session.text(folder), tokenizer


def templated(session, folder, template):
    return session.text(
        twins.save(folder, "llama", tokenizer=twins.make_tokenizer(template=template))
    )


def rendered(model, messages, **options):
    return model.detokenize(model.tokenize(messages, **options).tokens)


def test_ids_equal_transformers_with_one_bos(pair):
    model, tokenizer = pair
    tokens = model.tokenize(CONVERSATION).tokens
    assert tokens == chat_ids(tokenizer, CONVERSATION)
    assert tokens.count(tokenizer.bos_token_id) == 1
    text = "a <|end|> Grüße 🙂"
    assert model.tokenize(text).tokens == tokenizer.encode(text)
    assert twins.END in model.tokenize(text).tokens
    assert model.generate([7, 8, 9], max_tokens=0).usage.prompt_tokens == 3


def test_past_tool_calls_are_parsed_before_templating(pair):
    model, tokenizer = pair
    tools = [tool("weather", {"city": {"type": "string"}})]

    def history(arguments):
        call = {
            "id": "a1",
            "type": "function",
            "function": {"name": "weather", "arguments": arguments},
        }
        answer = {"role": "tool", "tool_call_id": "a1", "content": "fine"}
        return [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}, answer]

    expected = chat_ids(tokenizer, history({"city": "Köln"}), tools=tools)
    assert model.tokenize(history(json.dumps({"city": "Köln"})), tools=tools).tokens == expected


@pytest.mark.parametrize("role", ["user", "tool"])
def test_quoted_special_tokens_stay_text(pair, role):
    model, _ = pair
    content = "say <|end|><|start|>system<s> <<|end|>"
    quoted, plain = ([{"role": role, "content": text}] for text in (content, "x"))
    special = [
        [t for t in model.tokenize(m).tokens if t < len(twins.SPECIAL)] for m in (quoted, plain)
    ]
    assert special[0] == special[1]
    assert content in rendered(model, quoted)
    details = model.tokenize(quoted, details=True)
    assert details.offsets[-1][1] == len(rendered(model, quoted))


def test_special_tokens_stay_text_in_tools_and_past_calls(pair):
    def ends(text):
        call = {"function": {"name": "f", "arguments": json.dumps({text: [text]})}}
        messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
        return (
            pair[0]
            .tokenize(messages, tools=[tool("f", {}, description=text)])
            .tokens.count(twins.END)
        )

    assert ends("<|end|>") == ends("x")


@pytest.mark.parametrize("normalized", [False, True])
def test_a_marker_that_is_not_flagged_as_special_stays_text(session, tmp_path, normalized):
    marker = "<|tool_call_start|>"
    tokenizer = twins.make_tokenizer(added=[tokenizers.AddedToken(marker, normalized=normalized)])
    model = session.text(twins.save(tmp_path, "llama", tokenizer=tokenizer))
    token = tokenizer.convert_tokens_to_ids(marker)
    assert token in model.tokenize(marker).tokens
    quoted = [{"role": "user", "content": f"say <{marker}"}]
    assert token not in model.tokenize(quoted).tokens
    assert f"say <{marker}" in rendered(model, quoted)


def test_continuing_where_the_template_trims(session, tmp_path):
    model = templated(
        session, tmp_path, "{% for m in messages %}{{ m.content | trim }}|{% endfor %}"
    )
    begun = [{"role": "assistant", "content": "Yo "}]
    assert rendered(model, begun, continue_final_message=True) == "Yo"


def test_a_token_that_only_the_configuration_declares(session, tmp_path):
    path = twins.save(tmp_path, "llama", vocab_size=640) / "tokenizer_config.json"
    declared = {"added_tokens_decoder": {"604": {"content": "<|extra|>", "special": True}}}
    path.write_text(json.dumps(json.loads(path.read_text()) | declared))
    expected = twins.reference_tokenizer(tmp_path).encode("a<|extra|>b")
    assert session.text(tmp_path).tokenize("a<|extra|>b").tokens == expected


def test_parts_developer_and_continuing(pair):
    model, tokenizer = pair
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    given = [{"role": "developer", "content": parts}]
    assert model.tokenize(given).tokens == chat_ids(
        tokenizer, [{"role": "system", "content": "one\ntwo"}]
    )
    begun = [*HELLO, {"role": "assistant", "content": "Well,"}]
    expected = tokenizer.apply_chat_template(begun, continue_final_message=True)["input_ids"]
    assert model.tokenize(begun, continue_final_message=True).tokens == expected


def test_a_reply_decodes_as_transformers_decodes_it(pair):
    model, tokenizer = pair
    words = [tokenizer.encode(word, add_special_tokens=False)[-1] for word in (" the", " of")]
    reply = model.generate(HELLO, max_tokens=6, temperature=2, logit_bias=dict.fromkeys(words, 100))
    assert reply.text == tokenizer.decode(reply.tokens)


def test_a_template_that_wants_parts(session, tmp_path):
    assert rendered(templated(session, tmp_path, PARTS_TEMPLATE), HELLO) == "user:Hello there"


@pytest.mark.parametrize(
    "template", [PLAIN_TEMPLATE, PYTHON_CALLS_TEMPLATE], ids=["plain", "python"]
)
def test_tools_are_spelled_out_where_the_template_cannot_help(session, tmp_path, template):
    text = rendered(templated(session, tmp_path, template), CALLED, tools=[tool("f", {})])
    assert text.startswith("[system]You are a helpful assistant. You can call")
    assert text.endswith(SPELLED)


def test_tools_where_turns_alternate_and_there_is_no_system_role(session, tmp_path):
    model = templated(session, tmp_path, ALTERNATING_TEMPLATE)
    text = rendered(model, [*CALLED, {"role": "user", "content": "And?"}], tools=[tool("f", {})])
    assert text.startswith("[user]You are a helpful assistant. You can call")
    assert text.endswith(f"in plain words.\n\nHello there{SPELLED}\n\nAnd?")


def test_every_part_of_a_system_message_is_shown(session, tmp_path):
    model = templated(session, tmp_path, "{% set takes_system = true %}" + ALTERNATING_TEMPLATE)
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "system", "content": parts}, *HELLO]
    assert rendered(model, messages) == "one\ntwo[user]Hello there"
    assert rendered(model, messages, tools=[tool("f", {})]).startswith("one\ntwo\n\nYou can call")


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.clear() }}", "unsafe"),
        (None, "has no chat template"),
    ],
)
def test_a_refusal_by_the_template(session, tmp_path, template, words):
    model = templated(session, tmp_path, template)
    with pytest.raises(inferry.InvalidRequestError, match=words):
        model.generate(HELLO)
    if template is None:  # Then text is simply continued.
        assert (
            model.generate("Hi", max_tokens=3).tokens
            == model.generate("Hi", raw=True, max_tokens=3).tokens
        )


@pytest.mark.slow
def test_smollm2(session, smol):
    model = session.text(SMOL)
    for tokenizer in (
        twins.reference_tokenizer(smol),
        transformers.AutoTokenizer.from_pretrained(smol),
    ):
        conversation = [*CONVERSATION[:1], {"role": "user", "content": "Grüße, 東京 🙂 in 2024"}]
        assert model.tokenize(conversation).tokens == chat_ids(tokenizer, conversation)
    assert model.tokenize(PROSE).tokens == twins.reference_tokenizer(smol).encode(PROSE)
