"""Stored results and running rows, when a model changes or goes away under them."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferry.api.session import supervisor_of
from inferry.batch import Client, Item
from inferry.batch_files.records import record_id, stamp_in
from inferry.core.errors import DownloadError
from inferry.ocr import Ocr
from inferry.service.catalog import Catalog
from inferry.targets import local
from tests.support import eventually, noise
from tests.support.rows import change_one_weight, endless_row, records, row, write_rows
from tests.support.scripted import ScriptedServer, in_turn


@pytest.fixture
def files(tmp_path):
    return write_rows(tmp_path / "in.jsonl", map(row, "ab")), tmp_path / "out.jsonl"


@pytest.fixture
def scan(tmp_path):
    noise(40, 30).save(tmp_path / "scan.png")
    return tmp_path / "scan.png"


@pytest.fixture
def no_waits(monkeypatch):
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda _: sleep(0))


def forget_models(session):
    """Leaves the session as a new process would find it."""
    supervisor = supervisor_of(session)
    for model in supervisor.served_models():
        supervisor.unload(model.name, force=False)
        supervisor.forget(model.name)


def test_rows_follow_the_weights_and_not_their_path(session, tiny, files, tmp_path):
    def run(model):
        forget_models(session)
        session.text(model)
        summary = session.batch(*files)
        return summary.resumed, summary.outdated

    model = shutil.copytree(tiny, tmp_path / "model")
    assert run(model) == (0, 0)
    assert run(shutil.copytree(model, tmp_path / "moved")) == (2, 0)

    # The first record becomes one of version 1, which has no fingerprint.
    first, second = records(files[1].read_bytes()).values()
    first["id"] = record_id(stamp_in(first["id"])._replace(by_weights=None))
    write_rows(files[1], [first, second])
    assert run(model) == (2, 0)
    change_one_weight(model)
    assert run(model) == (0, 2)


def test_a_model_that_is_downloaded_by_its_first_row_is_stamped(session, tiny, files, monkeypatch):
    answers = iter([None, "downloaded"])
    monkeypatch.setattr(local, "served_fingerprint", lambda model, wait: next(answers))
    session.text(tiny)
    session.batch(*files)
    assert all(stamp_in(each["id"]).by_weights for each in records(files[1].read_bytes()).values())


def test_pages_follow_the_weights_and_not_their_path(session, seeing, scan, tmp_path):
    def resumed(model):
        forget_models(session)
        reader = session.ocr(model, profile="plain", settings={"max_tokens": 2})
        return reader.convert(scan, tmp_path / "out")[0].resumed

    model = shutil.copytree(seeing, tmp_path / "model")
    assert resumed(model) == 0
    assert resumed(shutil.copytree(model, tmp_path / "moved")) == 1
    change_one_weight(model)
    assert resumed(model) == 0


def test_pages_follow_a_servers_fingerprint(scan, tmp_path):
    entry = {"id": "a", "owned_by": "inferry"}
    listing = {"/v1/models": lambda handler: handler.reply(200, {"data": [entry]})}
    with ScriptedServer(lambda handler: handler.say("Text"), files=listing) as server:
        reader = Ocr(Client(server.url))
        for fingerprint, resumed in (("old", 0), ("old", 1), ("new", 0)):
            entry["fingerprint"] = fingerprint
            assert reader.convert(scan, tmp_path / "out")[0].resumed == resumed


def test_a_fingerprint_that_comes_in_the_middle_of_a_run_outdates_later_pages(scan, tmp_path):
    def answer(handler):
        entry["fingerprint"] = entry["fingerprint"] or "new"  # The model has been downloaded.
        handler.say("Text")

    entry = {"id": "a", "owned_by": "inferry", "fingerprint": "old"}
    listing = {"/v1/models": lambda handler: handler.reply(200, {"data": [entry]})}
    others = [shutil.copy(scan, tmp_path / f"other-{number}.png") for number in range(6)]
    with ScriptedServer(answer, files=listing) as server:
        reader = Ocr(Client(server.url, concurrency=1))
        reader.convert(scan, tmp_path / "out")
        entry["fingerprint"] = None
        *_, last = reader.convert([*others, scan], tmp_path / "out")
    assert (last.pages, last.resumed, last.error, len(server.asked)) == (1, 0, None, 8)


def test_a_page_outlasts_an_outage_and_is_read_no_warmer(scan, no_waits, caplog):
    def cancelled(handler):
        handler.reply(200, {"choices": [{"message": {}, "stop_reason": "cancelled"}]})

    def steps():
        outage = [lambda handler: handler.fail(502)] * 8 + [lambda handler: handler.fail(503)] * 2
        return in_turn(*outage, cancelled, lambda handler: handler.say("Text"))

    with ScriptedServer(steps()) as server:
        (page,) = Ocr(Client(server.url)).read(scan).pages
        server.script = steps()
        (result,) = Client(server.url, outage_wait=600).run([Item(scan)])
    assert (page.flags, page.tries, result.text, result.tries) == ([], 1, "Text", 1)
    assert [each.body["temperature"] for each in server.asked] == [0] * 24
    assert "HTTP 502: scripted 502; trying again in 0.5 s" in caplog.text


def test_an_items_wait_for_an_outage_is_bounded(scan, no_waits):
    with ScriptedServer(lambda handler: handler.fail(502)) as server:
        (result,) = Client(server.url, outage_wait=3).run([Item(scan)])
    # Waits of 0.5, 1 and 2 seconds, and then the item's own four tries.
    assert (result.error.status, result.tries, len(server.asked)) == (502, 4, 7)


@pytest.mark.parametrize(("failures", "failed_rows"), [(4, 0), (5, 2)])
def test_a_download_is_tried_again(
    session, tiny, files, no_waits, monkeypatch, failures, failed_rows
):
    faults, load = [DownloadError("the hub is away")] * failures, Catalog.load

    async def flaky_load(*arguments, **options):
        if faults:
            raise faults.pop()
        await load(*arguments, **options)

    monkeypatch.setattr(Catalog, "load", flaky_load)
    session.text(tiny)
    assert (session.batch(*files).failed, faults) == (failed_rows, [])


def test_a_forced_unload_costs_no_row(session, tiny, files, caplog):
    source, output = files
    name = session.text(tiny).name
    write_rows(source, [endless_row("a")])

    def running_job():
        return next((job for job in session.jobs() if job.state == "decode"), None)

    with ThreadPoolExecutor() as threads:
        run = threads.submit(session.batch, source, output)
        eventually(running_job, 120)
        supervisor_of(session).unload(name, force=True)
        again = eventually(lambda: run.done() or running_job(), 120)
        assert not run.done()
        session.cancel(again.id)  # That is meant for the row, and so ends it.
        assert run.result().failed == 1
    assert "trying again in 1 s" in caplog.text
