import pytest
from huggingface_hub import constants

from tests.support import gguf_files
from tests.support.mock_hub import mock_hub
from tests.support.stores import OllamaStore


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock hub and an empty cache, for this process and those that it starts."""
    with mock_hub() as hub:
        hub.cache = tmp_path / "hub"
        variables = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": tmp_path / "home",
            "HF_HUB_CACHE": hub.cache,
            "HF_HUB_DISABLE_XET": 1,
            "HF_TOKEN": "hf_mock",
            "INFERRY_CACHE": tmp_path / "packed",
            "no_proxy": "127.0.0.1,localhost",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        yield hub


@pytest.fixture
def ollama(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return OllamaStore(tmp_path / "ollama")


@pytest.fixture
def lm_studio(hub, tmp_path, monkeypatch):
    """The folder of its models."""
    monkeypatch.setenv("LMSTUDIO_HOME", str(tmp_path / "lmstudio"))
    return tmp_path / "lmstudio" / "models"


@pytest.fixture
def by_xet(hub, monkeypatch):
    """The processes that a test starts then download by Xet, as they do from the real hub."""
    monkeypatch.delenv("HF_HUB_DISABLE_XET")


@pytest.fixture(scope="session")
def q4(tmp_path_factory):
    return gguf_files.save(tmp_path_factory.mktemp("q4"), "llama", "Q4_0")[0].read_bytes()


@pytest.fixture(scope="session")
def q8(tmp_path_factory):
    return gguf_files.save(tmp_path_factory.mktemp("q8"), "llama", "Q8_0")[0].read_bytes()


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """A split model's three files, by name."""
    folder = tmp_path_factory.mktemp("split")
    first, _ = gguf_files.save(folder, "llama", "Q4_0", name="m-Q4_0.gguf", split=8)
    return {path.name: path.read_bytes() for path in sorted(first.parent.iterdir())}
