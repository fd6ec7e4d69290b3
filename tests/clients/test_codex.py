"""The real Codex program, against a real server with a scripted model."""

import json

import pytest

from tests.support.npm import PACKAGES, run_node
from tests.support.scripted_model import call, serve_scripted, think

CODEX = PACKAGES / "@openai" / "codex" / "bin" / "codex.js"
KEY = "secret"
# After the provider, every line turns off something that would call another host.
CONFIG = """
model = "{model}"
model_provider = "inferry"
approval_policy = "never"
sandbox_mode = "workspace-write"
allow_login_shell = false
cli_auth_credentials_store = "file"
check_for_update_on_startup = false
chatgpt_base_url = "{url}/unused"
openai_base_url = "{url}/unused"

[model_providers.inferry]
name = "Inferry"
base_url = "{url}/v1"
env_key = "INFERRY_API_KEY"

[analytics]
enabled = false

[feedback]
enabled = false

[otel]
exporter = "none"
trace_exporter = "none"
metrics_exporter = "none"

[features]
api_key_model_discovery = false
apps = false
browser_use = false
computer_use = false
daemon_auto_start = false
daemon_updates = false
image_generation = false
in_app_updates = false
memories = false
plugin_discovery_prefetch = false
plugin_sharing = false
plugins = false
recommended_plugins = false
remote_control = false
remote_models = false
remote_plugin = false
skill_mcp_dependency_install = false
standalone_web_search = false
statsig_gates = false
system_proxy_fallback = false
tool_suggest = false
"""
# Codex offers its custom tool, apply_patch, only to a model whose name it knows.
KNOWN_NAME = "gpt-5.5"
PATCH = '*** Begin Patch\n*** Add File: made.txt\n+Grüße, "world"\n*** End Patch\n'


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    alias = f"{KNOWN_NAME}={folder / 'checkpoint'}"
    with serve_scripted(folder, "-m", alias, key=KEY) as running:
        yield running


def run_codex(server, folder, task, model="scripted"):
    """Gives its exit status and its events. It works in `folder / "work"`."""
    home, work = folder / "home", folder / "work"
    (home / ".codex").mkdir(parents=True)
    work.mkdir(exist_ok=True)
    (home / ".codex" / "config.toml").write_text(CONFIG.format(url=server.url, model=model))
    arguments = ["exec", "--json", "--skip-git-repo-check", task]
    done = run_node(CODEX, *arguments, home=home, folder=work, INFERRY_API_KEY=KEY)
    print(done.stdout, done.stderr)
    assert "/unused" not in server.log
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]


def finished(events, kind):
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    return [item for item in items if item["type"] == kind]


def test_a_command_and_a_namespaced_tool(agent, tmp_path):
    server, model = agent
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "note.txt").write_text("The word is quince.")
    model.will_say(
        think("The note will say.") + call("exec_command", cmd="cat note.txt"),
        call("multi_agent_v1__close_agent", target="nobody"),
        "It is quince.",
    )
    status, events = run_codex(server, tmp_path, "What is the word?")
    assert status == 0
    assert [item["text"] for item in finished(events, "agent_message")] == ["It is quince."]
    first, second, third = model.prompts
    assert second.tokens[: len(first.tokens)] == first.tokens  # So the cache serves it.
    assert think("The note will say.") in second.text
    assert "The word is quince." in second.text
    assert "invalid agent id nobody" in third.text  # Only that tool's own handler says so.
    assert events[-1]["usage"]["cached_input_tokens"] > len(first.tokens)


def test_a_patch_through_a_custom_tool(agent, tmp_path):
    server, model = agent
    model.will_say(call("apply_patch", input=PATCH), "Made.")
    status, events = run_codex(server, tmp_path, "Make a file.", KNOWN_NAME)
    assert status == 0
    assert (tmp_path / "work" / "made.txt").read_text("utf-8") == 'Grüße, "world"\n'
    assert [item["text"] for item in finished(events, "agent_message")] == ["Made."]
    assert "made.txt" in model.prompts[1].text.rpartition("</tool_call>")[2]


@pytest.mark.parametrize("name", ["scripted", KNOWN_NAME])
def test_a_grammar_takes_all_its_tools(tmp_path, name):
    """The generic format always has one. Codex has other tools for a name that it knows."""
    alias = f"{KNOWN_NAME}={tmp_path / 'checkpoint'}"
    with serve_scripted(tmp_path, "-m", alias, "--tool-format=generic", key=KEY) as (server, model):
        model.will_say(call("exec_command", max_output_tokens=50, cmd="echo qu''ince"), "Done.")
        status, events = run_codex(server, tmp_path, "Say the word.", name)
    assert status == 0
    assert [item["text"] for item in finished(events, "agent_message")] == ["Done."]
    assert "quince" in model.prompts[1].text.rpartition("<tool_response>")[2]


def test_an_overflow_is_understood_and_not_retried(tmp_path):
    with serve_scripted(tmp_path, "--context", 1024, key=KEY) as (server, _):
        status, events = run_codex(server, tmp_path, "Hello")
        assert server.log.count("error=context_length_exceeded") == 1
    assert status != 0
    assert "ran out of room" in events[-1]["error"]["message"]
