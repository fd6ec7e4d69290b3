"""The chat, on a real pseudo-terminal and with a scripted model."""

import contextlib
import json
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

pytest.importorskip("pty")

from inferry.cli.chat.commands import CommandCompleter
from inferry.cli.chat.history import PrivateHistory
from tests.support import data_uri, noise, saved
from tests.support.scripted_model import ScriptedModel, save_checkpoint, think
from tests.support.terminal import ALT_ENTER, CTRL_C, CTRL_D, UP, Terminal, pasted

ROOT = Path(__file__).parents[2]
CTRL_R = "\x12"
LONG_REPLY = "It goes on and on.\n" * 5000


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("chat"))


class Chat(Terminal):
    def __init__(self, folder, model, *arguments, **options):
        self.script = ScriptedModel(folder)
        self._folder = folder
        command = [sys.executable, "-m", "tests.support.scripted_worker", "run", "-m", model]
        env = {"SCRIPT_FOLDER": folder, "INFERRY_STATE": folder / "state", "PYTHONPATH": ROOT}
        super().__init__([*command, "--threads", 1, *arguments], env=env, cwd=folder, **options)

    def wait_for_prompt(self, after=0):
        self.wait_for(lambda text: text.endswith("\n\n>") and len(text) > after)

    def send(self, keys):
        """Types and presses Enter, and gives what has been shown by the next prompt."""
        start = len(self.screen.text)
        self.type(keys + "\r")
        self.wait_for_prompt(after=start)
        return self.screen.text[start:].removesuffix("\n\n>")

    @property
    def prompt(self):
        return self.script.prompts[-1].text

    def messages(self):
        """The whole conversation, by way of /save."""
        path = self._folder / "messages.json"
        path.unlink(missing_ok=True)
        self.send(f"/save {path.name}")
        return json.loads(path.read_text("utf-8"))["messages"]


@contextlib.contextmanager
def chatting(*arguments, **options):
    with Chat(*arguments, **options) as chat:
        chat.wait_for_prompt()
        yield chat
        chat.type(CTRL_D)
        assert chat.wait_for_exit() == 0
        assert "Traceback" not in chat.screen.text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def shared_chat(folder, checkpoint):
    with chatting(folder, checkpoint, "--no-history") as chat:
        yield chat


@pytest.fixture
def chat(shared_chat):
    shared_chat.script.will_say("Hello!")
    shared_chat.send("/clear")
    shared_chat.send("/system none")
    return shared_chat


def contents(messages):
    return [message["content"] for message in messages]


def test_several_lines_are_one_message(chat):
    assert "\n      return 1\n" in chat.send(pasted("def f():\n\treturn 1\n/exit\n") + "Why?")
    chat.send(f"one{ALT_ENTER}two")
    chat.send('"""\rthree\r\rfour\r"""')
    chat.send("/etc/hosts is a file")
    chat.send(" /clear")
    assert contents(chat.messages()[::2]) == [
        "def f():\n\treturn 1\n/exit\nWhy?",
        "one\ntwo",
        "three\n\nfour",
        "/etc/hosts is a file",
        " /clear",
    ]
    assert "def f():\n\treturn 1\n/exit\nWhy?<|end|>" in chat.prompt


def test_a_search_is_ended_by_ctrl_c_and_taken_by_enter(chat):
    chat.send("Find the needle")
    chat.send("Other")
    for key, line in [(CTRL_C, ">"), ("\r", "> Find the needle")]:
        chat.type(CTRL_R + "needle")
        chat.wait_for(lambda text: text.endswith("I-search backward: needle"))
        chat.type(key)
        chat.wait_for(lambda text, line=line: text.endswith(f"\n\n{line}"))
    chat.send("")
    assert contents(chat.messages()[::2]) == ["Find the needle", "Other", "Find the needle"]


def test_markdown_and_thinking_are_drawn_and_escapes_are_not_obeyed(chat):
    reply = "# Plan\n- **Bold** move\x1b[2J\n- `code`"
    chat.script.will_say(think("Let me see.") + reply)
    rows = chat.send("Go").splitlines()
    assert rows[1:-1] == ["│ Thinking", "│ Let me see.", "", "Plan", "• Bold move�[2J", "• code"]
    assert "prompt tokens" in rows[-1]
    assert chat.screen.look_of("Bold").bold
    assert b"\x1b[2J" not in chat.received
    assert chat.messages()[1] == {
        "role": "assistant",
        "content": reply,
        "reasoning_content": "Let me see.",
    }


