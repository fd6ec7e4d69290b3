"""The second promise: what a release stored opens whole, and its unfinished work resumes."""

import contextlib
import json
import shutil
import subprocess
import tomllib

import msgspec
import pytest
from PIL import Image

import inferry
from inferry.batch import Profile
from inferry.ocr import Document
from tests.promises import scenarios
from tests.promises.command_surface import COMMAND
from tests.promises.scenarios import ANSWER, PAGE_WIDTHS
from tests.support import HELLO, eventually
from tests.support import server as servers
from tests.support.rows import records
from tests.support.scripted import ScriptedServer

FINISHED_ROWS = ("plain", 2, "schema")
TOKENS_OF_UNFINISHED_ROWS = {"long": 1500, "longer": 1600}


@pytest.fixture(scope="module")
def hub_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("hub")
    scenarios.save_twins(home)
    return home


@pytest.fixture
def folder(release, hub_home, tmp_path, monkeypatch):
    """A copy of the release's files. Processes that a test starts find the twins by name."""
    for name, value in scenarios.hub_variables(hub_home).items():
        monkeypatch.setenv(name, value)
    return shutil.copytree(release, tmp_path / "stored")


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def run(*arguments, status=0):
    done = servers.inferry(*arguments, "--json", command=COMMAND)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def as_json(record):
    return json.loads(msgspec.json.encode(record))


def known_part(current, stored):
    """`current` without the fields that were added since `stored` was written."""
    if isinstance(current, dict) and isinstance(stored, dict):
        return {key: known_part(current[key], stored[key]) for key in stored if key in current}
    if isinstance(current, list) and isinstance(stored, list) and len(current) == len(stored):
        return list(map(known_part, current, stored))
    return current


def assert_keeps(current, stored):
    assert known_part(current, stored) == stored


@contextlib.contextmanager
def serve_with(log_path, *arguments, key=None):
    """Unlike `serve`, it gives no flag for the state folder or the key."""
    with log_path.open("w") as log:
        process = subprocess.Popen([*COMMAND, "serve", "--port", "0", *arguments], stderr=log)
    try:
        server = servers.Server(process, log_path, key)
        with server.http, server.openai:
            yield server
    finally:
        process.kill()
        process.wait()


def test_inferry_toml(folder):
    config = tomllib.loads((folder / "inferry.toml").read_text("utf-8"))
    key, chat = config["server"]["api_key"], config["models"]["chat"]
    with serve_with(folder / "log", "--config", folder / "inferry.toml", key=key) as server:
        system = server.get("/v1/system")
        assert_keeps(system["limits"], config["limits"])
        assert system["budget"]["total_bytes"] == 2 * 2**30
        sources = {model["model"]: model["source"] for model in system["models"]}
        art = str(folder.resolve())
        assert sources == {"chat": "twins/text", "twins/encoder": "twins/encoder", "art": art}

        def status_with(**headers):
            return server.http.get("/v1/jobs", headers=headers).status_code

        assert status_with(Host="inferry.test", Origin="https://app.test") == 200
        assert status_with(Host="other.test") == status_with(Origin="https://other.test") == 403
        assert status_with(Authorization="Bearer wrong") == 401

        reply = server.openai.chat.completions.create(model="chat", messages=HELLO)
        assert reply.choices[0].message.content == ANSWER.removesuffix(chat["defaults"]["stop"][0])
        model = server.get("/v1/models/chat")
        assert (model["quantization"], model["max_model_len"]) == (chat["quant"], chat["context"])
        assert_keeps(model["defaults"], chat["defaults"])
        assert server.worker()["threads"] == chat["threads"]
        stored_files = read_json(folder / "state-listing.json")["files"]
        assert_keeps(server.get(f"/v1/files/{stored_files[0]['id']}"), stored_files[0])


