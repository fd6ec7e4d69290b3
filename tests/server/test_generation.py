"""Chat and completions, driven by OpenAI's SDK."""

import json
import math
import re

import numpy as np
import openai
import pydantic
import pytest
import safetensors.numpy

from tests.support import HELLO, specification, tool, twins

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOKENS = [*range(30, 100)]
SCHEMA = {"type": "array", "items": {"enum": [7]}, "minItems": 2, "maxItems": 2}


def chat(server, **options):
    return server.openai.chat.completions.create(**{"model": "tiny", "messages": HELLO} | options)


def complete(server, **options):
    return server.openai.completions.create(**{"model": "tiny", "prompt": TOKENS} | options)


def test_a_stream_joins_to_the_whole_reply(server):
    options = {"n": 3, "seed": 1, "max_completion_tokens": 40, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, **options)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [
            e for each in own if each.logprobs for e in each.logprobs.content
        ] == choice.logprobs.content
        assert [each.finish_reason for each in own if each.finish_reason] == [choice.finish_reason]
    *chunks, done = server.events(CHAT, messages=HELLO, max_tokens=3)
    assert done == "[DONE]"
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)


def test_characters_that_span_tokens_and_line_separators(server):
    text = "🙂\u2028東\x85"
    body = {
        "messages": HELLO,
        "drafts": False,
        "guided_choice": [text],
        "logprobs": True,
        "top_logprobs": 5,
        "temperature": 0,
    }
    body["chat_template_kwargs"] = {"enable_thinking": False}
    choices = [chunk["choices"][0] for chunk in server.events(CHAT, **body)[:-1]]
    assert [each["delta"]["content"] for each in choices[1:-1]] == list(text)
    entries = [entry for each in choices[1:-1] for entry in each["logprobs"]["content"]]
    assert bytes(byte for entry in entries for byte in entry["bytes"]) == text.encode()
    assert entries[0]["token"] == r"bytes:\xf0"
    assert all(len(entry["top_logprobs"]) == 5 for entry in entries)
    assert all(math.isfinite(top["logprob"]) for entry in entries for top in entry["top_logprobs"])


def test_logprobs_are_the_models_own(server, tiny):
    extra = {"guided_regex": "[xyz]{4}", "repetition_penalty": 2}
    logprobs = complete(server, logprobs=3, temperature=2, extra_body=extra).choices[0].logprobs
    sampled = twins.reference_tokenizer(tiny).convert_tokens_to_ids(logprobs.tokens)
    expected = twins.reference_logprobs(tiny, TOKENS + sampled)[len(TOKENS) - 1 : -1]
    np.testing.assert_allclose(
        logprobs.token_logprobs, expected[range(len(sampled)), sampled], atol=1e-3
    )
    np.testing.assert_allclose(
        [max(top.values()) for top in logprobs.top_logprobs], expected.max(1), atol=1e-3
    )


def test_echo_scores_every_prompt_token_however_often_it_is_asked(server, tiny):
    expected = twins.reference_logprobs(tiny, TOKENS)[range(len(TOKENS) - 1), TOKENS[1:]]
    for _ in range(2):
        (choice,) = complete(server, echo=True, logprobs=1, max_tokens=0).choices
        assert choice.logprobs.token_logprobs[0] is None
        np.testing.assert_allclose(choice.logprobs.token_logprobs[1:], expected, atol=1e-3)
    (choice,) = complete(
        server, echo=True, logprobs=1, max_tokens=1, logit_bias={twins.END: 100}
    ).choices
    assert choice.logprobs.tokens[len(TOKENS) :] == ["<|end|>"]


def test_echoed_offsets_index_the_text(server):
    options = {
        "prompt": "The name",
        "echo": True,
        "logprobs": 0,
        "extra_body": {"guided_regex": " is Ada"},
    }
    (choice,) = complete(server, seed=0, **options).choices
    assert choice.text == "The name is Ada"
    for token, offset in list(
        zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    )[1:]:
        assert choice.text[offset:].startswith(token)
    chunks = [chunk.choices[0] for chunk in complete(server, seed=0, stream=True, **options)]
    assert [
        at for each in chunks for at in each.logprobs.text_offset
    ] == choice.logprobs.text_offset


def test_batched_prompts_and_cached_tokens(server):
    prompts = [[7] * 70, "Hello", [9, 9]]
    options = {"max_tokens": 5, "seed": 2, "n": 2}
    batch = complete(server, prompt=prompts, **options)
    alone = [complete(server, prompt=prompt, **options) for prompt in prompts]
    assert [c.text for c in batch.choices] == [c.text for each in alone for c in each.choices]
    assert batch.usage.prompt_tokens == sum(each.usage.prompt_tokens for each in alone)
    assert (alone[0].usage.prompt_tokens, alone[0].usage.prompt_tokens_details.cached_tokens) == (
        70,
        64,
    )


