"""/v1/files and /v1/batches, through OpenAI's SDK."""

import contextlib
import random
import shutil
import sqlite3
import sys

import openai
import psutil
import pytest

from tests.support import ENDLESS, eventually
from tests.support.rows import as_jsonl, change_one_weight, endless_row, records, row, texts
from tests.support.server import serve
from tests.support.specification import validate

COMPLETIONS = "/v1/completions"


def upload(server, data, **more):
    return server.openai.files.create(file=("in.jsonl", data), purpose="batch", **more)


def begin(server, data, window="24h", **more):
    return server.openai.batches.create(
        input_file_id=upload(server, data).id,
        endpoint=COMPLETIONS,
        completion_window=window,
        **more,
    )


def wait(server, batch, condition=lambda batch: batch.status == "completed"):
    return eventually(
        lambda: condition(now := server.openai.batches.retrieve(batch.id)) and now, 120
    )


def content(server, file_id):
    return server.openai.files.content(file_id).content


def test_files_are_stored_listed_and_deleted(server):
    files, data = server.openai.files, bytes(range(256)) * 2000 + b"\r\n--"
    first = files.create(file=('../../é "x".jsonl', data), purpose="batch")
    second, third = upload(server, b""), upload(server, b"3")
    assert (first.bytes, content(server, first.id)) == (len(data), data)
    assert first.filename.startswith("../../é ")
    assert files.retrieve(first.id) == first
    assert list(files.list(limit=1, purpose="batch"))[:3] == [third, second, first]
    assert files.list(order="asc", after=first.id).data == [second, third]
    assert files.delete(first.id).deleted
    with pytest.raises(openai.NotFoundError):
        files.content(first.id)
    with pytest.raises(openai.BadRequestError, match="purpose"):
        files.create(file=b"", purpose="fine-tune")
    short_lived = upload(server, b"", expires_after={"anchor": "created_at", "seconds": 1})
    assert short_lived.expires_at == short_lived.created_at + 1
    eventually(lambda: short_lived not in files.list().data)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"rubbish",
        b"--b\r\n\r\nno end",
        b"--b\r\n\r\n" + b"x" * 70_000,
        b"--b\r\n\r\n\r\n--b--",
    ],
    ids=range(5),
)
def test_a_broken_form_is_a_400(server, body):
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert server.http.post("/v1/files", content=body, headers=headers).status_code == 400


def test_a_batch_gives_results_and_errors_in_two_files(server):
    rows = [
        row("a"),
        row("b", model="nowhere"),
        row("c", url="/v1/embeddings"),
        row("d", model="other/one"),
    ]
    made = begin(server, as_jsonl(rows).decode().encode("utf-16"), metadata={"run": "1"})
    batch = wait(server, made)
    assert batch.request_counts.to_dict() == {"total": 4, "completed": 2, "failed": 2}
    assert (batch.metadata, server.openai.batches.list(limit=1).data) == ({"run": "1"}, [batch])
    assert texts(content(server, batch.output_file_id)) == {
        each: server.complete(**row(each)["body"]).json()["choices"][0]["text"] for each in "ad"
    }
    errors = records(content(server, batch.error_file_id))
    assert {key: each["response"]["status_code"] for key, each in errors.items()} == {
        "b": 404,
        "c": 400,
    }
    with pytest.raises(openai.ConflictError):
        server.openai.batches.cancel(batch.id)


def test_duplicate_ids_fail_a_batch_before_any_row_runs(server):
    batch = wait(
        server, begin(server, as_jsonl([row("a")] * 2)), lambda now: now.status == "failed"
    )
    assert [(each.code, each.line) for each in batch.errors.data] == [("duplicate_custom_id", 2)]
    assert batch.output_file_id is None


def test_replies_follow_the_specification(server):
    good, bad = (begin(server, data) for data in (as_jsonl([row("a")]), b"no"))
    validate(good.to_dict(), "Batch")
    wait(server, bad, lambda now: now.status == "failed")
    output = wait(server, good).output_file_id
    validate(records(content(server, output))["a"]["response"]["body"], "CreateCompletionResponse")
    validate(server.get("/v1/batches"), "ListBatchesResponse")
    for query in ("", "?purpose=vision"):
        validate(server.get(f"/v1/files{query}"), "ListFilesResponse")
    validate(server.get(f"/v1/files/{output}"), "OpenAIFile")
    validate(server.http.delete(f"/v1/files/{output}").json(), "DeleteFileResponse")


