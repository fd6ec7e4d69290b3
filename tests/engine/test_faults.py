"""An exception for one sequence fails its own job, and leaves nothing held."""

import queue
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from inferry.backends.encoder import TOKENS
from inferry.core.reports import Finished
from inferry.core.results import PipelineResult
from inferry.diffusion import engine as images
from inferry.engine.cache.attention import AttentionTable
from inferry.engine.cache.recurrent import RecurrentTable
from inferry.engine.tiles import Placed, Tile
from inferry.pipelines import engine as pipelines
from inferry.pipelines.task import PreparedInput, TaskOutput
from tests.support.labels import FULL, RECURRENT, LabelEngine, TextRun, words

SHARED = words(100, 0)
POISON = 999  # A token that only the faulty job has.


def boom(*_):
    raise RuntimeError("boom")


class Panic(BaseException):
    """What a library in Rust raises."""


def panic(*_):
    raise Panic("boom")


class Tower:
    def encode(self, pixels):
        if pixels.any():
            boom()
        yield
        return np.zeros((2, 1), np.float32)


def assert_only_the_faulty_job_fails(runs, prepare=id, count=2):
    """One neighbour decodes, one is in a prefill, and one comes later. All share a prefix."""
    bench = LabelEngine([FULL, RECURRENT], 200, step_tokens=200, tower=Tower())
    prepare(bench)
    neighbours = [bench.add(1, TextRun(SHARED, words(30, 1)))]
    bench.engine.step()
    tiles = [Placed(150, 152, Tile(b"good", np.zeros(1)))]
    neighbours.append(bench.add(2, TextRun(SHARED + words(400, 2), words(5, 3), tiles)))
    bench.unfinished.add(3)
    bench.engine.add(3, count, iter(runs))
    neighbours.append(bench.add(4, TextRun(SHARED + words(9, 4), words(5, 5))))
    bench.finish()
    assert list(bench.failures) == [3]
    assert "boom" in bench.failures[3]
    assert [run.rows for run in neighbours] == [31, 6, 6]
    bench.scheduler.cache.clear()
    assert bench.scheduler.cache.is_empty()


def faulty_runs(**fields):
    return [TextRun([*SHARED, POISON], words(5, 6), **own) for own in ({}, fields)]


@pytest.mark.parametrize("fault", [boom, panic])
def test_while_a_run_is_made(fault):
    def runs():
        yield faulty_runs()[0]
        fault()

    assert_only_the_faulty_job_fails(runs())


@pytest.mark.parametrize("method", ["start", "accept"])
@pytest.mark.parametrize("fault", [boom, panic])
def test_while_a_run_starts_or_samples(method, fault):
    assert_only_the_faulty_job_fails(faulty_runs(**{method: fault}))


def test_while_a_grammar_guides():
    failed = Future()
    failed.set_exception(RuntimeError("boom"))
    assert_only_the_faulty_job_fails(faulty_runs(pending=failed, resume=failed.result))


def test_while_a_tile_is_encoded():
    assert_only_the_faulty_job_fails(faulty_runs(tiles=[Placed(98, 100, Tile(b"bad", np.ones(1)))]))


@pytest.mark.parametrize("table", [AttentionTable, RecurrentTable])
@pytest.mark.parametrize(
    "method", ["adopt", "allocate", "publish", "page_table", "commit", "release"]
)
def test_while_the_cache_admits_steps_or_releases_it(monkeypatch, table, method):
    """The other group has been changed by then, or not yet, so the sequence's state is torn."""
    original = getattr(table, method)

    def fail_for_poison(self, *arguments):
        result = original(self, *arguments)
        return boom() if POISON in self.sequence.tokens else result

    monkeypatch.setattr(table, method, fail_for_poison)
    assert_only_the_faulty_job_fails(faulty_runs())


def test_in_the_backend_where_an_innocent_chunk_is_the_largest():
    def poison_backend(bench):
        forward = bench.backend.forward

        def fail_for_poison(chunks):
            return boom() if any(POISON in each.tokens for each in chunks) else forward(chunks)

        bench.backend.forward = fail_for_poison

    assert_only_the_faulty_job_fails(faulty_runs()[:1], poison_backend, count=1)


@pytest.mark.parametrize(
    "faulty",
    [
        PreparedInput([], boom),
        PreparedInput([{TOKENS: [1, 2]}], boom),
        PreparedInput([{TOKENS: [POISON]}], TaskOutput),
        PreparedInput([{"pixels": None}], TaskOutput),
    ],
    ids=["an empty input's end", "an input's end", "an output too few", "its admission"],
)
def test_in_a_pipeline(faulty):
    def run(items, _):
        return [item for item in items if POISON not in item[TOKENS]]

    def hear(step_reports):
        for key, report in step_reports.reports:
            if isinstance(report, Finished):
                endings[key] = report.answer.outputs if report.answer else "failed"

    endings, good = {}, PreparedInput([{TOKENS: [3]}], TaskOutput)
    engine = pipelines.Engine(SimpleNamespace(batch_size=64, pads=False, run=run), hear)
    for key, prepared in enumerate([good, faulty, good]):
        engine.add(pipelines.PipelineJob((), {0: prepared}, PipelineResult(outputs=[None])), key)
    while engine.step():
        pass
    assert endings == {0: [good.items], 1: "failed", 2: [good.items]}


def test_an_image_job_ends_even_if_cleaning_up_after_it_fails():
    heard = queue.SimpleQueue()
    stages = SimpleNamespace(run=lambda plan, _: plan())
    engine = images.Engine(SimpleNamespace(trim=boom), stages, heard.put, id)
    engine.add(panic, 1)
    engine.add(tuple, 2)
    (first,), (second,) = (heard.get(timeout=30).reports for _ in range(2))
    assert (first[0], "boom" in first[1].failure.message) == (1, True)
    assert second == (2, Finished())


def test_a_step_that_failed_says_nothing_of_the_models_speed():
    bench = LabelEngine([FULL], 10)
    bench.backend.forward = boom
    before = bench.engine._tokens_per_second
    bench.add(1, TextRun(SHARED))
    bench.finish()
    assert (list(bench.failures), bench.engine._tokens_per_second) == ([1], before)


def test_an_engine_that_does_nothing_gives_no_sign_of_life():
    bench, heard = LabelEngine([FULL], 10), []
    bench.run(words(10, 0))
    bench.engine.step()
    bench.engine._publish = heard.append
    bench.engine.cancel(1)
    assert (bench.engine.step(), heard) == (False, [])
