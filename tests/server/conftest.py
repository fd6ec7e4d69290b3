import pytest

from tests.support import encoders, twins
from tests.support.scripted_model import SHAPE, TEMPLATE, serve_scripted
from tests.support.server import serve


@pytest.fixture(scope="session")
def server(tiny):
    with serve(
        "-m", f"tiny={tiny}", "-m", f"other/one={tiny}", "--quant", "f32", key="secret"
    ) as running:
        yield running


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return encoders.save(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def agent(tmp_path_factory, embedder, seeing):
    """A server, and its first model, which says what a test tells it to."""
    short = twins.save(
        tmp_path_factory.mktemp("short"),
        "llama",
        tokenizer=twins.make_tokenizer(template=TEMPLATE),
        **SHAPE | {"max_position_embeddings": 128},
    )
    models = {"short": short, "claude-haiku-4-5": short, "seeing": seeing, "my vectors": embedder}
    flags = [flag for name, path in models.items() for flag in ("-m", f"{name}={path}")]
    flags += ["--limit", "body_bytes=200000"]
    with serve_scripted(tmp_path_factory.mktemp("agent"), *flags, key="secret") as running:
        yield running
