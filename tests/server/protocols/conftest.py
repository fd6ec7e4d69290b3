"""One server for all these tests. Its models' logits follow a script, and all else is real."""

import pytest

from tests.server.protocols.askers import AnthropicAsker, OllamaAsker
from tests.support import encoders, twins
from tests.support.scripted_model import SHAPE, TEMPLATE, serve_scripted
from tests.support.server import serve


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return encoders.save(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def scripted(tmp_path_factory, embedder, seeing):
    short = twins.save(
        tmp_path_factory.mktemp("short"),
        "llama",
        tokenizer=twins.make_tokenizer(template=TEMPLATE),
        **SHAPE | {"max_position_embeddings": 128},
    )
    models = {"short": short, "claude-haiku-4-5": short, "seeing": seeing, "my vectors": embedder}
    flags = [flag for name, path in models.items() for flag in ("-m", f"{name}={path}")]
    flags += ["--limit", "body_bytes=200000"]
    with serve_scripted(tmp_path_factory.mktemp("scripted"), *flags, key="secret") as running:
        yield running


@pytest.fixture
def server(scripted):
    return scripted[0]


@pytest.fixture
def model(scripted):
    scripted[1].will_say("Hello!")
    return scripted[1]


@pytest.fixture(scope="session")
def own_logits_server(tmp_path_factory, embedder):
    """A random model that has no script, and whose template takes only one system message."""
    refusal = (
        "{%- for message in messages[1:] if message.role == 'system' %}"
        "{{ raise_exception('Only the first message may be a system message') }}{%- endfor %}"
    )
    tokenizer = twins.make_tokenizer(template=refusal + TEMPLATE)
    folder = twins.save(tmp_path_factory.mktemp("random"), "llama", tokenizer=tokenizer, **SHAPE)
    with serve("-m", f"random={folder}", "-m", embedder) as running:
        yield running


@pytest.fixture(params=[AnthropicAsker(), OllamaAsker()], ids=["anthropic", "ollama"])
def asker(request):
    return request.param
