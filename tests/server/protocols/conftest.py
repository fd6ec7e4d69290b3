"""One server for all these tests. Its models' logits follow a script, and all else is real."""

import pytest

from tests.server.protocols.askers import AnthropicAsker, OllamaAsker
from tests.support import twins
from tests.support.scripted_model import SHAPE, TEMPLATE
from tests.support.server import serve


@pytest.fixture
def server(agent):
    return agent[0]


@pytest.fixture
def model(agent):
    agent[1].will_say("Hello!")
    return agent[1]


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