def test_interactive_requests_pass_rows_that_fill_the_batch_and_the_cache(tiny):
    with serve("-m", tiny, "--context", 60_100, "--limit", "queued_jobs=100") as server:
        asked = {"prompt": [5] * 300, "temperature": 0}
        expected = server.complete(**asked).json()["choices"]
        batch = begin(server, as_jsonl([row("a"), *map(endless_row, range(200))]))
        eventually(
            lambda: sum(job["state"] == "decode" for job in server.get("/v1/jobs")["data"]) >= 64
        )
        assert server.complete(**asked).json()["choices"] == expected
        with pytest.raises(openai.ConflictError):
            server.openai.files.delete(batch.input_file_id)
        assert server.openai.batches.cancel(batch.id).status == "cancelling"
        batch = wait(server, batch, lambda now: now.status == "cancelled")
        assert (list(texts(content(server, batch.output_file_id))), batch.error_file_id) == (
            ["a"],
            None,
        )
        assert server.get("/v1/jobs")["data"] == []


@pytest.mark.parametrize("flags", [("--max-active-jobs", 2), ("--memory", "400MB")])
def test_interactive_requests_pass_rows_that_hold_every_place_or_the_memory(tiny, flags):
    with serve("-m", f"a={tiny}", "-m", f"b={tiny}", *flags) as server:
        batch = begin(server, as_jsonl(map(endless_row, range(4))))

        def rows_decode():
            return any(job["state"] == "decode" for job in server.get("/v1/jobs")["data"])

        eventually(rows_decode)
        assert server.complete(model="b").status_code == 200
        eventually(rows_decode)
        counts = server.openai.batches.retrieve(batch.id).request_counts
        assert (counts.completed, counts.failed) == (0, 0)


def test_ten_thousand_rows_outlive_three_kills(tiny, tmp_path):
    flags, batch = ("-m", tiny, "--state-dir", tmp_path), None
    for point in sorted(random.Random(1).sample(range(1, 8000), 3)):
        with serve(*flags) as server:
            batch = batch or begin(server, as_jsonl(map(row, range(10_000))))
            seen = wait(
                server, batch, lambda now, point=point: now.request_counts.completed >= point
            )
    assert seen.status == "in_progress"
    with serve(*flags) as server:
        batch = wait(server, batch)
        assert server.worker()["statistics"]["queries"] <= 10_000 - seen.request_counts.completed
        assert set(texts(content(server, batch.output_file_id))) == set(map(str, range(10_000)))
    assert batch.request_counts.to_dict() == {"total": 10_000, "completed": 10_000, "failed": 0}
    assert {path.name for path in (tmp_path / "files").iterdir()} == {
        batch.input_file_id,
        batch.output_file_id,
    }


def test_a_batch_waits_for_its_model_and_its_folder_is_one_servers(tiny, seeing, tmp_path):
    with serve("-m", f"a={tiny}", "--state-dir", tmp_path) as server:
        batch = begin(server, as_jsonl([row("1"), row("2", model="a", **ENDLESS)]))
        wait(server, batch, lambda now: now.request_counts.completed)
        with serve("-m", tiny, "--state-dir", tmp_path) as second:
            assert "--state-dir" in second.http.get("/v1/files").json()["error"]["message"]
        server.process.terminate()
        assert server.process.wait(60) == 0
    with serve("-m", f"a={seeing}", "--state-dir", tmp_path) as server:
        eventually(lambda: f"waits for a server that has {tiny}" in server.log)
        assert server.openai.batches.retrieve(batch.id).status == "in_progress"
        server.openai.batches.cancel(batch.id)
        batch = wait(server, batch, lambda now: now.status == "cancelled")
        assert list(texts(content(server, batch.output_file_id))) == ["1"]


def test_a_batch_expires_and_keeps_what_it_has(server):
    server.complete()  # The model loads outside the window.
    rows = [row("a"), row("b", model="nowhere"), endless_row("c")]
    made = begin(server, as_jsonl(rows) + b"no row", "2s")
    assert made.expires_at == made.created_at + 2
    batch = wait(server, made, lambda now: now.status == "expired")
    validate(batch.to_dict(), "Batch")
    assert batch.expired_at >= batch.expires_at
    assert batch.request_counts.total == 4
    errors = records(content(server, batch.error_file_id))
    done = records(content(server, batch.output_file_id)) if batch.output_file_id else {}
    assert sorted(map(str, [*done, *errors])) == ["None", "a", "b", "c"]
    assert batch.request_counts.failed == len(errors)
    assert (errors["c"]["response"], errors["c"]["error"]["code"]) == (None, "batch_expired")
    assert server.get("/v1/jobs")["data"] == []
    with pytest.raises(openai.BadRequestError, match="completion_window"):
        begin(server, b"", "soon")


