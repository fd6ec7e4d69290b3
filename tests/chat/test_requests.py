"""Values that clients send for sampling and stopping, and what large requests cost."""

import json
from unittest import mock

import pytest
from llguidance import gbnf_to_lark

import inferry
from inferry.chat import grammars, json_grammar
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.chat import Message, Tool
from inferry.core.limits import Limits
from inferry.core.requests import (
    ChatPrompt,
    Constraint,
    PipelineRequest,
    TextPrompt,
    TokenizeRequest,
    TokenPrompt,
    check_request,
)
from inferry.core.sampling import Sampling
from inferry.core.tasks import FeatureExtraction
from inferry.service.budget import Budget, Reservation
from inferry.service.job_state import JobState
from tests.chat.steered import SteeredModel, save_vocabulary

HI = TextPrompt("Hi")
LONG_TOKEN = "<" + "x" * 200 + ">"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    return save_vocabulary(folder / "model.gguf", special=["<|start|>", "<|pad|>", LONG_TOKEN])


@pytest.fixture(scope="module")
def model(path):
    return SteeredModel(path, context=256)


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_minus_one_is_a_random_seed_and_no_limit(session, path):
    model = session.text(path, context=64, defaults={"seed": 7, "max_tokens": 3})
    options = {"raw": True, "temperature": 2, "ignore_eos": True}
    assert model.generate("Hi", **options).tokens == model.generate("Hi", **options).tokens
    first, second = model.generate(["Hi", "Hi"], seed=-1, max_tokens=-1, **options)
    assert first.tokens != second.tokens
    assert first.usage.prompt_tokens + len(first.tokens) == 64


@pytest.mark.parametrize(
    ("stop", "said", "text", "stops"),
    [
        ("<|start|>", "a<|pad|>b<|start|>c", "ab", True),
        ("\n<|start|>user", "a\n<|start|>usb\n<|start|>user:", "a\nusb", True),
        ("<|start|>user", "a<|start|>us", "aus", False),
        ("ab", "xa<|pad|>b", "x", True),
        ("start", "a<|start|>b", "ab", False),
    ],
)
def test_a_stop_string_may_have_special_tokens(model, stop, said, text, stops):
    choice = model.say(said, HI, sampling={"stop": stop}, logprobs=0)
    assert (choice.text, choice.stop_reason == stop) == (text, stops)
    assert len(choice.logprobs) == len(choice.tokens)


def test_an_end_token_in_stop_outlasts_ignore_eos(model):
    choice = model.say("a</s>b", HI, sampling={"stop": "</s>", "ignore_eos": True})
    assert (choice.text, choice.stop_reason) == ("a", "</s>")


def test_a_count_has_the_tools_and_may_pass_the_context(model):
    def count(prompt):
        return model.model.prompts.tokenize(TokenizeRequest(prompt, count_only=True)).count

    messages = [Message("user", "Hello there\n" * 15_000)]
    prompt = ChatPrompt(messages, [Tool("weather", "It tells the weather.")])
    whole = model.model.prompts.tokenize(TokenizeRequest(prompt)).tokens
    assert count(prompt) == len(whole) > count(ChatPrompt(messages))
    with spy(Tokenizer, "encode") as encode:
        assert count(TextPrompt("Z" * (2**20 + 1))) == 2**20 + 1
    assert max(len(call.args[1]) for call in encode.call_args_list) <= 2**15


def test_the_default_limits_hold_an_agents_request():
    tools = [Tool(f"tool{number}") for number in range(800)]
    prompt = ChatPrompt([Message("system", "a" * 40_000)] + [Message("user", "b")] * 5000, tools)
    check_request(TokenizeRequest(prompt), Limits())
    with pytest.raises(inferry.LimitError, match="the limit tools"):
        check_request(TokenizeRequest(prompt), Limits(tools=799))


def test_tokenizing_is_charged_to_the_budget():
    def reserved(request, budget):
        reservation = Reservation(Budget(budget, id))
        JobState("job", "model", request, reservation)
        return reservation.size

    text = "\U00013000" * 400_000
    details = TokenizeRequest(TextPrompt(text), details=True)
    embedding = PipelineRequest(FeatureExtraction(), ["a", text])
    assert reserved(details, 2**31) > 2**30
    assert reserved(embedding, 2**31) < 2**21
    for request in (details, TokenizeRequest(TextPrompt(text)), embedding):
        with pytest.raises(inferry.MemoryBudgetError, match=r"tokenizing.*budget of 256 MiB"):
            reserved(request, 2**28)
    assert reserved(TokenizeRequest(TextPrompt("a" * 80_000), details=True), 2**20) < 81_000