def test_ctrl_c_stops_only_the_reply_and_keys_typed_meanwhile_wait(chat):
    chat.script.will_say(LONG_REPLY, "Done.")
    chat.type("Talk\r")
    chat.wait_for(lambda text: text.count("It goes on and on.") > 2)
    assert not chat.echoes
    chat.type(pasted("And\nthen?") + CTRL_C)
    chat.wait_for(lambda text: text.endswith("; stopped\n\n> And\n  then?"))
    assert "Done." in chat.send("")
    chat.type("never mind" + CTRL_C + CTRL_C)
    chat.wait_for(lambda text: text.endswith("press Ctrl-D or type /exit.\n\n>"))
    _, partial, *rest = contents(chat.messages())
    assert LONG_REPLY.startswith(partial)
    assert 30 < len(partial) < len(LONG_REPLY)
    assert rest == ["And\nthen?", "Done."]
    assert partial in chat.prompt


def test_a_crash_keeps_the_reply_so_far(chat):
    chat.script.will_say(LONG_REPLY, "Back.")
    start = len(chat.screen.text)
    chat.type("Talk\r")
    chat.wait_for(lambda text: "on and on." in text[start:])
    (worker,) = psutil.Process(chat.process.pid).children()
    worker.kill()
    chat.wait_for_prompt(after=start)
    assert "SIGKILL" in chat.screen.text[start:]
    assert "Back." in chat.send("Again")
    assert "Talk<|end|>\n<|start|>assistant\nIt goes on and on." in chat.prompt


def test_system_and_clear(chat):
    chat.send('/system """Be\rbrief."""')
    chat.send("first")
    assert "System: Be\nbrief." in chat.send("/system")
    chat.send("/clear")
    chat.send("second")
    assert chat.prompt.startswith(
        "<|start|>system\nBe\nbrief.<|end|>\n<|start|>user\nsecond<|end|>"
    )
    assert "/load FILE" in chat.send("/he\t")


def test_save_and_load(chat, folder, checkpoint):
    chat.script.will_say("**Grüße** aus Köln")
    assert "needs a file" in chat.send("/save")
    chat.send("/system Be brief.")
    chat.send("first")
    chat.send("/save 'my chat.json'")
    chat.send("second")
    expected_prompt = chat.prompt
    file = folder / "my chat.json"
    assert json.loads(file.read_text("utf-8")) == {
        "version": 1,
        "model": str(checkpoint),
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "first"},
            {"role": "assistant", "content": "**Grüße** aus Köln"},
        ],
    }
    chat.send("/clear")
    chat.send("/system none")
    file.write_bytes(file.read_text("utf-8").replace("\n", "\r\n").encode("utf-16"))
    assert chat.send(r"/load my\ chat.json").endswith("> first\nGrüße aus Köln")
    chat.send("second")
    assert chat.prompt == expected_prompt
    assert "Saved 4 messages" in chat.send("/save")

    (precious := folder / "precious.txt").write_text("mine")
    for answer, is_kept in [("n\r", True), (CTRL_D, True), ("y\r", False)]:
        chat.type("/save precious.txt\r")
        chat.wait_for(lambda text: text.endswith("(y/n)"))
        chat.type(answer)
        chat.wait_for_prompt()
        assert (precious.read_text() == "mine") == is_kept


def test_a_failure_loses_nothing(chat, folder):
    chat.send("first")
    image = {"type": "image_url", "image_url": {"url": "precious.png"}}
    files = {
        "newer.json": {"version": 2, "messages": []},
        "other.json": [1],
        "role.json": {"messages": [{"role": "wizard", "content": ""}]},
        "link.json": {"messages": [{"role": "user", "content": [image]}]},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "cut.json").write_text('{"messages": [')
    for keys, words in [
        ("/load newer.json", "has the version 2"),
        ("/load other.json", "no saved conversation"),
        ("/load role.json", "messages[0].role"),
        ("/load link.json", "data URI"),
        ("/load cut.json", "not JSON"),
        ("/load absent.json", "No such file"),
        ("/load", "needs a file"),
        ("/save absent/chat.json", "cannot write"),
        ("/save .", "a folder"),
        ("/model ./absent", "there is no folder"),
        ("/image cut.json", "cannot see images"),
        ("/clear all", "takes nothing"),
        ("/modle", "Did you mean /model?"),
    ]:
        assert words in " ".join(chat.send(keys).split())
    chat.send("second")
    assert contents(chat.messages()) == ["first", "Hello!", "second", "Hello!"]


