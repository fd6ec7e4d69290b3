"""The tools, reasoning and hints that coding agents use in the Responses API."""

import json
import random
import re

import pytest

from inferry.protocols.openai.responses.custom_input import CustomInput
from tests.support import HELLO, PROSE, specification
from tests.support.scripted_model import call, think

RESPONSES = "/v1/responses"
IGNORED = "X-Inferry-Ignored-Fields"
PATCH = '*** Begin Patch\n+print("Zoë 🙂\\n")\n*** End Patch'
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /(.|\\n)+/'}
SPAWN = {
    "type": "function",
    "name": "spawn",
    "description": "Starts one.",
    "parameters": {"type": "object", "properties": {"task": {"type": "string"}}},
}
TOOLS = [
    {"type": "namespace", "name": "agents", "description": "Your helpers.", "tools": [SPAWN]},
    {"type": "custom", "name": "apply_patch", "format": LARK},
    {"type": "web_search"},
]


def test_namespaced_custom_and_hosted_tools_make_a_round_trip(agent):
    server, model = agent
    calls = call("agents__spawn", task="a") + "\n" + call("apply_patch", input=PATCH)
    model.will_say(calls, calls, "Done.")
    events = server.events(RESPONSES, input=HELLO, tools=TOOLS)
    for event in events:
        specification.validate(event, "ResponseStreamEvent")
    deltas = [each["delta"] for each in events if each["type"].endswith("call_input.delta")]
    assert "".join(deltas) == PATCH
    assert len(deltas) > 3

    whole = server.post(RESPONSES, input=HELLO, tools=TOOLS)
    assert whole.headers[IGNORED] == "tools[1].format, tools[2]"
    for spawn, patch in (events[-1]["response"]["output"], whole.json()["output"]):
        assert (spawn["type"], spawn["namespace"], spawn["name"]) == (
            "function_call",
            "agents",
            "spawn",
        )
        assert json.loads(spawn["arguments"]) == {"task": "a"}
        assert (patch["type"], patch["name"], patch["input"]) == (
            "custom_tool_call",
            "apply_patch",
            PATCH,
        )
    shown = model.prompts[0].text
    assert all(words in shown for words in ("Your helpers.", "Starts one.", "Begin Patch"))
    assert "web_search" not in shown

    parts = [{"type": "input_text", "text": "Started."}]
    results = [
        {"type": "function_call_output", "call_id": spawn["call_id"], "output": parts},
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Patched."},
    ]
    last = server.post(RESPONSES, input=[*HELLO, spawn, patch, *results], tools=TOOLS).json()
    assert re.search(f"(?s){re.escape(shown + calls)}.*Started.*Patched", model.prompts[2].text)
    listed = server.get(f"{RESPONSES}/{last['id']}/input_items")
    specification.validate(listed, "ResponseItemList")


@pytest.mark.parametrize(
    ("choice", "kind"),
    [
        ({"type": "custom", "name": "apply_patch"}, "custom_tool_call"),
        ({"type": "function", "name": "spawn"}, "function_call"),
        ({"type": "allowed_tools", "mode": "required", "tools": TOOLS[:1]}, "function_call"),
        ({"type": "allowed_tools", "mode": "required", "tools": TOOLS[1:]}, "custom_tool_call"),
    ],
)
def test_any_kind_of_tool_can_be_forced(agent, choice, kind):
    server, model = agent
    model.will_say("I would rather not.")
    options = {"max_output_tokens": 60, "reasoning": {"effort": "none"}, "seed": 0}
    reply = server.post(RESPONSES, input=HELLO, tools=TOOLS, tool_choice=choice, **options).json()
    assert reply["output"][0]["type"] == kind


def test_a_custom_tools_regular_expression_is_enforced(agent):
    server, model = agent
    form = {"type": "grammar", "syntax": "regex", "definition": r'^say "[0-9]{3}"\n|never$'}
    tools = [{"type": "custom", "name": "code", "format": form}]
    model.will_say(call("code", input='say "12 monkeys"'))
    response = server.post(RESPONSES, input=HELLO, tools=tools, parallel_tool_calls=False, seed=0)
    assert IGNORED not in response.headers
    assert re.fullmatch(r'say "12[0-9]"\n', response.json()["output"][0]["input"])


