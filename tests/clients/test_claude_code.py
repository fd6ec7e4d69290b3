"""The real Claude Code program, against a real server with a scripted model."""

import json

import pytest

from tests.support.npm import PACKAGES, run_node
from tests.support.scripted_model import NAME, call, serve_scripted, think

CLAUDE = PACKAGES / "@anthropic-ai" / "claude-code" / "cli-wrapper.cjs"
KEY = "secret"
# These turn off all that would call another host.
ALONE = dict.fromkeys(
    (
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        "DISABLE_AUTOUPDATER",
        "DISABLE_ERROR_REPORTING",
        "DISABLE_TELEMETRY",
    ),
    "1",
)
# As docs/clients.md sets them.
NAMES = {f"ANTHROPIC_DEFAULT_{size}_MODEL": NAME for size in ("OPUS", "SONNET", "HAIKU")}
NAMES["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = "65536"


def run_claude(server, folder, task, **variables):
    """Gives its result. It works in `folder`."""
    (home := folder.parent / "home").mkdir()
    variables |= ALONE | {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_AUTH_TOKEN": KEY}
    arguments = ["--print", "--output-format", "json", task]
    done = run_node(CLAUDE, *arguments, home=home, folder=folder, **variables)
    print(done.stdout, done.stderr, server.log)
    return json.loads(done.stdout)


@pytest.mark.parametrize("names", [{}, NAMES], ids=["Claude's names", "the model's name"])
def test_a_tool_round_trip_that_reuses_the_prompt(tmp_path, names):
    (work := tmp_path / "work").mkdir()
    (note := work / "note.txt").write_text("The word is quince.")
    with serve_scripted(tmp_path, key=KEY) as (server, model):
        reading = think("The note will say.") + call("Read", file_path=str(note))
        model.will_say(reading, "It is quince.")
        result = run_claude(server, work, "What is the word?", **names)
    assert (result["result"], result["is_error"]) == ("It is quince.", False)
    first, second = model.prompts
    assert second.tokens[: len(first.tokens)] == first.tokens
    assert think("The note will say.") in second.text
    assert "The word is quince." in second.text
    assert result["usage"]["cache_read_input_tokens"] >= len(first.tokens)
