"""Tests keep to their own folders: models download to build/, and packed weights are temporary."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
os.environ["HF_HUB_CACHE"] = str(ROOT / "build" / "test-models")  # Before any import reads it.
for name in ("OLLAMA_MODELS", "LMSTUDIO_HOME"):
    os.environ[name] = str(ROOT / "build" / "no-store")
if "PYTEST_XDIST_WORKER" in os.environ:  # Threads that spin would starve the other process.
    os.environ["OMP_NUM_THREADS"] = "1"
for name in ("INFERRY_API_KEY", "INFERRY_URL", "INFERRY_ISA"):
    os.environ.pop(name, None)


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=["cpu", "cuda"], default="cpu", help="Where the torch backend runs."
    )


def pytest_configure(config):
    if config.getoption("device") == "cpu":  # Otherwise a GPU would take the native tests' models.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """With `--dist loadfile`, the playground's files go to one process, and so share a browser."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            folder = "tests/playground/"
            return folder if nodeid.startswith(folder) else super()._split_scope(nodeid)

    return Scheduling(config, log) if config.getoption("dist") == "loadfile" else None


@pytest.fixture(scope="session")
def device(pytestconfig):
    """The device that a model on the torch backend gets by default."""
    return pytestconfig.getoption("device")


@pytest.fixture(scope="session", autouse=True)
def packed_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    os.environ["INFERRY_CACHE"] = str(folder)
    os.environ["INFERRY_STATE"] = str(tmp_path_factory.mktemp("state"))
    return folder


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    """A cache folder in which no other test has left a prompt."""
    monkeypatch.setenv("INFERRY_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random Llama with a long context, so that a job can be made to last."""
    from tests.support import twins

    return twins.save(tmp_path_factory.mktemp("tiny"), "llama", max_position_embeddings=65536)


@pytest.fixture(scope="session")
def smol():
    """A published model, fetched by our own downloader."""
    from tests.support import SMOL, download

    return download(SMOL)


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    from tests.support import twins

    return twins.save_vision(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def session():
    import inferry

    with inferry.Session() as session:
        yield session


@pytest.fixture(scope="module")
def shared_session():
    import inferry

    with inferry.Session() as session:
        yield session