def test_the_text_of_long_tokens_is_refused_before_it_is_built(model):
    tokens = [model.tokenizer.token_id(LONG_TOKEN)] * 250
    with spy(Tokenizer, "decode") as decode:
        with pytest.raises(inferry.LimitError, match="detokenize_bytes"):
            model.model.detokenize(tokens * 400)
        with pytest.raises(inferry.LimitError, match="detokenize_bytes"):
            model.prepare(*[TokenPrompt(tokens)] * 400, echo=True)
    assert not decode.called


def test_prompts_share_their_grammar_and_sampling(model):
    constraint = Constraint("choice", '["a", "b"]', "choices")
    with spy(grammars, "for_constraint") as written, spy(Sampling, "over") as merged:
        model.prepare(*[HI] * 100, constraint=constraint)
    assert (written.call_count, merged.call_count) == (1, 2)
    assert Sampling.of({"stop_token_ids": [5, 4] * 1000}).ends == [5, 4]


@pytest.mark.parametrize("rule", ['start: "a"', '?start: "a"', 'root ::= "a"'])
def test_blank_lines_are_passed_over_once(rule):
    """Were each tried in turn, these would take hours."""
    constraint = Constraint("grammar", "\n" * 300_000 + f"/ \n{rule}", "grammar")
    if "::=" in rule:
        with pytest.raises(inferry.InvalidRequestError, match="nor GBNF"):
            grammars.for_constraint(constraint, Limits())
    else:
        assert grammars.for_constraint(constraint, Limits()).endswith('\nstart: "a"')


def test_the_strings_of_rules_are_limited_and_not_those_of_terminals_or_schemas():
    def written(grammar):
        constraint = Constraint("grammar", grammar, "grammar")
        return grammars.for_constraint(constraint, Limits(grammar_rules=8))

    words = [f'"{number}"' for number in range(8 * grammars.STRINGS_PER_RULE + 1)]
    choices = " | ".join(words)
    assert written("start: " + " | ".join(words[1:]))
    assert written(f"start: WORD\nWORD: {choices}")
    assert written('start: %json {"enum": [' + ", ".join(words) + "]}")
    for grammar in (f"start: {choices}", f'root ::= "(" root ")" | {choices}'):
        with pytest.raises(inferry.LimitError, match=r"grammar_rules.*into a terminal"):
            written(grammar)


def test_gbnf_costs_no_more_than_its_rules_and_keeps_no_comments(model):
    def chain(count):
        rules = "".join(f'r{n} ::= "#" r{n + 1} # A "comment\n' for n in range(count))
        return Constraint("grammar", f"root ::= r0\n{rules}r{count} ::= [#]", "grammar")

    def work(count):
        with spy(gbnf_to_lark.RuleRefNode, "is_terminal") as asked:
            assert "comment" not in grammars.for_constraint(chain(count), Limits())
        return asked.call_count

    assert work(300) <= 10 * work(30)
    assert model.say("####", HI, constraint=chain(3)).text == "####"


def test_a_gbnf_list_of_words_is_one_terminal(model):
    constraint = Constraint("grammar", 'root ::= "a" | "ab" | ""', "grammar")
    assert grammars.for_constraint(constraint, Limits()).startswith("start: START_\nSTART_:")
    for text in ("a", "ab", ""):
        assert model.say(text, HI, constraint=constraint).text == text


def test_shared_definitions_are_not_copied_without_end():
    def size(count):
        shared = {"properties": {f"k{n}": {"type": "string"} for n in range(count)}}
        tuples = {
            f"k{n}": {"prefixItems": [{"$ref": "#/$defs/shared"}], "maxItems": n + 1}
            for n in range(count)
        }
        return len(json_grammar.expression({"properties": tuples}, {"shared": shared}))

    assert size(400) <= 10 * size(40)


def test_a_huge_schema_is_refused_by_its_limit():
    schema = {"properties": {"a": {"anyOf": [{"items": {}}] * 30_000}}}
    constraint = Constraint("json_schema", json.dumps(schema), "json_schema")
    with pytest.raises(inferry.LimitError, match="grammar_rules"):
        grammars.for_constraint(constraint, Limits())
