"""Stored responses: going on from them, reading and deleting them, and their folder."""

import json
import os
import random
import shutil
import stat
import time
import zipfile

import openai
import pytest

from inferry.core.limits import Limits
from inferry.protocols.reply_store import ReplyStore, key_of
from tests.support import HELLO, eventually, specification
from tests.support.scripted_model import call, serve_scripted, think

RESPONSES = "/v1/responses"
TOOLS = [{"type": "function", "name": "lamp", "parameters": {"type": "object"}}]


def error_of(response):
    return response.status_code, response.json()["error"]["code"]


def test_an_id_and_references_give_the_whole_conversations_prompt(agent):
    server, model = agent
    create = server.openai.responses.create
    model.will_say(think("Dark.") + "On it." + call("lamp"), "Lit.")
    first = create(model="scripted", input="Hello there", instructions="Only once.", tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "ok"}
    options = {"model": "scripted", "tools": TOOLS}

    whole = create(input=[*HELLO, *first.output, result], store=False, **options)
    second = create(previous_response_id=first.id, input=[result], **options)
    (question,) = server.openai.responses.input_items.list(first.id)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    create(input=[{"id": question.id}, *references, result], **options)
    _, expected, *others = model.prompts
    assert others == [expected, expected]
    assert "Dark." in expected.text
    assert (second.previous_response_id, second.store, whole.store) == (first.id, True, False)

    server.openai.responses.delete(first.id)  # The second has its own copy.
    create(previous_response_id=second.id, input="Thanks", **options)
    assert all(words in model.prompts[-1].text for words in ("On it.", "Lit.", "Thanks"))
    for gone in (first.id, whole.id):
        refused = server.post(RESPONSES, previous_response_id=gone, input="Hi")
        assert error_of(refused) == (400, "previous_response_not_found")
        for method, tail in (("GET", ""), ("GET", "/input_items"), ("DELETE", "")):
            missing = server.http.request(method, f"{RESPONSES}/{gone}{tail}")
            assert error_of(missing) == (404, "response_not_found")
    assert error_of(server.post(RESPONSES, input=references)) == (400, "item_not_found")


def test_a_stored_response_is_read_back_and_its_items_come_in_pages(agent):
    server, model = agent
    model.will_say("Hi.")
    turns = [{"role": ("user", "assistant")[n % 2], "content": str(n)} for n in range(25)]
    response = server.events(RESPONSES, input=turns, metadata={"a": "b"})[-1]["response"]
    path = f"{RESPONSES}/{response['id']}"
    assert server.get(path) == response
    specification.validate(server.get(f"{path}/input_items"), "ResponseItemList")
    listed = server.openai.responses.input_items.list
    for options, numbers in (({}, range(24, -1, -1)), ({"order": "asc", "limit": 7}, range(25))):
        assert [int(item.content[0].text) for item in listed(response["id"], **options)] == [
            *numbers
        ]
    for name, value in (("limit", 0), ("order", "up"), ("after", "msg_1")):
        with pytest.raises(openai.BadRequestError, match=name):
            listed(response["id"], **{name: value})


def test_a_repeated_request_id_replaces_no_response(agent):
    server, model = agent
    model.will_say("One.", "Two.")
    headers = {"X-Request-Id": "../a/b"}
    first, second = (
        server.http.post(RESPONSES, json={"input": "Hi"}, headers=headers).json() for _ in range(2)
    )
    assert first["id"] == "../a/b" != second["id"]
    for reply, text in ((first, "One."), (second, "Two.")):
        assert server.openai.responses.retrieve(reply["id"]).output_text == text


def test_references_cannot_multiply_a_body_past_its_limit(agent):
    server, model = agent
    model.will_say("Hi.")
    unseen = {"type": "reasoning", "encrypted_content": "a" * 2**15}
    first = server.post(RESPONSES, input=[unseen, *HELLO]).json()
    item = server.get(f"{RESPONSES}/{first['id']}/input_items")["data"][-1]
    refused = server.post(RESPONSES, input=[{"id": item["id"]}] * 100)
    assert error_of(refused) == (400, "limit_exceeded")
    eventually(lambda: server.get("/v1/system")["budget"]["request_bytes"] == 0)


