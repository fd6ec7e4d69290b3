import functools
import json

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import playground
from tests.support.server import serve

KEY = "secret"
expect.set_options(timeout=playground.TIMEOUT_MILLISECONDS)


@pytest.fixture(scope="package")
def browser():
    """Playwright keeps an event loop running, so it must be gone before other folders' tests."""
    if not playground.CHROMIUM:
        pytest.skip("there is no chromium on PATH; install it, or name a browser in CHROMIUM")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=playground.CHROMIUM, args=playground.FLAGS)


@pytest.fixture(scope="session")
def serving(tmp_path_factory):
    """Gives the flags that serve some of the models. Each is saved when it is first wanted."""
    root = tmp_path_factory.mktemp("playground")
    source = functools.cache(lambda name: playground.MODELS[name](root / name))
    return lambda *names: [each for name in names for each in ("-m", f"{name}={source(name)}")]


@pytest.fixture(scope="package")
def server(browser, serving):
    """It serves all the models, and loads each when a test first uses it."""
    with serve(*serving(*playground.MODELS), "--threads", 1, key=KEY) as running:
        yield running


@pytest.fixture
def page(browser, server):
    with playground.watched_page(browser, server.url) as page:
        yield page


@pytest.fixture
def visit(page, server):
    """Opens a tab with the key known, and gives its panel."""
    page.context.add_init_script(f"sessionStorage.setItem('inferry-key', {json.dumps(KEY)})")

    def open_tab(name):
        with page.expect_response("**/playground/models"):
            page.goto(f"{server.url}/#{name}")
        panel = page.locator(f"#{name}-panel")
        expect(panel.locator(".model, .empty, .meter").filter(visible=True).first).to_be_visible()
        return panel

    return open_tab
