"""What every pipeline promises: validation, metadata, statistics, sharing, and batching."""

import asyncio
import os
import random
import signal

import numpy as np
import pytest

import inferry
from inferry.core.reports import BACKGROUND_KEYS
from inferry.pipelines.batching import GROWTH, SLACK, Batcher, PendingItem
from tests.support import eventually, has_exited
from tests.support.encoders import NLI, SENTENCES, TEXTS


def test_a_task_that_does_not_fit_is_refused_with_the_reason(session, bert, tiny):
    kept = [
        session.pipeline("feature-extraction", bert[name])
        for name in ("embedder", "classifier", "ranker")
    ]
    for task, model, reason in [
        ("text-classification", bert["embedder"], "needs logits.*it can do feature-extraction"),
        ("token-classification", bert["classifier"], "logits for each token"),
        ("question-answering", bert["classifier"], "start_logits"),
        ("text-ranking", bert["classifier"], "3 labels"),
        ("zero-shot-classification", bert["ranker"], "entailment"),
        ("object-detection", bert["embedder"], "not a picture"),
        ("tabular-regression", bert["embedder"], "not a row"),
        ("feature-extraction", tiny, "it can do text generation"),
    ]:
        with pytest.raises(inferry.UnsupportedModelError, match=reason):
            session.pipeline(task, model)
    with pytest.raises(inferry.UnsupportedModelError, match="cannot do text generation"):
        session.text(bert["embedder"]).generate("Hi")
    for parameters, problem in [
        ({"dimensions": 41}, "1 to 40"),
        ({"top_k": 1}, "pooling"),
        ({"prompt_name": "q"}, "no prompts"),
    ]:
        with pytest.raises(inferry.InvalidRequestError, match=problem):
            session.pipeline("feature-extraction", bert["embedder"], **parameters)
    with pytest.raises(
        inferry.ContextLengthError, match=r"128 tokens, and inputs\[1\] has 602.*truncate"
    ):
        kept[0](["fine", "a " * 600])
    with pytest.raises(inferry.LimitError, match="limit inputs is 2,048"):
        kept[0](["a"] * 2049)


def test_limits_on_tokens_and_results(bert):
    with inferry.Session(limits={"input_tokens": 200, "output_values": 4000}) as session:
        ours = session.pipeline("feature-extraction", bert["embedder"])
        with pytest.raises(inferry.LimitError, match="limit input_tokens is 200"):
            ours(["a " * 100] * 2)
        with pytest.raises(inferry.LimitError, match="limit output_values is 4,000"):
            ours("a " * 100, pooling="none")
        with pytest.raises(inferry.LimitError, match="256 tokens in its windows"):
            session.pipeline("token-classification", bert["tagger"])("a " * 600)


def test_metadata_statistics_and_shared_weights(session, bert):
    labels = session.pipeline("text-classification", bert["classifier"], name="labels")
    vectors = session.pipeline("feature-extraction", bert["classifier"])
    info = labels.metadata()
    assert (labels.name, labels.backend) == ("labels", "native")
    assert (info.labels, info.max_length) == (NLI, 128)
    assert [(each.name, each.shape) for each in info.outputs] == [("logits", ["batch", 3])]
    assert [each.name for each in info.inputs] == ["input_ids", "token_type_ids"]

    labels(["a", "b", "c"])
    labels("d", top_k=None)
    totals = labels.statistics()
    assert (totals.queries, totals.documents, totals.filtered_results) == (2, 4, 6)
    assert (totals.tokenizer.count, totals.model.count, totals.mean_batch_size) == (2, 2, 2)
    assert (
        totals.mean_latency_seconds
        > totals.model.mean_seconds
        == totals.model.total_seconds / 2
        > 0
    )
    assert vectors.statistics().queries == 0

    (worker,) = session.status().workers
    assert worker.statistics.documents == 4
    labels.close()
    assert vectors([]).shape == (0, 40)
    with pytest.raises(inferry.ShutdownError, match="labels is closed"):
        labels("a")
    assert not has_exited(worker.pid)
    vectors.close()
    assert has_exited(worker.pid)


def test_generation_reports_through_the_same_call(session, tiny):
    chat = session.text(tiny)
    chat.generate("Hello", max_tokens=4, ignore_eos=True)
    totals = chat.statistics()
    assert (totals.queries, totals.documents) == (1, 1)
    assert (totals.tokenizer.count, totals.model.count) == (1, 4)
    assert totals.prefill_seconds > 0
    assert totals.decode_tokens_per_second > 0
    assert totals.tokenizer.total_seconds > 0


@pytest.mark.parametrize("quant", ["q16", "q8"])
def test_concurrent_calls_merge_and_each_gets_its_own_exact_vector(session, bert, quant):
    ours = session.pipeline("feature-extraction", bert["embedder"], quant=quant, truncate=True)
    texts = SENTENCES[:200]
    alone = session.pipeline(
        "feature-extraction", bert["embedder"], quant=quant, truncate=True, threads=1
    )
    expected = np.stack([alone(text) for text in texts])

    async def all_at_once():
        return await asyncio.gather(*map(ours.call_async, texts))

    assert np.array_equal(asyncio.run(all_at_once()), expected)
    assert ours.statistics().mean_batch_size > 1
    assert np.array_equal(ours(texts), expected)
    assert np.array_equal(list(ours.map(iter(texts))), expected)


def test_a_stream_survives_bad_inputs_and_a_killed_worker(session, bert):
    ours = session.pipeline("text-classification", bert["classifier"])
    expected = ours(TEXTS[0])

    def inputs():
        for index in range(1500):
            if index == 700:
                eventually(lambda: session.status().workers)
                os.kill(session.status().workers[0].pid, signal.SIGKILL)
            yield {5: 17, 300: "a " * 600, 301: "\ud800"}.get(index, TEXTS[0])

    results = list(ours.map(inputs(), return_errors=True))
    assert [at for at, each in enumerate(results) if each != expected] == [5, 300, 301]
    assert isinstance(results[300], inferry.ContextLengthError)
    assert len(results) == 1500
    with pytest.raises(inferry.InvalidRequestError, match="Expected `str`"):
        list(ours.map(["a", 17]))
    assert session.jobs() == []


@pytest.mark.parametrize("pads", [False, True])
def test_batches_are_bounded_alike_and_fair(pads):
    rng, batcher = random.Random(0), Batcher(256, pads)
    jobs = {
        key: [PendingItem(key % 2, rng.randint(1, 300), key, at, 0) for at in range(count)]
        for key, count in enumerate([500, 40, 3, 1])
    }
    for key, items in jobs.items():
        batcher.add(key, items)
    batches = list(iter(batcher.take, []))
    assert sorted(item for batch in batches for item in batch) == sorted(
        item for items in jobs.values() for item in items
    )
    assert any(jobs[3][0] in batch for batch in batches[:4])
    for batch in (batch for batch in batches if len(batch) > 1):
        sizes = [item.size for item in batch]
        assert len({item.group for item in batch}) == 1
        assert (max(sizes) * len(sizes) if pads else sum(sizes)) <= 256
        assert not pads or max(sizes) <= (min(sizes) * GROWTH + SLACK) * GROWTH + SLACK


def test_background_items_wait_for_all_others():
    batcher = Batcher(256, pads=False)
    for key in (BACKGROUND_KEYS + 1, 2):
        batcher.add(key, [PendingItem((), 100, key, place, 0) for place in range(3)])
    taken = [[each.key for each in batcher.take()] for _ in range(3)]
    assert taken == [[2, 2], [2], [BACKGROUND_KEYS + 1] * 2]
