"""`inferry batch` and `Session.batch`, on real workers."""

import codecs
import json
import os
import random
import subprocess

import pytest

import inferry
from inferry.batch_files.records import route_of
from tests.support import HELLO, encoders, eventually
from tests.support.rows import as_jsonl, endless_row, records, row, texts, write_rows
from tests.support.server import INFERRY, serve
from tests.support.server import inferry as command

# Loaded by every Python that starts with it on its path. One prompt then kills its worker.
POISON = """
import os, sys
if "inferry.service.worker" in sys.orig_argv:
    from inferry.engine.engine import Engine
    forward = Engine._forward
    def poisoned(self, chunks):
        if any(each.tokens[:3] == [13, 13, 13] for each in chunks):
            os.kill(os.getpid(), 9)
        forward(self, chunks)
    Engine._forward = poisoned
"""


@pytest.fixture(scope="module")
def local(shared_session, tiny):
    shared_session.text(tiny, name="tiny")
    return shared_session


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def test_ten_thousand_rows_killed_three_times_give_each_id_once(tiny, local, files):
    source, output = files
    write_rows(source, map(row, range(10_000)))
    arguments = ["batch", source, "-o", output, "-m", tiny, "--json"]
    for point in sorted(random.Random(0).sample(range(1, 8000), 3)):
        before = output.read_bytes().rpartition(b"\n")[0] if output.exists() else b""
        with subprocess.Popen([*INFERRY, *arguments], stderr=subprocess.DEVNULL) as run:
            eventually(lambda point=point: lines_in(output) >= point, 120)
            run.kill()
        assert output.read_bytes().startswith(before)
    kept = lines_in(output)
    summary = json.loads(command(*arguments).stdout)
    assert (summary["completed"], summary["failed"], summary["resumed"]) == (10_000, 0, kept)
    assert kept < 10_000
    found = texts(output.read_bytes())
    assert set(found) == set(map(str, range(10_000)))
    some = range(0, 10_000, 97)
    alone = local.text(tiny, name="tiny").generate(
        [f"Row {n}" for n in some], raw=True, max_tokens=2, temperature=0
    )
    assert [found[str(n)] for n in some] == [each.text for each in alone]


def test_a_run_resumes_by_id_and_request_past_a_torn_line(local, files):
    source, output = files
    local.batch(write_rows(source, map(row, "abcde")), output)
    first = records(output.read_bytes())
    kept = [json.dumps(first[each], separators=(",", ":")) for each in "abcde"]
    output.write_text("\n".join(kept)[:-20])
    summary = local.batch(
        write_rows(source, [row("new"), row("a"), row("b", "Changed"), row("d"), row("e")]), output
    )
    assert summary == inferry.BatchSummary(rows=5, completed=5, resumed=2, outdated=1)
    second = records(output.read_bytes())
    assert set(second) == {"new", *"abcde"}
    assert [each for each in "abcde" if second[each] == first[each]] == ["a", "c", "d"]
    assert records(output.with_suffix(".jsonl.old").read_bytes()) == {"b": first["b"]}


def test_only_a_change_that_shapes_a_reply_runs_a_row_again(local, tiny, files):
    def ordered(*names):
        fields = {name: {"const": 1} for name in names}
        return row("a", guided_json={"properties": fields, "required": ["x", "y"]})

    source, output = files
    others = [row("b", model=str(tiny)), row("c", temperature=-1)]
    local.batch(write_rows(source, [ordered("x", "y"), *others]), output)
    assert local.batch(write_rows(source, [ordered("x", "y")]), output).resumed == 1
    assert local.batch(write_rows(source, [ordered("y", "x")]), output).outdated == 1
    assert set(records(output.read_bytes())) == set("abc")


def test_replies_that_do_not_fit_the_budget_together_take_turns(tiny, files):
    source, output = files
    write_rows(source, [row(n, max_tokens=100, logprobs=20, ignore_eos=True) for n in range(100)])
    with inferry.Session(memory="240MB") as session:
        model = session.text(tiny, context=128)
        assert session.batch(source, output).completed == 100
        assert 0 < model.statistics().failed_jobs < 200


def test_no_row_is_recorded_after_one_could_not_be(local, files):
    def fails_at_the_third(summary):
        if summary.completed + summary.failed == 3:
            raise OSError("the disk is full")

    source, output = files
    # A row with a wrong method ends without waiting, so many are ready to write at once.
    write_rows(source, [row("good"), *(row(n) | {"method": "GET"} for n in range(50))])
    with pytest.raises(OSError, match="disk is full"):
        local.batch(source, output, on_progress=fails_at_the_third)
    assert lines_in(output) == 3