def test_a_stop_string_shows_in_neither_text_nor_logprobs(server):
    extra = {"guided_choice": ["3;4;5;6"], "chat_template_kwargs": {"enable_thinking": False}}
    (choice,) = chat(server, stop="4;5", logprobs=True, extra_body=extra).choices
    assert (choice.message.content, choice.stop_reason) == ("3;", "4;5")
    assert "".join(entry.token for entry in choice.logprobs.content) == "3;"


@pytest.mark.parametrize(
    "fields",
    [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "n", "strict": True, "schema": SCHEMA},
            }
        },
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"json_schema": SCHEMA},
        {"guided_json": SCHEMA},
        {"guided_json": json.dumps(SCHEMA)},
        {"guided_regex": r"\[7, 7\]"},
        {"guided_choice": ["[7, 7]"]},
        {"guided_grammar": 'start: "[7, 7]"'},
        {"grammar": 'root ::= "[7, 7]"'},
        {"structured_outputs": {"json": SCHEMA}},
        {"structured_outputs": {"regex": r"\[7, 7\]"}},
        {"structured_outputs": {"choice": ["[7, 7]"]}},
        {"structured_outputs": {"grammar": 'start: "[7, 7]"'}},
    ],
)
def test_every_spelling_of_a_constraint(server, fields):
    assert (
        chat(server, reasoning_effort="none", extra_body=fields).choices[0].message.content
        == "[7, 7]"
    )


def test_json_mode_has_no_endless_white_space_and_stops_at_the_brace(server, tiny):
    space, newline, brace = (twins.reference_tokenizer(tiny).encode(each)[1] for each in " \n}")
    bias = {space: 100, newline: 100, brace: 50}
    reply = complete(
        server,
        logit_bias=bias,
        temperature=0,
        extra_body={"response_format": {"type": "json_object"}},
    )
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("{}", "stop")


def test_the_loop_guard_is_opt_in(server):
    options = {"logit_bias": {twins.make_tokenizer().encode(" the")[1]: 100}, "max_tokens": 300}
    assert complete(server, **options).choices[0].finish_reason == "length"
    (choice,) = complete(server, extra_body={"loop_guard": True}, **options).choices
    assert (choice.finish_reason, choice.stop_reason, choice.text) == ("stop", "loop", " the" * 100)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": 3}, "temperature"),
        ({"seed": 2**70}, "seed"),
        ({"max_completion_tokens": -2}, "max_completion_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0]"),
        ({"guided_json": {"uniqueItems": True}}, "guided_json"),
        (
            {
                "tools": [tool("a", {})],
                "tool_choice": {"type": "function", "function": {"name": "b"}},
            },
            "tool_choice",
        ),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"mirostat": 2}, "mirostat"),
        ({"messages": [HELLO[0] | {"prefix": True}]}, "messages.prefix"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(server, fields, param, stream):
    with pytest.raises(openai.BadRequestError, match=re.escape(param)) as caught:
        chat(server, stream=stream, extra_body=fields)
    assert caught.value.param == param


def test_every_chunk_before_the_last_has_a_null_usage(server):
    options = {"max_tokens": 3, "ignore_eos": True, "stream_options": {"include_usage": True}}
    for path, body in ((CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "Hi"})):
        *chunks, last, _ = server.events(path, **body, **options)
        assert {chunk["usage"] for chunk in chunks} == {None}
        assert last["usage"]["completion_tokens"] == 3


def test_hints_are_accepted_and_those_that_do_nothing_are_named(server):
    def reply(**fields):
        response = server.post(CHAT, messages=HELLO, max_tokens=4, seed=0, **fields)
        choices = response.raise_for_status().json()["choices"]
        return choices, response.headers.get("X-Inferry-Ignored-Fields")

    plain, _ = reply()
    assert reply(verbosity="low", web_search_options={}) == (plain, "verbosity, web_search_options")
    for retention in ("in_memory", "24h"):
        assert reply(prompt_cache_key="a", prompt_cache_retention=retention) == (plain, None)


def test_minus_one_is_a_random_seed_and_no_limit(server):
    options = {"seed": -1, "max_tokens": 20, "extra_body": {"ignore_eos": True}}
    assert len({complete(server, **options).choices[0].text for _ in range(3)}) == 3
    for name in ("max_tokens", "max_completion_tokens", "n_predict"):
        fields = {name: -1, "guided_regex": "[ab]{300}"}
        (choice,) = chat(server, reasoning_effort="none", extra_body=fields).choices
        assert (len(choice.message.content), choice.finish_reason) == (300, "stop")


