"""Which model each tab chooses, and what it says when the server or its models change."""

import json
import os

import pytest
from playwright.sync_api import expect

from tests.support import noise, saved
from tests.support.playground import (
    ANSWER,
    choose,
    finished,
    give_file,
    listed,
    press,
    say,
    show_models,
    watched_page,
)
from tests.support.server import serve

OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1"}
OUTAGE = {"ERR_CONNECTION_REFUSED", "ERR_CONNECTION_RESET", "ERR_EMPTY_RESPONSE"}


def model_of(page, tab):
    page.get_by_role("tab", name=tab).click()
    return page.get_by_role("tabpanel").get_by_role("combobox", name="Model")


def unknown(name):
    """As `/v1/models` lists a model that has not been downloaded."""
    return {"id": name, "tasks": [], "purposes": None, "reply_format": None}


def test_embeddings_come_from_the_embedder_even_before_it_is_downloaded(page, visit, server):
    loaded = server.post("/v1/models/load", model="tagger").json()
    assert "feature-extraction" in loaded["tasks"]
    assert loaded["purposes"] == ["token-classification"]
    minilm = "sentence-transformers/all-MiniLM-L6-v2"
    tagger, embedder = listed(server, "tagger", "embedder")
    show_models(page, [tagger, unknown("other"), unknown(minilm)])
    panel = visit("pipelines")
    choose(panel, "Task", "feature-extraction")
    model = model_of(page, "Pipelines")
    expect(model).to_have_value(minilm)
    show_models(page, [tagger])
    expect(panel.get_by_text("no longer served, so the model is now tagger.")).to_be_visible()
    show_models(page, [tagger, embedder])
    expect(model).to_have_value("embedder")
    expect(panel.get_by_text("The model is now embedder, in place of tagger.")).to_be_visible()
    choose(panel, "Model", "tagger")  # The user's own choice stands.
    page.reload()
    choose(panel, "Task", "feature-extraction")
    expect(model).to_have_value("tagger")
    assert "GET /playground/models 200" not in server.log


@pytest.mark.parametrize(("name", "button"), [("org/SmolVLM", None), ("org/eye", "Try org/eye")])
def test_a_vision_model_that_has_not_loaded_is_offered(page, visit, server, name, button):
    show_models(page, [*listed(server, "tagger", "scripted", "embedder"), unknown(name)])
    panel = visit("chat")
    give_file(page, "drop", "a.png", "image/png", saved(noise(9, 9)))
    if button:
        press(panel, button)
    expect(model_of(page, "Chat")).to_have_value(name)
    expect(panel.get_by_text("No served model sees")).to_have_count(0)


def test_a_long_mixed_list_gives_each_tab_its_model(page, visit):
    def known(name, *purposes, reply_format="generic"):
        tasks = [each for each in purposes if each != "ocr"]
        return {"id": name, "tasks": tasks, "purposes": purposes, "reply_format": reply_format}

    models = [
        known("speech"),
        known("base", "text", reply_format=None),
        *(known(f"embedder-{number}", "feature-extraction") for number in range(200)),
        known("talker", "text"),
    ]
    undownloaded = [unknown("org/SmolVLM-Instruct"), unknown("org/granite-docling")]
    show_models(page, [*models, *undownloaded, unknown("org/FLUX.2")])
    visit("chat")
    expect(model_of(page, "Chat").locator("option")).to_have_text(
        ["talker", "org/SmolVLM-Instruct", "base", "org/granite-docling", "org/FLUX.2"]
    )
    expect(model_of(page, "Documents")).to_have_value("org/granite-docling")
    expect(model_of(page, "Pipelines")).to_have_value("embedder-0")
    expect(model_of(page, "Images")).to_have_value("org/FLUX.2")


def test_a_restart_refreshes_the_banner_and_the_list_and_is_announced(browser, serving):
    first = serve(*serving("scripted"), "--threads", 1, env=OFFLINE)
    with first as server, watched_page(browser, server.url) as page:
        page.refusals |= OUTAGE
        page.goto(server.url)
        say(page, "Hello")
        finished(page)
        server.process.kill()
        server.process.wait()
        say(page, "Again")
        expect(page.get_by_role("alert")).to_have_count(2)  # The banner, and the chat's own.
        expect(page.get_by_label("Message")).to_have_value("Again")
        others = [*serving("embedder", "endless"), "-m", "org/SmolVLM"]
        with serve(*others, "--port", server.port, env=OFFLINE):
            expect(page.get_by_role("alert")).to_have_count(0)
            expect(page.locator("#banners")).to_contain_text(
                "now serves embedder, endless and org/SmolVLM. It no longer serves scripted."
            )
            change = page.get_by_text("scripted is no longer served, so the model is now endless.")
            expect(change).to_be_visible()
            page.reload()
            expect(change).to_be_visible()
            expect(finished(page).locator(".tokens")).to_have_text(ANSWER)
            give_file(page, "drop", "a.png", "image/png", saved(noise(9, 9)))
            expect(model_of(page, "Chat")).to_have_value("org/SmolVLM")
            expect(model_of(page, "Pipelines")).to_have_value("embedder")


def test_errors_are_in_plain_words(page, visit):
    quoted = 'org/a could not be downloaded: {"error": "Access is restricted", "code": 7}'
    replies = {
        "org/a could not be downloaded: Access is restricted.": (
            400,
            json.dumps({"error": {"message": quoted}}),
        ),
        "The request did not reach the server.": (502, "<html>Bad Gateway</html>"),
        "The server could not answer (HTTP status 500).": (500, '{"detail": []}'),
    }
    page.refusals |= {400, 500, 502}
    panel = visit("chat")
    for words, (status, body) in replies.items():
        reply = {"status": status, "body": body}
        page.route("**/chat/completions", lambda route, _, reply=reply: route.fulfill(**reply))
        say(panel, "Hello")
        expect(panel.get_by_role("alert")).to_have_text(words)
