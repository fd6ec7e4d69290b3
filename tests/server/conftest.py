import pytest

from tests.support.server import serve


@pytest.fixture(scope="session")
def server(tiny):
    with serve(
        "-m", f"tiny={tiny}", "-m", f"other/one={tiny}", "--quant", "f32", key="secret"
    ) as running:
        yield running