def test_images_go_with_one_message_and_outlast_a_change_of_model(chat, folder, seeing, checkpoint):
    picture = saved(noise(40, 30))
    (folder / "cat.png").write_bytes(picture)
    (folder / "torn.png").write_bytes(picture[:200])
    chat.send("first")
    chat.send(f"/model {seeing}")
    assert "damaged" in chat.send("/image torn.png")
    chat.send("/image cat.png")
    chat.send("second")
    seen = chat.prompt.count("<image>")
    assert seen
    assert "first" in chat.prompt
    chat.send("third")
    assert chat.prompt.count("<image>") == seen
    assert "cannot see the images" in chat.send(f"/model {checkpoint}")
    chat.send("fourth")
    assert "[An image, which this model cannot see]\nsecond" in chat.prompt
    assert chat.messages()[2]["content"] == [
        {"type": "image_url", "image_url": {"url": data_uri(picture)}},
        {"type": "text", "text": "second"},
    ]


def test_a_full_context_the_last_chats_history_and_a_pipe(tmp_path, checkpoint):
    """One chat serves for all three, since each takes seconds to start."""
    PrivateHistory(tmp_path / "state").store_string("from the\nlast chat")
    reply = "# **A**\r\n\x1b[1m"
    flags = ("--context", 160, "--system", "Be brief.")
    with chatting(tmp_path, checkpoint, *flags, stdout=subprocess.PIPE) as chat:
        chat.script.will_say(think("Hm.") + reply)
        chat.type(UP)
        chat.wait_for(lambda text: text.endswith("> from the\n  last chat"))
        assert "│ Hm." in chat.send("")
        questions = [f"Question {number}" for number in range(6)]
        for question in questions:
            chat.send(question)
        assert "The context is full" in chat.screen.text
        assert "last chat" not in chat.prompt
        assert chat.prompt.startswith("<|start|>system\nBe brief.<|end|>\n<|start|>user\nQuestion")

        assert "maximum context length is 160" in chat.send(pasted("too long " * 100))
        chat.send("Last")
        assert "Question 5" in chat.prompt
        assert contents(chat.messages()[1::2]) == ["from the\nlast chat", *questions, "Last"]
    with chat.process.stdout as pipe:
        assert pipe.read().decode() == f"{reply}\n" * 8
    assert "Question 5" in PrivateHistory(tmp_path / "state").load_history_strings()


def test_a_model_is_completed_with_or_without_its_owner(monkeypatch):
    def completed(typed):
        found = CommandCompleter().get_completions(Document(typed), CompleteEvent())
        return [typed[: len(typed) + each.start_position] + each.text for each in found]

    models = [SimpleNamespace(source=name) for name in ("Owner/Small-1B", "ollama://llama3.2:1b")]
    monkeypatch.setattr("inferry.checkpoints.stores.local_models", lambda: models)
    assert completed("/model own") == completed("/model sm") == ["/model Owner/Small-1B"]
    assert completed("/model llama") == ["/model ollama://llama3.2:1b"]
    assert completed("/model 1b") == []


def test_no_history(chat, folder):
    chat.send("A secret")
    assert not (folder / "state").exists()


def test_history_is_private_and_bounded_and_outlasts_damage(tmp_path, capsys):
    history = PrivateHistory(tmp_path)
    lines = [f"{number} " + "x" * 10**4 for number in range(110)]
    for line in lines:
        history.store_string(line)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes() + b'"cut sho\n\xff\n')
    assert list(history.load_history_strings()) == lines[:-53:-1]
    assert file.stat().st_size <= 2**19
    assert stat.S_IMODE(file.stat().st_mode) == 0o600

    unwritable = PrivateHistory(file)
    unwritable.store_string("one")
    unwritable.store_string("two")
    assert capsys.readouterr().err.count("cannot keep") == 1


def test_one_answer_is_drawn_too_and_ctrl_c_ends_it(tmp_path, checkpoint):
    with Chat(tmp_path, checkpoint, "Talk") as run:
        run.script.will_say("- **One**\n" + LONG_REPLY)
        run.wait_for(lambda text: "• One\nIt goes on" in text)
        run.type(CTRL_C)
        assert run.wait_for_exit() == 130
    assert run.screen.text.endswith("; stopped")
    assert not run.screen.cursor.hidden


def test_help_does_not_import_the_chat():
    code = "import sys, inferry.cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"prompt_toolkit", "pydantic", "markdown_it", "inferry.cli.chat"} & set(modules)
