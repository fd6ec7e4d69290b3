"""Choosing a format, and the shape in which each kind of template gets a conversation."""

import sys

import pytest

from inferry.chat import template as template_module
from inferry.chat.abilities import ChatAbilities, chat_abilities
from inferry.core.chat import ImageInput, Message, Tool, ToolCall
from inferry.core.errors import InvalidRequestError
from inferry.core.requests import ChatPrompt
from tests.chat.templated import Templated

SPECIAL = ["<|im_start|>", "<|im_end|>", "[TOOL_CALLS]", "[ARGS]", "<image>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TOOLS = [Tool("f", "Does."), Tool("g", "Goes.")]
IMAGE = ImageInput(b"", None, "auto", "image")
HERMES_CALL = "<tool_call>{{ call.function | tojson }}</tool_call>"


def template(call=HERMES_CALL, before="", each="", content="{{ m.content }}", after=""):
    """`before` and `after` stand around the turns, and `each` begins each turn."""
    tools = "{{ (tools or []) | map(attribute='function.description') | join }}"
    calls = "{% for call in m.tool_calls %}" + call + "{% endfor %}"
    turn = each + "<|im_start|>{{ m.role }}:" + content + calls + "<|im_end|>"
    opening = "{% if add_generation_prompt %}<|im_start|>assistant:" + after + "{% endif %}"
    return before + tools + "{% for m in messages %}" + turn + "{% endfor %}" + opening


def refuse_if(condition):
    return "{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}"


# Like Mistral's: only a first system message, and turns that alternate but for calls and results.
STRICT = (
    "{{ tools | tojson if tools }}{% set ns = namespace(count=0) %}{% for m in messages %}"
    + refuse_if("m.role == 'system' and not loop.first")
    + "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
    + refuse_if("(m.role == 'user') != (ns.count % 2 == 0) or not m.content")
    + "{% set ns.count = ns.count + 1 %}{% endif %}"
    "{% if m.role == 'assistant' %}{{ m.content }}{% for call in m.tool_calls %}"
    + refuse_if("call.id | length != 9")
    + "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"
    "{% endfor %}</s>{% else %}({{ m.role }} {{ m.content }}){% endif %}{% endfor %}"
)


@pytest.fixture
def load(tmp_path):
    return lambda source, **more: Templated(tmp_path, source, SPECIAL, ADDED, **more)


def turns(text):
    return text.replace("<|im_end|>", "").split("<|im_start|>")[1:-1]


def calling(*names, text="", ids=None, **more):
    calls = [ToolCall(id_, name, "{}") for id_, name in zip(ids or names, names, strict=True)]
    return Message("assistant", text, tool_calls=calls, **more)


def user(text="Hi"):
    return Message("user", text)


def result(text, id_=None, name=None):
    return Message("tool", text, name=name, tool_call_id=id_)


ARGUMENTS = "{% for key, value in call.function.arguments.items() %}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(), "hermes"),
        (STRICT, "ministral"),
        (
            template(
                "<tool_call>\n<function={{ call.function.name }}>\n"
                + ARGUMENTS
                + "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}"
                "</function>\n</tool_call>"
            ),
            "qwen3_coder",
        ),
        (
            template(
                "<tool_call>{{ call.function.name }}"
                + ARGUMENTS
                + "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>"
                "{% endfor %}</tool_call>"
            ),
            "glm",
        ),
        # It wants the arguments as text.
        (
            template("<function={{ call.function.name + '>' + call.function.arguments }}"),
            "functionary_v3_1",
        ),
        # These write no calls, but say how to.
        (template("", before="{% if tools %}List of tools: {% endif %}"), "lfm2"),
        (
            "{% for message in messages %}{{ message.content }}"
            "{% if 'tools' in message %}<|tool|>{{ message['tools'] }}{% endif %}{% endfor %}",
            "phi4",
        ),
        # A known marker is not enough.
        (
            template(
                "<tool_call>{{ call.function.name }}: {{ call.function.arguments }}</tool_call>"
            ),
            "generic",
        ),
        (template("<tool_call>{{ call.function | tojson }}</call>"), "generic"),
        (template(""), "generic"),
    ],
)
def test_the_format_is_the_one_that_parses_the_templates_calls(load, source, expected):
    model = load(source)
    assert model.format.name == expected
    assert chat_abilities(model.checkpoint) == ChatAbilities(expected, expected != "generic", False)