def test_responses_outlive_a_restart_and_a_failing_disk_fails_none(tmp_path):
    folder = tmp_path / "state" / "responses"
    flags = ["--state-dir", folder.parent]
    never = ["--idle-trim", "never", "--idle-unload", "never"]
    with serve_scripted(tmp_path, *flags, *never) as (server, model):
        first = server.post(RESPONSES, input="Remember me").json()
        assert server.worker()["expires_at"] is None
    (file,) = folder.iterdir()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder.parent, folder, file)]
    assert modes == [0o700, 0o700, 0o600]

    with serve_scripted(tmp_path, *flags, "--no-store-responses") as (server, model):
        assert server.post(RESPONSES, input="Hi").json()["store"] is False
        for fields in ({"store": True}, {"previous_response_id": first["id"]}):
            assert "--no-store-responses" in server.post(RESPONSES, input="Hi", **fields).text
        assert list(folder.iterdir()) == [file]

    with serve_scripted(tmp_path, *flags) as (server, model):
        assert server.get(f"{RESPONSES}/{first['id']}") == first
        server.post(RESPONSES, previous_response_id=first["id"], input="Well?").raise_for_status()
        assert "Remember me" in model.prompts[0].text

        file.write_bytes(file.read_bytes()[:-30])
        assert server.http.get(f"{RESPONSES}/{first['id']}").status_code == 404
        shutil.rmtree(folder)
        folder.write_text("Nothing can be written here.")
        last = server.events(RESPONSES, input="Hi", store=True)[-1]["response"]
        assert (last["status"], last["store"]) == ("completed", False)
        assert "cannot store a response" in server.log


def read(store, name):
    return store.read(key_of(name), "a", lambda size: None)


def test_a_full_store_drops_its_oldest(tmp_path):
    store = ReplyStore(tmp_path, Limits(stored_response_bytes=8 * 4096))
    (tmp_path / "notes.txt").write_text("Not ours.")
    for number in range(30):
        key = key_of(str(number))
        assert store.save(key, {"a": b"1"})
        os.utime(tmp_path / f"{key}.zip", (0, time.time() - 100 + number))
        assert len(list(tmp_path.glob("*.zip"))) <= 8
    kept = [number for number in range(30) if read(store, str(number))]
    assert kept == list(range(30 - len(kept), 30))
    assert len(kept) >= 7
    assert not store.save(key_of("huge"), {"a": random.Random(0).randbytes(9 * 4096)})
    assert read(store, "29")
    assert (tmp_path / "notes.txt").exists()


def test_an_expired_reply_is_unreadable_and_is_deleted_unasked(tmp_path):
    ReplyStore(tmp_path, Limits()).save(key_of("old"), {"a": b"1"})
    (file,) = tmp_path.iterdir()
    os.utime(file, (0, time.time() - 2))
    store = ReplyStore(tmp_path, Limits(stored_response_seconds=1))
    assert read(store, "old") is None
    store.watch()
    eventually(lambda: not file.exists())
    assert store.save(key_of("new"), {"a": b"1"})
    eventually(lambda: not list(tmp_path.iterdir()))


def test_damage_never_gives_other_content(tmp_path):
    store = ReplyStore(tmp_path, Limits())
    content = json.dumps(list(range(40))).encode()
    store.save(key_of("x"), {"a": content})
    (file,) = tmp_path.iterdir()
    sound = file.read_bytes()
    for position in range(len(sound)):
        for flip in (0x01, 0x06):
            damaged = bytearray(sound)
            damaged[position] ^= flip
            file.write_bytes(damaged)
            assert read(store, "x") in (None, content)
        file.write_bytes(sound[:position])
        assert read(store, "x") is None


def test_version_1_is_read_and_another_is_not(tmp_path):
    for version, expected in ((1, b"[]"), (2, None)):
        with zipfile.ZipFile(tmp_path / f"{key_of('x')}.zip", "w") as archive:
            archive.comment = b"inferry reply %d" % version
            archive.writestr("a.json", "[]")
        assert read(ReplyStore(tmp_path, Limits()), "x") == expected
