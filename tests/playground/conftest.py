import contextlib
import functools
import json

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import playground
from tests.support.server import serve

KEY = "secret"
expect.set_options(timeout=60_000)  # It only keeps a broken test from hanging.


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, so it must be gone before other files' tests."""
    if not playground.CHROMIUM:
        pytest.skip("there is no chromium on PATH; install it, or name a browser in CHROMIUM")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=playground.CHROMIUM, args=playground.OFFLINE)


@pytest.fixture(scope="session")
def serving(tmp_path_factory):
    """Gives the flags that serve some of the models. Each is saved when it is first wanted."""
    root = tmp_path_factory.mktemp("playground")
    source = functools.cache(lambda name: playground.MODELS[name](root / name))
    return lambda *names: [each for name in names for each in ("-m", f"{name}={source(name)}")]


@pytest.fixture(scope="module")
def server(browser, serving, request):
    """It serves the models that the test's file names in `SERVED`."""
    names = request.module.SERVED
    with (
        serve(*serving(*names), "--threads", 1, key=KEY) as running,
        contextlib.ExitStack() as stack,
    ):
        if "painter" in names:  # It imports PyTorch for seconds, so it loads while others run.
            stack.enter_context(running.send("/v1/models/load", "warm", model="painter"))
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
