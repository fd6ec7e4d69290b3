"""The one table of per-model flags, and what a command receives from it."""

import typer
from typer.testing import CliRunner

from inferry.cli import model_flags
from inferry.cli.main import app
from inferry.core.options import ModelOptions


def received(name, *arguments):
    """The model options that a command of this name gets for these arguments."""
    seen = []

    def command(*, model_options: model_flags.GivenOptions) -> None:
        seen.append(model_options)

    command.__name__ = name
    single = typer.Typer()
    single.command()(model_flags.with_model_flags(command))
    outcome = CliRunner().invoke(single, list(arguments))
    assert outcome.exit_code == 0, outcome.output
    return seen[0]


def test_every_flag_names_a_model_option_and_commands_that_take_it():
    commands = typer.main.get_command(app).commands
    for flag in model_flags.FLAGS:
        assert flag.option in ModelOptions.__struct_fields__
        for name in flag.commands:
            assert flag.option in [parameter.name for parameter in commands[name].params]


def test_a_command_gets_only_what_was_given_under_the_options_own_names(tmp_path):
    assert received("serve") == {}
    assert received("image") == {"staged": True}
    switches = ["--no-upscale", "--truncate", "--warm"]
    providers = ["--onnx-provider", "A", "--onnx-provider", "B"]
    values = ["--threads", "0", "--lora", f"ink={tmp_path}"]
    assert received("serve", *switches, *providers, *values) == {
        "upscale": False,
        "truncate": True,
        "staged": False,
        "threads": 0,
        "onnx_providers": ["A", "B"],
        "loras": {"ink": str(tmp_path.resolve())},
    }


def test_one_entry_gives_a_new_flag_to_its_commands(monkeypatch):
    new = model_flags.ModelFlag("new_option", int | None, typer.Option(), ("run", "bench"))
    monkeypatch.setattr(model_flags, "FLAGS", [*model_flags.FLAGS, new])
    for name in ("run", "bench"):
        assert received(name, "--new-option", "3") == {"new_option": 3}