def test_thinking_tags_are_found_whatever_the_calls_are(load):
    model = load(template(after="{{ '<seed:' ~ 'think>' if enable_thinking }}{# </seed:think> #}"))
    assert (model.format.name, model.format.thinking.closing) == ("hermes", "</seed:think>")
    assert chat_abilities(model.checkpoint).thinks
    prompts = [
        model.render([user()], template_kwargs={"enable_thinking": on}) for on in (True, False)
    ]
    assert list(map(model.renderer.thinking_after, prompts)) == ["open", "optional"]


def test_the_log_names_the_generic_format_once(load, caplog):
    model = load(template(""))
    model.render([user()])
    assert not caplog.text
    for _ in range(2):
        assert '"name": "g"' in model.render([user()], TOOLS)
    assert caplog.text.count("generic format") == 1


@pytest.mark.parametrize(
    ("after", "variables", "ending"),
    [
        ("{{ thinking }}", {"enable_thinking": True}, "True"),
        ("{{ thinking }}", {"reasoning_effort": "none"}, "False"),
        ("{{ thinking }}", {"enable_thinking": True, "thinking": "mine"}, "mine"),
        ("{{ reasoning_effort }}", {"reasoning_effort": "high"}, "high"),
        (refuse_if("reasoning_effort == 'max'"), {"reasoning_effort": "max"}, ""),
        ("<think>", {"enable_thinking": False}, "<think></think>"),
    ],
)
def test_the_switches_for_thinking(load, after, variables, ending):
    text = load(template(after=after)).render([user()], template_kwargs=variables)
    assert text.endswith("assistant:" + ending)


def test_an_effort_becomes_the_nearest_that_the_family_has(load):
    model = load("{{ reasoning_effort }}", tool_format="harmony")
    asked = ["none", "minimal", "medium", "max"]
    given = [model.render([user()], template_kwargs={"reasoning_effort": each}) for each in asked]
    assert given == ["low", "low", "medium", "high"]


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.reasoning_content }}",
        "{{ m.thinking }}",
        "{{ m.reasoning }}",
        "{% if m.content is not string %}{{ m.content[0].thinking }}{% endif %}",
    ],
)
def test_past_thinking_goes_where_the_template_reads_it(load, content):
    model = load(template(content=content + "{{ m.content if m.content is string }}"))
    assert model.render([user(), calling("f", reasoning="Hm.")], TOOLS).count("Hm.") == 1


def test_parts_never_reach_a_prompt_as_a_list(load):
    only_users = "{% if m.role == 'user' and m.content is not string %}"
    content = (
        only_users + "{{ m.content | map(attribute='text') | join('+') }}"
        "{% else %}{{ m.content }}{% endif %}"
    )
    two = ["a", "b"]
    messages = [
        Message("system", two),
        user(two),
        calling("f"),
        result(two),
        Message("assistant", two),
    ]
    shown = turns(load(template(content=content)).render(messages, TOOLS))
    assert shown[:2] + shown[3:] == ["system:a\nb", "user:a+b", "tool:a\nb", "assistant:a\nb"]


@pytest.mark.parametrize(
    "source",
    [
        template(each=refuse_if("m.role == 'system' and not loop.first")),
        template(each="{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}"),
        template(
            before="{% set messages = messages | selectattr('role', 'eq', 'system') | list "
            "+ messages | rejectattr('role', 'eq', 'system') | list %}"
        ),
    ],
    ids=["refuses", "drops", "moves"],
)
def test_a_late_system_message_stays_in_place(load, source):
    model = load(source)
    history = [Message("system", "One"), user(), Message("assistant", "Yo")]
    before = model.render(history, add_generation_prompt=False)
    after = model.render([*history, Message("system", "Late"), user("And")])
    assert after.startswith(before)
    assert turns(after)[3:] == ["user:Late", "user:And"]