def test_a_second_server_takes_over_and_sees_that_the_weights_have_changed(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    flags = ("-m", model, "--state-dir", tmp_path / "state")
    with serve(*flags) as first:
        batch = begin(first, as_jsonl([row("1"), endless_row("2")]))
        wait(first, batch, lambda now: now.request_counts.completed)
        with serve(*flags) as second:
            change_one_weight(model)
            first.process.kill()
            # No route of the batches' is asked, since that alone would open the folder.
            eventually(
                lambda: second.get("/v1/system")["models"][0]["statistics"]["completion_tokens"],
                120,
            )
            wait(second, batch, lambda now: now.request_counts.completed)


def limit_files(server, size):
    """No file of the server's can be written past this size, as on a full disk. None lifts that."""
    limit = psutil.RLIM_INFINITY if size is None else size
    psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_FSIZE, (limit, psutil.RLIM_INFINITY))


@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's files")
def test_a_full_disk_stops_no_deletion_or_cancellation(tiny, tmp_path):
    flags = ("-m", tiny, "--state-dir", tmp_path)
    with serve(*flags) as server:
        ended = wait(server, begin(server, as_jsonl([row("a")])))
        stuck = begin(server, as_jsonl([row("a"), row("b", model="nowhere"), endless_row("c")]))
        wait(server, stuck, lambda now: now.request_counts.completed and now.request_counts.failed)
        limit_files(server, 0)
        with pytest.raises(openai.APIStatusError, match="cannot keep files"):
            upload(server, b"more")
        assert server.http.delete(f"/v1/batches/{stuck.id}").status_code == 409
        assert server.http.delete(f"/v1/batches/{ended.id}").json()["deleted"]
        assert server.openai.files.delete(ended.output_file_id).deleted
        server.openai.batches.cancel(stuck.id)
        stuck = wait(server, stuck, lambda now: now.status == "cancelled")
        kept = content(server, stuck.output_file_id)
        assert set(records(kept)) == {"a", "b"}
        assert server.openai.files.delete(stuck.input_file_id).deleted
        assert server.complete().status_code == 200
    # The database heard of none of that before the kill.
    with serve(*flags) as server:
        stuck = wait(server, stuck, lambda now: now.status == "cancelled")
        both = content(server, stuck.output_file_id) + content(server, stuck.error_file_id)
        assert records(both) == records(kept)
        assert {ended.output_file_id, stuck.input_file_id}.isdisjoint(
            each.id for each in server.openai.files.list()
        )
        limit_files(server, 100_000)  # Rows fill that, and the log and the database do not.
        paused = begin(server, as_jsonl(map(row, range(400))))
        eventually(lambda: "waits for the disk" in server.log, 120)
        limit_files(server, None)
        assert len(texts(content(server, wait(server, paused).output_file_id))) == 400


def test_the_store_has_limits_and_a_version(tiny, tmp_path):
    limits = ("file_bytes=6000", "stored_bytes=10000", "stored_files=4")
    with serve(
        "-m", tiny, "--state-dir", tmp_path, *(f"--limit={each}" for each in limits)
    ) as server:
        with pytest.raises(openai.APIStatusError, match=r"413.*file_bytes"):
            upload(server, bytes(6001))
        kept = upload(server, bytes(6000))
        with pytest.raises(openai.BadRequestError, match="stored_bytes"):
            upload(server, bytes(4001))
        batch = wait(
            server, begin(server, as_jsonl(map(row, range(25)))), lambda now: now.failed_at
        )
        assert "stored_bytes" in batch.errors.data[0].message
        lines = content(server, batch.output_file_id).splitlines(keepends=True)
        sizes = [each.bytes for each in server.openai.files.list()]
        assert sum(sizes) - len(lines[-1]) <= 10_000 < sum(sizes)
        with pytest.raises(openai.BadRequestError, match="stored_bytes"):
            upload(server, b"")
        server.openai.files.delete(kept.id)
        with pytest.raises(openai.BadRequestError, match="stored_files"):
            begin(server, b"")
    assert len(list((tmp_path / "files").iterdir())) == 3
    with contextlib.closing(sqlite3.connect(tmp_path / "state.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
        database.execute("PRAGMA user_version = 3")
    with serve("-m", tiny, "--state-dir", tmp_path) as server:
        assert "version 3" in server.http.get("/v1/batches").json()["error"]["message"]
        assert server.complete().status_code == 200
