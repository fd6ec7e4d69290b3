"""Drafts and forced tokens save steps, and change no reply."""

import random

import pytest

from inferry.engine.speculation.prompt_lookup import LONGEST_DRAFT, PromptLookup
from tests.support import SMOL, twins

SCHEMA = {
    "type": "object",
    "properties": {
        "the name of the first function": {"type": "string", "maxLength": 30},
        "whether it returns a value": {"type": "boolean"},
    },
    "required": ["the name of the first function", "whether it returns a value"],
    "additionalProperties": False,
}
FEW = dict.fromkeys([50, 60, 70], 30)  # So that a random model repeats itself, but not always.


def test_lookups_are_sure_where_they_have_been_right_and_unsure_where_not():
    rng = random.Random(0)
    passage = rng.sample(range(1000), 200)
    copying, rambling = PromptLookup(passage), PromptLookup(passage)
    for token in passage[:60]:
        copying.add(token)
        rambling.add(rng.choice(passage))
    assert copying.propose().tokens == passage[60 : 60 + LONGEST_DRAFT]
    assert copying.propose().chances[-1] > 0.8
    assert rambling.propose().chances[0] < 0.05


@pytest.mark.parametrize("logprobs", [None, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.7, "logit_bias": FEW, "frequency_penalty": 0.01, "n": 3},
        {"temperature": 1, "json_schema": SCHEMA, "presence_penalty": 0.5, "n": 2},
        {"temperature": 0, "regex": "(the value|the name){9}", "stop": ["name"]},
    ],
)
def test_the_same_reply_in_fewer_steps(shared_session, tiny, options, logprobs):
    prompts = [[*range(10, 50), *[50, 60, 70] * count] for count in (1, 9)]
    settings = options | {"max_tokens": 150, "seed": 3, "logprobs": logprobs, "loop_guard": False}
    replies, passes = [], []
    model = shared_session.text(tiny, cache_tokens=640)
    for drafts in (False, True):
        before = model.statistics().step_sequences
        replies.append(
            [model.generate(each, drafts=drafts, **settings).choices for each in prompts]
        )
        passes.append(model.statistics().step_sequences - before)
    assert replies[0] == replies[1]
    if "logit_bias" in options or "json_schema" in options:
        assert passes[1] < passes[0]


def test_forced_tokens_need_no_steps_and_keep_the_models_logprobs(session, tiny):
    model, prompt = session.text(tiny, quant="f32"), [*range(10, 30)]
    settings = {"regex": "[ab] is the name of the first function [cd]", "temperature": 0}
    plain, scored = (
        model.generate(prompt, **settings),
        model.generate(prompt, logprobs=0, **settings),
    )
    assert plain.tokens == scored.tokens
    assert model.statistics().steps < len(plain.tokens)
    expected = twins.reference_logprobs(tiny, prompt + scored.tokens)[len(prompt) - 1 :]
    assert [each.logprob for each in scored.logprobs] == pytest.approx(
        [row[token] for row, token in zip(expected, scored.tokens, strict=False)], abs=1e-3
    )


def test_statistics_count_a_draft_that_a_grammar_judged_after_the_last_step(session, tiny):
    model = session.text(tiny)
    reply = model.generate([*range(10, 30)], regex="[ab] is the name of it", logprobs=0)
    usage, totals = reply.usage, model.statistics()
    assert totals.accepted_tokens == usage.accepted_tokens > 0
    assert totals.drafted_tokens == usage.drafted_tokens


@pytest.mark.slow
def test_repeating_a_passage(session, smol):
    passage = "The ferry leaves the north pier at seven, and stops at three islands before noon. "
    passage += "Passengers with bicycles board first, and dogs travel free on the lower deck."
    models = [session.text(SMOL, defaults={"drafts": drafts}) for drafts in (False, True)]
    replies = [each.generate(f"Repeat exactly:\n{passage}", max_tokens=60) for each in models]
    assert replies[0].choices == replies[1].choices
    assert models[1].statistics().steps < models[0].statistics().steps / 2


@pytest.mark.parametrize("max_tokens", [1, 16])
def test_sharing_a_prefill_costs_the_choices_one_step_at_most(session, tiny, max_tokens):
    model = session.text(tiny)
    model.generate(
        [*range(40, 80)], n=8, max_tokens=max_tokens, temperature=1, ignore_eos=True, drafts=False
    )
    assert model.statistics().steps == max_tokens + 1
    assert max_tokens == 1 or model.statistics().prefill_tokens == 40 + 7