def test_an_ocr_profile(release):
    stored = tomllib.loads((release / "profile.toml").read_text("utf-8"))
    del stored["version"]
    extended = Profile.load(stored.pop("extends"))
    profile = Profile.load(release / "profile.toml")
    assert_keeps(as_json(profile), stored)
    assert profile.prompt("title") == "Überschrift, auf 100 Punkte genau?"
    assert profile.prompts["table"] == extended.prompts["table"]


def test_ocr_json(release):
    path = release / "ocr-remote" / "scan.json"
    document = msgspec.json.decode(path.read_bytes(), type=Document)
    assert_keeps(as_json(document), read_json(path))
    heading, item, code, table = document.pages[0].blocks
    assert (heading.text, heading.level, heading.box) == ("Width 20", 2, (0, 0, 20, 2))
    assert (item.text, item.number, code.language) == ("Größe", 1, "python")
    assert table.table.rows == [["Both", ""], ["a", "b"]]
    assert table.table.merges[0].columns == 2
    # The release wrote its table as if no cell were merged.
    before_table, _ = path.with_suffix(".md").read_text("utf-8").split("| Both |")
    assert document.markdown == before_table + (
        '<table>\n<tr><th colspan="2">Both</th></tr>\n<tr><td>a</td><td>b</td></tr>\n</table>\n'
    )


def assert_ocr_resumed(outcomes, output, stored_output):
    """The release had finished two of the four pages."""
    (outcome,) = outcomes
    assert (outcome["pages"], outcome["resumed"], outcome["error"]) == (4, 2, None)
    # Outputs that were not known for our own would be backed up, or get another name.
    assert {path.name for path in output.glob("scan*")} == {"scan.json", "scan.md"}
    journal = (stored_output / ".inferry" / "scan.jsonl").read_bytes().splitlines()
    stored_pages = [entry["page"] for entry in map(json.loads, journal) if "page" in entry]
    stored_pages.sort(key=lambda page: page["number"])
    pages = read_json(output / "scan.json")["pages"]
    assert_keeps(pages[:2], stored_pages)
    assert [page["width"] for page in pages] == list(PAGE_WIDTHS)
    return pages


def test_a_killed_ocr_run_on_a_server(release, folder):
    with ScriptedServer(scenarios.read_page) as server:
        outcomes = run(*scenarios.remote_ocr(folder, server))
    assert sorted(asked.image.width for asked in server.asked) == list(PAGE_WIDTHS[2:])
    pages = assert_ocr_resumed(outcomes, folder / "ocr-remote", release / "ocr-remote")
    headings = [page["blocks"][0]["text"] for page in pages]
    assert headings == [f"Width {width}" for width in PAGE_WIDTHS]


@pytest.mark.parametrize(
    ("command", "output"),
    [(scenarios.local_ocr, "ocr-local"), (scenarios.profile_ocr, "ocr-profile")],
)
def test_a_half_read_document_on_a_local_model(release, folder, command, output):
    pages = assert_ocr_resumed(run(*command(folder)), folder / output, release / output)
    assert [page["tokens"] for page in pages] == [5, 5, 5, 5]


def assert_rows_resumed(data, stored_data):
    """A row that ran again would have a new request id."""
    rows, stored_rows = records(data), records(stored_data)
    assert rows.keys() == {*FINISHED_ROWS, *TOKENS_OF_UNFINISHED_ROWS, "refused"}
    for custom_id in FINISHED_ROWS:
        assert rows[custom_id] == stored_rows[custom_id]
    for custom_id, tokens in TOKENS_OF_UNFINISHED_ROWS.items():
        assert custom_id not in stored_rows
        reply = rows[custom_id]["response"]["body"]
        assert reply["choices"][0]["message"]["content"].startswith(ANSWER)
        assert reply["usage"]["completion_tokens"] == tokens
    assert rows["refused"]["error"]["code"] == stored_rows["refused"]["error"]["code"]


def assert_batch_resumed(summary, output, stored_output):
    assert_keeps(summary, {"rows": 6, "completed": 5, "failed": 1, "resumed": 3, "outdated": 0})
    assert_rows_resumed(output.read_bytes(), stored_output.read_bytes())