def test_what_the_worker_leaves_unenforced_is_named(agent):
    server, model = agent
    parameters = {"type": "object", "properties": {"é\r\n,": {"$ref": "#/$defs/gone"}}}
    function = {"name": "loose", "parameters": parameters}
    model.will_say(call("loose"))
    options = {"tool_choice": "required", "max_tokens": 1}
    flat = server.post(RESPONSES, input=HELLO, tools=[{"type": "function"} | function], **options)
    chat = server.post(
        "/v1/chat/completions",
        messages=HELLO,
        tools=[{"function": function}],
        stream=True,
        **options,
    )
    assert flat.headers[IGNORED] == chat.headers[IGNORED]
    assert re.fullmatch(r"[!-+\--~]*loose[!-+\--~]*ref", flat.headers[IGNORED])


def test_reasoning_comes_back_from_whichever_field_a_client_keeps(agent):
    server, model = agent
    model.will_say(think("Zoë asks little.") + "Hi.")
    events = server.events(RESPONSES, input=HELLO, store=False, reasoning={"summary": "auto"})
    for event in events:
        specification.validate(event, "ResponseStreamEvent")
    deltas = [each["delta"] for each in events if each["type"].endswith("summary_text.delta")]
    thought, message = events[-1]["response"]["output"]
    assert "".join(deltas) == thought["summary"][0]["text"] == "Zoë asks little."
    for field in ("content", "summary", "encrypted_content"):
        kept = {"type": "reasoning", field: thought[field]}
        assert IGNORED not in server.post(RESPONSES, input=[*HELLO, kept, message]).headers
        assert think("Zoë asks little.") + "Hi." in model.prompts[-1].text

    plain = server.post(RESPONSES, input=HELLO).json()["output"][0]
    assert (plain["summary"], "encrypted_content" in plain) == ([], False)
    included = server.post(RESPONSES, input=HELLO, include=["reasoning.encrypted_content"]).json()
    assert included["output"][0]["encrypted_content"] == thought["encrypted_content"]


def test_a_conversation_from_another_provider_goes_on(agent):
    server, model = agent
    model.will_say("Hi.")
    foreign = [{"type": "reasoning", "encrypted_content": "gAAAA"}, {"type": "web_search_call"}]
    response = server.post(
        RESPONSES, input=[*HELLO, *foreign, {"role": "assistant", "content": "a"}]
    )
    assert response.raise_for_status().headers[IGNORED] == "input[1].encrypted_content, input[2]"


def test_hints_reach_the_template_or_are_named(agent):
    server, model = agent
    model.will_say("Hi.")
    hints = {"reasoning": {"effort": "high", "mode": "pro"}, "text": {"verbosity": "low"}}
    cache = {"prompt_cache_key": "a", "prompt_cache_retention": "in_memory"}
    response = server.post(RESPONSES, input=HELLO, max_output_tokens=-1, **hints, **cache)
    assert response.headers[IGNORED] == "text.verbosity, reasoning.mode"
    assert response.json().items() >= (cache | {"max_output_tokens": None}).items()
    server.post("/v1/chat/completions", messages=HELLO, reasoning_effort="high", max_tokens=-1)
    first, second = model.prompts
    assert first == second
    assert "Effort: high" in first.text


def test_only_a_prompt_that_may_go_to_disk_outlives_its_worker(agent):
    server, model = agent
    model.will_say("Hi.")

    def cached_tokens(retention):
        body = {"input": retention + PROSE[:4000], "prompt_cache_retention": retention}
        return server.post(RESPONSES, **body).json()["usage"]["input_tokens_details"][
            "cached_tokens"
        ]

    for retention in ("in_memory", "24h"):
        cached_tokens(retention)
    server.post("/v1/models/unload").raise_for_status()
    assert cached_tokens("in_memory") == 0
    assert cached_tokens("24h") >= 1024


def test_a_count_is_the_prompts_length(agent):
    server, model = agent
    model.will_say("Hi.")
    body = {"model": "scripted", "input": HELLO, "instructions": "Be brief.", "tools": TOOLS}
    server.openai.responses.create(**body)
    counted = server.openai.responses.input_tokens.count(**body)
    assert counted.input_tokens == len(model.prompts[0].tokens)


def read_custom_input(pieces):
    reader = CustomInput()
    return "".join(map(reader.add, pieces)) + reader.finish()


def test_a_custom_input_is_the_same_however_it_is_split():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices('a"\\\n\tu/é🙂', k=rng.randrange(12)))
        arguments = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5)
        assert read_custom_input(arguments) == read_custom_input([arguments]) == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a\\n"}', "a\n"),
        ('{"why": "b", "input": "a"}', "a"),
        ('{"a": 1}', '{"a": 1}'),
        ('{"input": "\\d \\ud83d!"}', "\\d \\ud83d!"),
    ],
)
def test_a_custom_input_survives_a_models_mistakes(arguments, text):
    assert read_custom_input(arguments) == text
