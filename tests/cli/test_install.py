"""The package, installed far from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import SMOL, twins
from tests.support.families import FAMILIES
from tests.support.server import inferry, serve

ROOT = Path(__file__).parents[2]
QUESTION = "What is the capital of France?"
SAVE_LOGITS = """import sys, inferry, numpy
with inferry.Session() as session:
    numpy.save(sys.argv[2], session.text(sys.argv[1], quant="f32").logits([*range(300)]))"""
pytestmark = pytest.mark.slow


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def from_wheel(source, folder):
    """By way of a source package, so that a file missing from that shows too."""
    run(sys.executable, "-m", "build", "--outdir", folder, source)
    return next(folder.glob("*.whl"))


def from_git(source, folder):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    run(sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("env"))
    return folder / "bin"


@pytest.mark.parametrize("origin", [from_wheel, from_git])
def test_a_fresh_install_answers_and_serves(origin, programs, smol, tmp_path):
    leave_out = shutil.ignore_patterns(".git", ".venv", "build", "dist", ".*_cache", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=leave_out)
    run(programs / "pip", "uninstall", "--quiet", "--yes", "inferry")
    run(programs / "pip", "install", "--quiet", origin(source, tmp_path))
    shutil.rmtree(source)
    assert b"torch" not in subprocess.check_output([programs / "pip", "freeze"])

    outside = {"command": [programs / "inferry"], "cwd": tmp_path}
    assert "Paris" in inferry("run", "-m", SMOL, QUESTION, **outside).stdout
    run(
        programs / "python",
        "-c",
        "import inferry.targets.remote, inferry.ocr; inferry.batch.Profile.load('doctags')",
    )
    for name, family in FAMILIES.items():
        twin = family.save(tmp_path / name)
        run(programs / "python", "-c", SAVE_LOGITS, twin, saved := tmp_path / "logits.npy")
        assert np.abs(np.load(saved) - twins.reference_logits(twin, [*range(300)])).max() < 1e-3
    with serve("-m", SMOL, **outside) as server:
        for path in ("/", "/playground/main.js", "/playground/style.css", "/v1/files"):
            server.http.get(path).raise_for_status()
        messages = [{"role": "user", "content": QUESTION}]
        chunks = server.openai.chat.completions.create(
            model=SMOL, messages=messages, temperature=0, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