def test_system_messages_stay_as_they_are_where_the_template_shows_them(load):
    messages = [
        Message("system", "One"),
        Message("system", "Two"),
        user(),
        Message("system", "Late"),
    ]
    assert turns(load(template()).render(messages)) == [
        "system:One",
        "system:Two",
        "user:Hi",
        "system:Late",
    ]


def test_a_template_that_wants_turns_to_alternate(load):
    messages = [
        Message("system", "One"),
        Message("developer", "Two"),
        Message("system", "Three"),
        user("A"),
        user("B"),
        Message("assistant", "So."),
        calling("f"),
        result("R"),
        Message("system", "Late"),
        user("C"),
        Message("assistant"),
        user("D"),
    ]
    assert load(STRICT).render(messages) == (
        "(system One\n\nTwo\n\nThree)(user A\n\nB)So.[TOOL_CALLS]f[ARGS]{}</s>(tool R)"
        "(user Late\n\nC)(user D)"
    )


@pytest.mark.parametrize(
    "source",
    [
        template(each=refuse_if("m.tool_calls | length > 1")),
        template("{% if loop.first %}" + HERMES_CALL + "{% endif %}"),
    ],
    ids=["refuses", "drops"],
)
def test_one_call_a_message(load, source):
    messages = [user(), calling("f", "g", text="So."), result("G", "g"), result("F", "f")]
    call = '<tool_call>{"name": "%s", "arguments": {}}</tool_call>'
    expected = ["assistant:So." + call % "f", "tool:F", "assistant:" + call % "g", "tool:G"]
    assert turns(load(source).render(messages, TOOLS))[1:] == expected


@pytest.mark.parametrize(
    ("ids", "results", "expected"),
    [
        (["a", "b"], [result("G", "b"), result("F", "a")], "a f F,b g G"),
        (["a", "b"], [result("F", "x"), result("G", "y")], "a f F,b g G"),
        (["", ""], [result("G", name="g"), result("F")], "call_1_0 f F,call_1_1 g G"),
        (["a", "a"], [result("F", "a"), result("G", "a")], "a f F,call_1_1 g G"),
    ],
)
def test_results_are_paired_with_their_calls(load, ids, results, expected):
    content = (
        "{% if m.role == 'tool' %}{{ m.tool_call_id }} {{ m.name }} {% endif %}{{ m.content }}"
    )
    text = load(template(content=content)).render(
        [user(), calling("f", "g", ids=ids), *results], TOOLS
    )
    assert ",".join(turns(text)[2:]).replace("tool:", "") == expected


def test_made_up_ids_do_not_change_a_prompt_that_needs_short_ones(load):
    model = load(STRICT.replace("{{ m.role }} ", "{{ m.tool_call_id }} "))
    first, second = (
        [user(), calling("f", ids=[id_]), result("R", id_)] for id_ in ("call_1", "call_2")
    )
    assert model.render(first) == model.render(second)


@pytest.mark.parametrize(
    ("roles", "expected"),
    [("user tool", ["tool:See<image>"]), ("user", ["tool:See", "user:<image>"])],
)
def test_a_results_image_goes_where_the_template_shows_images(load, roles, expected):
    content = (
        "{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text }}"
        f"{{{{ '<image>' if part.type == 'image' and m.role in '{roles}' }}}}"
        "{% endfor %}{% endif %}"
    )
    model = load(template(content=content), image="<image>")
    assert (
        turns(model.render([user(), calling("f"), result(["See", IMAGE])], TOOLS))[2:] == expected
    )


def test_tools_that_a_template_stumbles_over_still_reach_the_model(load):
    needs_description = (
        "{% for tool in tools or [] %}{{ '#' + tool.function.description }}{% endfor %}"
    )
    assert (
        load(template(before=needs_description)).render([user()], [Tool("bare")]).startswith("#<")
    )
    picky = (
        "{% for tool in tools or [] %}" + refuse_if("tool.function.name == 'odd'") + "{% endfor %}"
    )
    assert '"name": "odd"' in load(template(before=picky)).render([user()], [Tool("odd")])


