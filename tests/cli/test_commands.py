import json
import shutil

import pytest

from tests.support import PROSE, SMOL, cli_reference, encoders
from tests.support.server import inferry


def report(*arguments, **options):
    done = inferry(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_run_streams_the_answer_to_stdout_and_reads_a_pipe(tiny, session):
    expected = session.text(tiny).generate("Grüße\naus Köln", max_tokens=9).text + "\n"
    done = inferry("run", "-m", tiny, "--max-tokens", 9, "Grüße\naus", "Köln")
    assert (done.returncode, done.stdout) == (0, expected)
    assert "native backend" in done.stderr
    assert "9 new" in done.stderr
    piped = "Grüße\r\naus Köln\r\n".encode("utf-16")
    assert inferry("run", "-m", tiny, "--max-tokens", 9, stdin=piped).stdout == expected
    assert (
        "input is not read"
        in inferry("run", "-m", tiny, "--max-tokens", 1, "Hi", stdin=piped).stderr
    )
    joined = report("run", "-m", tiny, "--raw", "--max-tokens", 9, "Sum up:", "-", stdin=b"text\n")
    assert (
        joined["tokens"]
        == session.text(tiny).generate("Sum up:\n\ntext\n", raw=True, max_tokens=9).tokens
    )


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["run", "-m", "./absent", "Hi"], 1, "there is no folder"),
        (["run", "-m", "not a name", "Hi"], 1, "neither a folder nor a hub name"),
        (["run", "-m", ".", "Hi"], 1, "has no config.json"),
        (["run", "--temperature", "nan", "Hi"], 2, "temperature"),
        (["run", "--quant", "q3", "Hi"], 2, "q8, q4, q16, f16, f32"),
        (["run"], 2, "empty"),
        (["serve", "--limit", "speed=3"], 2, "body_bytes"),
        (["serve", "-m", "chat=./absent"], 1, "there is no folder"),
        (["perplexity", "absent.txt"], 1, "absent.txt"),
        (["rm", "owner/absent"], 1, "nothing is stored"),
    ],
)
def test_a_mistake_gives_one_line(tmp_path, arguments, status, words):
    done = inferry(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1), done.stderr
    assert words in done.stderr


@pytest.mark.parametrize("name", ["owner/model", "owner/model-GGUF:Q4_K_M", "models/a/b.GGUF"])
def test_run_says_when_its_prompt_looks_like_a_model(name):
    refused = inferry("run", name, "--raw", "--system", "")  # Before any download.
    assert "put -m before" in refused.stderr


def test_notes_about_an_encoder_are_true(tmp_path):
    folder = encoders.save(tmp_path / "bert", "bert")
    (rows := tmp_path / "rows.jsonl").write_text('{"input": "a"}')
    notes = inferry("pipe", "feature-extraction", "-m", folder, "-i", rows).stderr
    assert "feature-extraction: " not in notes  # No share of a file that one read took.
    assert "1 row in" in notes
    notes = inferry("run", "-m", folder, "Hi").stderr
    assert "cannot do text generation" in notes
    assert "continues the prompt" not in notes


def test_pull_ls_and_rm_leave_a_users_folder_alone(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("INFERRY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--owner--model"
    shutil.copytree(tiny, repository / "snapshots" / "abc")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    (pulled,) = report("pull", tiny, "--quant", "q4")
    folder, downloaded = report("ls")
    assert (folder["model"], folder["packed_bytes"]) == (str(tiny), {"q4": pulled["packed_bytes"]})
    assert (downloaded["model"], downloaded["revision"]) == ("owner/model", "abc")
    assert len(report("rm", tiny, "owner/model")) == 2
    assert report("ls") == []
    assert (tiny / "model.safetensors").exists()
    assert not repository.exists()


def test_doctor_bench_and_perplexity(tiny, tmp_path, session):
    assert report("doctor")["instruction_set"] == session.text(tiny).load().instruction_set
    bench = report("bench", "-m", tiny, "--prefill", 40, "--decode", 8, "--streams", 2, "--runs", 2)
    assert (
        bench["prefill"]["tokens"],
        bench["decode"]["tokens"],
        len(bench["decode"]["runs"]),
    ) == (40, 16, 2)
    limits = {each["op"]: each["limit"] for each in bench["prefill"]["ops"]}
    assert limits["output head"] in ("memory", "arithmetic")
    assert limits["Python and sampling"] is None
    (tmp_path / "text").write_bytes(PROSE[:3000].replace("\n", "\r\n").encode("utf-8-sig"))
    found = report("perplexity", "-m", tiny, "--window", 64, tmp_path / "text")
    assert found["perplexity"] == session.text(tiny).perplexity(PROSE[:3000], 64).perplexity


def test_the_reference_page_is_current():
    assert cli_reference.PAGE.read_text() == cli_reference.render(), "run `make docs`"


@pytest.mark.slow
def test_a_first_run_downloads_with_progress(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    done = inferry("run", "-m", SMOL, "What is the capital of France?")
    assert "Paris" in done.stdout
    assert "Downloading model.safetensors" in done.stderr
    assert "Packing weights" in done.stderr