def test_a_killed_batch_on_a_local_model(release, folder):
    summary = run(*scenarios.local_batch(folder), status=1)  # One row is refused.
    assert_batch_resumed(summary, folder / "batch-local.jsonl", release / "batch-local.jsonl")


def test_a_killed_batch_resumes_from_python_too(release, folder, session):
    options = tomllib.loads((folder / "batch.toml").read_text("utf-8"))["models"]["chat"]
    session.text(options.pop("source"), name="chat", **options)
    output = folder / "batch-local.jsonl"
    summary = session.batch(folder / "rows.jsonl", output)
    assert_batch_resumed(as_json(summary), output, release / "batch-local.jsonl")


def test_a_killed_batch_on_a_server(release, folder):
    with scenarios.serve_twin(folder) as server:
        summary = run(*scenarios.remote_batch(folder, server), status=1)
    assert_batch_resumed(summary, folder / "batch-remote.jsonl", release / "batch-remote.jsonl")


def test_a_killed_servers_state(release, folder, monkeypatch):
    monkeypatch.setenv("INFERRY_STATE", str(folder / "state"))
    listing, stored_files = read_json(release / "state-listing.json"), release / "state" / "files"
    running, *ended = listing["batches"]
    with serve_with(folder / "log", "--config", folder / "batch.toml") as server:

        def content(file_id):
            return server.http.get(f"/v1/files/{file_id}/content").raise_for_status().content

        eventually(lambda: server.get(f"/v1/batches/{running['id']}")["status"] == "completed", 120)
        resumed, *others = server.get("/v1/batches")["data"]
        assert_keeps(others, ended)
        counts = {"total": 6, "completed": 5, "failed": 1}
        assert_keeps(resumed, running | {"status": "completed", "request_counts": counts})
        rows = content(resumed["output_file_id"]) + content(resumed["error_file_id"])
        assert_rows_resumed(rows, (stored_files / running["id"]).read_bytes())

        errors, output, *older = server.get("/v1/files")["data"]
        assert_keeps(older, listing["files"])
        for file in older:
            assert content(file["id"]) == (stored_files / file["id"]).read_bytes()
        for file in (errors, output):
            assert file["expires_at"] - file["created_at"] == scenarios.OUTPUT_LIFETIME
        statistics = server.get("/v1/system")["models"][0]["statistics"]
        assert statistics["completion_tokens"] == sum(TOKENS_OF_UNFINISHED_ROWS.values())


def test_the_png_chunk(release):
    with Image.open(release / "picture.png") as picture:
        chunk = picture.text["inferry"].encode()
    settings = msgspec.json.decode(chunk, type=inferry.ImageSettings)
    assert_keeps(as_json(settings), json.loads(chunk))
    assert (settings.prompt, settings.seed, settings.steps) == ("a café in 東京", 7, 2)
    assert (settings.width, settings.height) == (32, 16)
    assert (settings.loras, settings.parts) == ([("ink.safetensors", 0.5)], {"vae": "vae"})


def test_no_old_or_unreadable_packed_file_breaks_a_load(folder, monkeypatch):
    """No weights are recorded, so the release's files have zeros in their place."""
    cache = folder / "cache"
    monkeypatch.setenv("INFERRY_CACHE", str(cache))
    for file in read_json(folder / "packed.json"):
        path = cache / file["name"]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file["trailer"].encode("latin-1").rjust(file["bytes"], b"\0"))

    def answer():
        with inferry.Session() as session:
            return session.text("twins/text", quant="f16").generate("Hello", max_tokens=20).text

    assert "twins/text" in [model["model"] for model in run("ls")]
    assert answer() == ANSWER
    for damage in (lambda data: data[: len(data) // 2], lambda data: b"\xff" * len(data)):
        packed = list(cache.rglob("*.packed"))
        assert packed
        for path in packed:
            path.write_bytes(damage(path.read_bytes()))
        assert answer() == ANSWER
