"""The Python API, as a program uses it."""

import asyncio
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inferry
from tests.support import ENDLESS, HELLO, eventually, has_exited, twins

TOKENS = [*range(20, 320)]


@pytest.fixture(scope="module")
def model(shared_session, tiny):
    return shared_session.text(tiny, quant="f32", context=2048)


def test_events_are_updates_and_then_one_ending(model):
    job = model.submit(HELLO, max_tokens=12, ignore_eos=True, n=2, temperature=1)
    *updates, ending = job
    assert isinstance(ending, inferry.Completed)
    assert ending.finish_reason == "length"
    assert ending.result.usage.completion_tokens == 24
    for index, choice in enumerate(job.result().choices):
        own = [update for update in updates if update.choice == index]
        assert "".join(update.text for update in own) == choice.text
        assert [update.finish_reason for update in own] == [None] * (len(own) - 1) + ["length"]
    assert job.result().choices[0].tokens != job.result().choices[1].tokens
    assert list(job) == [*updates, ending]
    assert job.cancel() is False


def test_a_cancelled_job_keeps_its_text(session, tiny):
    job = session.text(tiny).submit(HELLO, **ENDLESS)
    first = next(iter(job))
    assert job.cancel() is True
    assert isinstance(list(job)[-1], inferry.Cancelled)
    assert job.result().tokens[: len(first.tokens)] == first.tokens
    assert (job.result().finish_reason, job.result().stop_reason) == ("stop", "cancelled")
    eventually(lambda: session.status().workers[0].blocks.used == 0)


def test_threads_and_asyncio_give_the_same_text(model):
    expected = model.generate(HELLO, max_tokens=20).text

    async def main():
        streamed = [event async for event in model.submit(HELLO, max_tokens=20)]
        awaited = await asyncio.gather(*(model.submit(HELLO, max_tokens=20) for _ in range(3)))
        return [streamed[-1].result.text, *(each.text for each in awaited)]

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda _: model.generate(HELLO, max_tokens=20).text, range(16)))
    assert set(texts + asyncio.run(main())) == {expected}


def test_cancelling_a_task_cancels_its_job(session, tiny):
    job = session.text(tiny).submit(HELLO, **ENDLESS)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(job, 0.05)

    asyncio.run(main())
    assert job.state == "cancelled"


def test_a_script_needs_no_main_guard_and_leaves_no_worker(tiny, tmp_path):
    (tmp_path / "numpy.py").write_text("raise ImportError('a file of the user')")
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, inferry\nsession = inferry.Session()\n"
        "session.text(sys.argv[1]).generate('Hi', max_tokens=2)\n"
        "print(session.status().workers[0].pid)"
    )
    pid = int(subprocess.check_output([sys.executable, script, tiny], cwd=tmp_path))
    eventually(lambda: has_exited(pid))


def test_a_batch_longer_than_the_queue(tiny):
    with inferry.Session(limits={"queued_jobs": 4}) as session:
        model, prompts = session.text(tiny), [[token] for token in range(10, 40)]
        expected = [[int(model.logits(prompt)[0].argmax())] for prompt in prompts]
        assert [each.tokens for each in model.generate(prompts, max_tokens=1)] == expected
        assert model.generate([]) == []
        with pytest.raises(inferry.InvalidRequestError, match=r"^prompt 2: ") as caught:
            model.generate([[5], [6], [10**6], [7]], max_tokens=1)
        assert len(caught.value.finished) == 2


def test_logits_for_chosen_positions_many_prompts_and_in_pieces(model, tiny):
    whole = model.logits(np.array(TOKENS))
    assert np.abs(whole - twins.reference_logits(tiny, TOKENS)).max() < 1e-3
    assert np.array_equal(model.logits(TOKENS, [-1, 3, 3, 150]), whole[[-1, 3, 3, 150]])
    assert np.array_equal(np.concatenate(list(model.iter_logits(TOKENS, rows=64))), whole)
    last = model.logits([TOKENS[:5], TOKENS[:90]], positions=[-1])
    assert np.array_equal(np.concatenate(last), whole[[4, 89]])
    with pytest.raises(inferry.InvalidRequestError, match="positions"):
        model.logits(TOKENS, [300])


def test_a_prompt_is_kept_for_reuse_unless_asked_otherwise(model):
    replies = [
        model.generate([11] * 70, max_tokens=1, cache_prompt=keep) for keep in (False, True, True)
    ]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 64]


def test_end_tokens(model):
    free = model.generate(TOKENS, max_tokens=8, ignore_eos=True).tokens
    ended = model.generate(TOKENS, end_token_ids=[free[3]])
    assert (ended.tokens, ended.stop_reason) == (free[: free.index(free[3]) + 1], free[3])
    forced = {"logit_bias": {twins.END: 100}, "max_tokens": 3}
    assert model.generate(TOKENS, end_token_ids=[], **forced).tokens == [twins.END]
    assert model.generate(TOKENS, stop_token_ids=[9], **forced).tokens == [twins.END]
    replaced = model.generate(TOKENS, end_token_ids=[9], **forced)
    assert (replaced.tokens, replaced.text) == ([twins.END] * 3, "")
    assert (
        model.generate(TOKENS, ignore_eos=True, skip_special_tokens=False, **forced).text
        == "<|end|>" * 3
    )


def test_the_models_defaults(session, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    declared = {"do_sample": True, "temperature": 0.7, "top_k": 5, "repetition_penalty": 9.0}
    (folder / "generation_config.json").write_text(json.dumps(declared | {"max_new_tokens": 30}))
    model, plain = session.text(folder, defaults={"seed": 3}), session.text(tiny)
    spelled = {"temperature": 0.7, "top_k": 5, "max_tokens": 30, "seed": 3}
    assert (
        model.generate(HELLO).tokens
        == plain.generate(HELLO, repetition_penalty=9, **spelled).tokens
    )
    assert model.generate(TOKENS).tokens == plain.generate(TOKENS, **spelled).tokens
    assert len(model.generate(HELLO, max_tokens=2, temperature=0).tokens) == 2


def test_the_context_bounds_prompt_and_reply(session, tiny):
    model = session.text(tiny, context=40)
    for limit in (None, 10**9):
        reply = model.generate(TOKENS[:33], max_tokens=limit, ignore_eos=True)
        assert (len(reply.tokens), reply.finish_reason) == (7, "length")
    with pytest.raises(inferry.ContextLengthError, match=r"40 tokens.* 41 tokens"):
        model.generate(TOKENS[:41])
    with pytest.raises(inferry.ContextLengthError, match=r"\d{7} tokens, by estimate"):
        model.generate("words and more " * 500_000)


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        (HELLO, {"temprature": 1}, "temprature"),
        ([{"role": "robot", "content": "x"}], {}, r"messages\[0\].role"),
        ([{"role": "user"}], {}, r"messages\[0\].content"),
        ([5, -1], {}, "prompt"),
        ([5, 10**6], {}, "vocabulary"),
        (7, {}, "prompt"),
        ("half \ud83d", {}, "surrogate"),
        (HELLO, {"regex": "a", "choices": ["a"]}, "together"),
        (HELLO, {"tool_choice": "required"}, "needs tools"),
    ],
)
def test_bad_arguments(model, prompt, options, words):
    with pytest.raises(inferry.InvalidRequestError, match=words):
        model.generate(prompt, **options)


def test_the_public_names():
    assert {"Session", "Job", "Update", "InferryError"} < set(inferry.__all__)
    assert all(hasattr(inferry, name) for name in inferry.__all__)