def test_another_model_or_precision_does_not_resume(tiny, files):
    source, output = files
    write_rows(source, [row("a")])
    for flags, resumed in (([], 0), (["--threads", 1], 1), (["--quant", "f32"], 0)):
        done = command("batch", source, "-o", output, "-m", tiny, "--json", *flags)
        assert json.loads(done.stdout)["resumed"] == resumed


def test_every_spelling_of_a_route_is_one_route():
    assert {route_of(url) for url in ("/v1/rerank", "/rerank", "/v2/rerank/")} == {"/v1/rerank"}


def test_a_version_1_record_still_counts_as_done(files):
    source, output = files
    record = (
        b'{"id":"batch_req_v1_41356fec7d3be267fcfe554fecd2ce77",'
        b'"custom_id":"a","response":{},"error":null}\n'
    )
    output.write_bytes(record)
    with inferry.Session() as session:
        summary = session.batch(write_rows(source, [row("a", model="owner/model")]), output)
    assert (summary.resumed, output.read_bytes()) == (1, record)


SAVED = {
    "a mark and CRLF": lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"),
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "blank lines and no last break": lambda data: b"\n" + data.replace(b"\n", b"\n \n").rstrip(),
    "3.0 for 3": lambda data: data.replace(b'"max_tokens": 2', b'"max_tokens": 2.0'),
    "sorted and escaped": lambda data: "".join(
        json.dumps(json.loads(line), sort_keys=True) + "\n" for line in data.splitlines()
    ).encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_files_are_read_however_they_were_saved(local, files, how):
    source, output = files
    rows = [row("a\u2028b", "é\u2029\x85"), row("2")]
    local.batch(write_rows(source, rows), output)
    clean = output.read_bytes()
    assert set(records(clean)) == {"a\u2028b", "2"}
    source.write_bytes(SAVED[how](as_jsonl([*rows, row("3")])))
    output.write_bytes(SAVED[how](clean))
    assert local.batch(source, output) == inferry.BatchSummary(rows=3, completed=3, resumed=2)
    assert records(output.read_bytes()).items() > records(clean).items()


@pytest.mark.parametrize(
    ("bad", "status", "cause"),
    [
        (b"{oops", 400, "line 5 is not JSON"),
        (b"[1]", 400, "custom_id"),
        (b'{"custom_id": "x"}', 400, "`body`"),
        (b'{"custom_id": "x", "body": ' + b"[" * 99 + b"]" * 99 + b"}", 400, "json_depth"),
        (row("x", url="/v1/models/unload"), 400, "url must be one of"),
        (row("x") | {"method": "GET"}, 400, "method"),
        (row("x", stream=True), 400, "stream"),
        (row("x", temperature="hot"), 400, "temperature"),
        (row("x", [1] * 70_000), 400, "context"),
        (row("x", model="./nowhere"), 404, "-m ./nowhere=SOURCE"),
        (row("x", model=["tiny"]), 400, "model"),
        (row("x", url="/v1/responses", input=HELLO * 9000), 400, "input has 9,000"),
    ],
    ids=range(12),
)
def test_one_bad_row_among_ten_costs_no_other(local, files, bad, status, cause):
    source, output = files
    line = bad + b"\n" if isinstance(bad, bytes) else as_jsonl([bad])
    source.write_bytes(as_jsonl(map(row, range(4))) + line + as_jsonl(map(row, range(4, 9))))
    for resumed in (0, 9):
        summary = local.batch(source, output)
        assert (summary.completed, summary.failed, summary.resumed) == (9, 1, resumed)
        (failed,) = (each for each in records(output.read_bytes()).values() if each["error"])
        assert (failed["response"]["status_code"], failed["error"]["line"]) == (status, 5)
        assert cause in failed["error"]["message"]


@pytest.mark.parametrize("remote", [False, True])
def test_a_row_that_kills_its_worker_fails_alone(tiny, files, tmp_path, remote):
    source, output = files
    (tmp_path / "sitecustomize.py").write_text(POISON)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    write_rows(source, [row(n, [13] * 3 if n == 4 else None) for n in range(10)])
    if remote:
        with serve("-m", tiny, env=env) as server:
            done = command("batch", source, "-o", output, "--url", server.url)
    else:
        done = command("batch", source, "-o", output, "-m", tiny, env=env)
    assert done.returncode == 1
    errors = {key: each["error"] for key, each in records(output.read_bytes()).items()}
    assert "SIGKILL" in errors.pop("4")["message"]
    assert list(errors.values()) == [None] * 9


def test_a_worker_that_dies_in_every_load_is_not_started_for_every_row(tiny, files, tmp_path):
    source, output = files
    dying = 'import os, sys\nif "inferry.service.worker" in sys.orig_argv: os._exit(7)'
    (tmp_path / "sitecustomize.py").write_text(dying)
    write_rows(source, map(row, range(200)))
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = command("batch", source, "-o", output, "-m", tiny, "--json", env=env, timeout=120)
    assert json.loads(done.stdout)["failed"] == 200
    assert done.stderr.count("exited with status 7") == 3


def test_refusals_name_their_cause_and_leave_the_files(local, files, tmp_path):
    source, output = files
    data = as_jsonl([row("a"), row("b"), row("a")])
    source.write_bytes(data)
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(inferry.InvalidRequestError, match="same file as the input"):
        local.batch(source, tmp_path / "link")
    with pytest.raises(inferry.InvalidRequestError, match=r"lines 1 and 3 .* same custom_id, 'a'"):
        local.batch(source, output)
    assert source.read_bytes() == data
    for text, cause in (("\n", "has no rows"), ("id,prompt\n1,Hi\n", "line 1 is not JSON")):
        source.write_text(text)
        with pytest.raises(inferry.InvalidRequestError, match=cause):
            local.batch(source, output)
    assert not output.exists()
    write_rows(source, [row("a")])
    for text, cause in (
        ("My notes", "no record of a batch"),
        ('{"id":"batch_req_v3_a"}', "version 3"),
    ):
        output.write_text(text)
        with pytest.raises(inferry.InvalidRequestError, match=cause):
            local.batch(source, output)
        assert output.read_text() == text


def test_two_runs_cannot_share_an_output(tiny, local, files):
    source, output = files
    write_rows(source, [row("a"), endless_row("b")])
    arguments = [*INFERRY, "batch", source, "-o", output, "-m", tiny]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as run:
        try:
            eventually(lambda: lines_in(output), 120)
            with pytest.raises(inferry.BusyError, match="another run"):
                local.batch(source, output)
        finally:
            run.kill()


def test_every_route_answers_as_the_server_does(tiny, files, tmp_path):
    source, output = files
    models = ["-m", f"tiny={tiny}", "-m", f"bert={encoders.save(tmp_path / 'bert', 'bert')}"]
    rows = [
        row("chat", url="/v1/chat/completions", messages=HELLO, max_tokens=4, seed=1, n=2),
        row("completion", model="tiny", logprobs=2),
        row("embedding", url="/v1/embeddings", input=["a b", "c"]),
        row("pipeline", url="/v1/pipelines/feature-extraction", model="bert", inputs=["a"]),
    ]
    write_rows(source, rows)

    def outcome(body):
        return [body.get(key) for key in ("model", "choices", "data", "outputs")]

    with serve(*models, key="secret") as server:
        expected = {
            each["custom_id"]: outcome(server.post(each["url"], **each["body"]).json())
            for each in rows
        }
        refused = command("batch", source, "-o", output, "--url", server.url)
        assert (refused.returncode, output.read_bytes()) == (1, b"")
        assert "API key" in refused.stderr
        for flags in (models, ["--url", server.url, "--api-key", "secret"]):
            assert command("batch", source, "-o", output, *flags).returncode == 0
            found = records(output.read_bytes())
            assert {
                key: outcome(each["response"]["body"]) for key, each in found.items()
            } == expected
            assert all(each["id"].startswith("batch_req_v2_") for each in found.values())
            output.unlink()
    gone = command("batch", source, "-o", output, "--url", server.url)
    assert (gone.returncode, output.read_bytes()) == (1, b"")
    assert "cannot reach" in gone.stderr


def test_a_server_that_is_full_or_restarts_costs_no_row(tiny, files):
    source, output = files
    write_rows(source, map(row, range(300)))
    with serve("-m", tiny, "--limit", "queued_jobs=2") as first:
        arguments = [*INFERRY, "batch", source, "-o", output, "--url", first.url]
        run = subprocess.Popen(arguments, stderr=subprocess.DEVNULL)
        eventually(lambda: lines_in(output), 120)
        assert " 429 " in first.log
    with run, serve("-m", tiny, "--port", first.port):
        assert run.wait(120) == 0
    assert len(texts(output.read_bytes())) == 300
