import pytest

from tests.support.scripted_model import serve_scripted
from tests.support.server import serve


@pytest.fixture(scope="session")
def server(tiny):
    with serve(
        "-m", f"tiny={tiny}", "-m", f"other/one={tiny}", "--quant", "f32", key="secret"
    ) as running:
        yield running


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A server, and its model, which says what a test tells it to."""
    with serve_scripted(tmp_path_factory.mktemp("agent"), key="secret") as running:
        yield running