def test_a_long_prompt_and_an_unknown_model(server, tiny):
    with pytest.raises(openai.BadRequestError, match=r"65536.*70000") as caught:
        complete(server, prompt=[5] * 70000, stream=True)
    assert caught.value.code == "context_length_exceeded"
    for name in ("gpt-4o", str(tiny)):
        with pytest.raises(openai.NotFoundError, match=f"tiny, other/one.*-m {name}=SOURCE"):
            chat(server, model=name)


def test_nulls_and_harmless_fields_pass_and_unknown_ones_are_named(server):
    fields = {"stop": None, "n": None, "suffix": None, "user": "u", "metadata": {}, "store": False}
    assert "X-Inferry-Ignored-Fields" not in server.complete(**fields).raise_for_status().headers
    for _ in range(2):
        response = server.complete(**{"flavour": 1, "a\r\nb: é": 2}).raise_for_status()
        assert response.headers["X-Inferry-Ignored-Fields"] == "flavour, a??b???"
    assert server.log.count("flavour") == 1
    nested = {
        "stream_options": {"pace": 1},
        "structured_outputs": {"choice": ["a"], "structural_tag": None},
    }
    assert server.complete(**nested).headers["X-Inferry-Ignored-Fields"] == "stream_options.pace"


def test_logits_and_the_tokenizer_routes(server, tiny):
    tokenizer = twins.reference_tokenizer(tiny)
    tokens = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    tensors = safetensors.numpy.load(
        server.post("/v1/logits", messages=HELLO, positions=[-1, 2]).content
    )
    assert (
        tensors["tokens"].tolist()
        == tokens
        == server.post("/tokenize", messages=HELLO).json()["tokens"]
    )
    np.testing.assert_allclose(
        tensors["logits"], twins.reference_logits(tiny, tokens)[[-1, 2]], atol=1e-3
    )
    assert (
        len(safetensors.numpy.load(server.post("/v1/logits", prompt=TOKENS).content)["logits"])
        == 70
    )

    text = "東京 and Paris"
    found, expected = (
        server.post("/tokenize", prompt=text, details=True).json(),
        tokenizer(text).encodings[0],
    )
    assert (found["tokens"], found["word_ids"]) == (expected.ids, expected.word_ids)
    assert list(map(tuple, found["offsets"])) == expected.offsets
    assert server.post("/detokenize", tokens=expected.ids[1:]).json() == {"prompt": text}
    info = server.get("/tokenizer_info")
    assert (info["eos_token"], info["chat_template"]) == ("<|end|>", twins.TEMPLATE)


def test_models(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny", "other/one"]
    model = server.openai.models.retrieve("other/one")
    assert (model.quantization, model.defaults) == ("f32", {"end_token_ids": [twins.END]})


def test_replies_fit_openais_specification(server):
    tools = {"tools": [tool("a", {"x": {"type": "boolean"}})], "tool_choice": "required"}
    common = {"max_tokens": 60, "n": 2, "seed": 0, "stream_options": {"include_usage": True}}
    for extra in ({}, {"logprobs": True, "top_logprobs": 2}, tools):
        body = {"messages": HELLO, "reasoning_effort": "none", **common, **extra}
        specification.validate(server.post(CHAT, **body).json(), "CreateChatCompletionResponse")
        for chunk in server.events(CHAT, **body)[:-1]:
            specification.validate(chunk, "CreateChatCompletionStreamResponse")
    for extra in ({}, {"logprobs": 2, "echo": True}):
        body = {"prompt": "Hi", **common, **extra}
        specification.validate(server.post(COMPLETIONS, **body).json(), "CreateCompletionResponse")
        for chunk in server.events(COMPLETIONS, **body)[:-1]:
            specification.validate(chunk, "CreateCompletionStreamResponse")
    specification.validate(server.get("/v1/models"), "ListModelsResponse")
    specification.validate(server.complete(n=0).json(), "ErrorResponse")


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda reply: reply.pop("created"), "created"),
        (lambda reply: reply["usage"].update(total_tokens="3"), "total_tokens"),
        (lambda reply: reply["choices"][0].update(finish_reason="error"), "finish_reason"),
        (lambda reply: reply["choices"][0]["message"].update(contents="a"), "message.contents"),
    ],
)
def test_the_check_against_openais_types_notices_a_fault(server, damage, complaint):
    reply = server.post(CHAT, messages=HELLO, max_tokens=1).json()
    damage(reply)
    with pytest.raises((pydantic.ValidationError, AssertionError), match=complaint):
        specification.validate(reply, "CreateChatCompletionResponse")
