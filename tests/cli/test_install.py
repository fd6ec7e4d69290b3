"""The wheel, installed far from the checkout and with no compiler."""

import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from inferry import _native
from tests.support import SMOL, twins
from tests.support.families import FAMILIES
from tests.support.server import inferry, serve

ROOT = Path(__file__).parents[2]
QUESTION = "What is the capital of France?"
SAVE_LOGITS = """import sys, inferry, numpy
for twin in sys.argv[1:]:
    with inferry.Session() as session:
        model = session.text(twin, quant="f32", threads=1)
        numpy.save(twin + ".npy", model.logits([*range(300)]))"""
pytestmark = pytest.mark.slow


def run(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


def run_tool(*command):
    """The tools find CMake and patchelf beside this Python."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run(sys.executable, "-m", *command, cwd=ROOT, env=os.environ | {"PATH": path})


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """It shares the Makefile's build folder, since compiling the kernels again takes minutes."""
    built, repaired = map(tmp_path_factory.mktemp, ("built", "repaired"))
    run_tool("build", "--wheel", "--no-isolation", "-Cbuild-dir=build/dev", "--outdir", built)
    (wheel,) = built.glob("*.whl")
    if sys.platform != "linux":
        return wheel
    run_tool("auditwheel", "repair", "-w", repaired, wheel)
    (wheel,) = repaired.glob("*-manylinux*.whl")
    return wheel


def test_the_source_package_has_all_that_a_wheel_is_made_of(tmp_path):
    run_tool("build", "--sdist", "--outdir", tmp_path)
    (package,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(package) as files:
        packed = {ROOT / name.partition("/")[2] for name in files.getnames()}
    needed = {ROOT / "CMakeLists.txt", *ROOT.glob("native/**/*.*"), *ROOT.glob("src/**/*.*")}
    assert {path for path in needed if path.suffix not in (".pyc", ".so")} <= packed


def test_the_wheel_installs_with_no_compiler_and_answers_and_serves(wheel, smol, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    programs = tmp_path / "env" / "bin"
    # Nothing but the new environment is on the path, and no dependency may be built from source.
    unset = {"CC", "CXX", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"}
    variables = {key: os.environ[key] for key in os.environ.keys() - unset}
    outside = {"cwd": tmp_path, "env": variables | {"PATH": str(programs)}}
    run("pip", "install", "--quiet", "--no-compile", "--only-binary", ":all:", wheel, **outside)
    assert "torch" not in run("pip", "freeze", **outside)
    with zipfile.ZipFile(wheel) as files:  # It needs no library that the system may lack.
        assert not [name for name in files.namelist() if name.startswith("inferry.libs/")]

    answer = inferry("run", "-m", SMOL, "--threads", 1, QUESTION, command=["inferry"], **outside)
    assert "Paris" in answer.stdout, answer.stderr
    kernels = "from inferry import _native; print(_native.instruction_sets())"
    assert run("python", "-c", kernels, **outside) == f"{_native.instruction_sets()}\n"
    profile = "import inferry.targets.remote, inferry.ocr; inferry.batch.Profile.load('doctags')"
    run("python", "-c", profile, **outside)

    saved = [family.save(tmp_path / name) for name, family in FAMILIES.items()]
    run("python", "-c", SAVE_LOGITS, *saved, **outside)
    for twin in saved:
        difference = np.load(f"{twin}.npy") - twins.reference_logits(twin, [*range(300)])
        assert np.abs(difference).max() < 1e-3, twin

    with serve("-m", SMOL, "--threads", 1, command=["inferry"], **outside) as server:
        for path in ("/", "/playground/main.js", "/playground/style.css", "/v1/files"):
            server.http.get(path).raise_for_status()
        messages = [{"role": "user", "content": QUESTION}]
        chunks = server.openai.chat.completions.create(
            model=SMOL, messages=messages, temperature=0, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