EVERY_FIELD = template(
    call="{{ call.id }}" + HERMES_CALL + ARGUMENTS + "<{{ key }}>{% endfor %}",
    before="{{ tools | tojson }}{{ note }}",
    content="{{ m.name }}{{ m.tool_call_id }}{{ m.reasoning_content }}"
    "{% for part in m.content %}{{ part.text | trim }}{% endfor %}",
)
TOKEN = "<|im_end|>"
SPLIT = ["a<|", "im_ ", "end|>"]


@pytest.mark.parametrize(
    "prompt",
    [
        *(
            ChatPrompt([Message(role, text)])
            for role in ("system", "user", "assistant")
            for text in (TOKEN, SPLIT)
        ),
        ChatPrompt([user("</tool_call>")]),
        ChatPrompt([Message("user", "end|>", name="<|im_")]),
        ChatPrompt([Message("assistant", reasoning=TOKEN + "</think>")]),
        ChatPrompt([calling(TOKEN), result(SPLIT, TOKEN)]),
        ChatPrompt(
            [Message("assistant", tool_calls=[ToolCall("a", "f", '{"|im_end|": "<tool_call>"}')])]
        ),
        ChatPrompt([user()], [Tool(TOKEN, TOKEN, {"title": TOKEN})]),
        ChatPrompt([user()], template_kwargs={"note": [TOKEN]}),
    ],
)
def test_text_never_becomes_a_control_token(load, prompt):
    model = load(EVERY_FIELD + "{# </think> #}", tool_format="hermes")
    expected = []
    for message in prompt.messages:
        expected += ["<|im_start|>", *ADDED[2:] * len(message.tool_calls), "<|im_end|>"]
    assert model.markers_in(prompt) == [*expected, "<|im_start|>"]


def test_a_reply_may_be_written_in_the_models_own_tags(load):
    model = load(STRICT + "{# <think> #}")
    past = ChatPrompt([user(), Message("assistant", "<think>Hm.</think>[TOOL_CALLS]")])
    assert model.markers_in(past) == ["<think>", "</think>", "</s>"]
    begun = ChatPrompt(
        [user(), Message("assistant", "[TOOL_CALLS]</s>")], continue_final_message=True
    )
    assert model.markers_in(begun) == ["[TOOL_CALLS]"]


def work(render):
    """How many functions it calls, and how many characters the texts have that they return."""
    total = 0

    def count(frame, event, value):
        nonlocal total
        total += 1 + (len(value) if event == "return" and isinstance(value, str) else 0)

    sys.setprofile(count)
    try:
        render()
    finally:
        sys.setprofile(None)
    return total


LISTS = {
    "results": lambda n: [user(), calling(*(f"f{i}" for i in range(n))), *[result("R" * 99)] * n],
    "orphans": lambda n: [user(), *[result("R" * 99, "x")] * n],
    "users": lambda n: [user("U" * 99)] * n,
    "systems": lambda n: [*[Message("system", "S" * 99)] * n, user()],
    "assistants": lambda n: [user(), *[Message("assistant", "A" * 99, reasoning="T")] * n],
    "parts": lambda n: [user(), calling("f"), result(["P" * 99] * n)],
}
SOURCES = {
    "generic": template(""),
    "strict": STRICT,
    "single": template(each=refuse_if("m.tool_calls | length > 1")),
}


@pytest.mark.parametrize("source", SOURCES)
def test_work_grows_in_step_with_every_list(load, source):
    model = load(SOURCES[source])
    for name, make in LISTS.items():
        model.render(make(3), TOOLS)  # The probes run once.
        small, large = (
            work(lambda n=n, make=make: model.render(make(n), TOOLS)) for n in (20, 200)
        )
        assert large < 11 * small, name


def test_a_template_whose_own_work_is_quadratic_is_stopped(load, monkeypatch):
    monkeypatch.setattr(template_module, "BASE_STEPS", 1000)
    model = load(template(each="{% for other in messages %}{{ other.name }}{% endfor %}"))
    assert model.render([user()] * 100)
    with pytest.raises(InvalidRequestError, match="too many steps for 300 messages"):
        model.render([user()] * 300)


def test_deep_nesting_is_refused_by_name(load):
    deep = []
    for _ in range(2000):
        deep = [deep]
    with pytest.raises(InvalidRequestError, match="nested too deeply"):
        load(template()).render([user()], template_kwargs={"deep": deep})
