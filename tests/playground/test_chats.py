"""Chats in the browser: storing, copying and exporting them, and ways on from a dead end."""

import json
import re

from playwright.sync_api import expect

from inferry.cli.chat.conversation import Conversation
from tests.support import data_uri, eventually, noise, saved
from tests.support.playground import (
    ANSWER,
    be_greedy,
    choose,
    downloaded,
    finished,
    give_file,
    listed,
    picture_at,
    press,
    say,
    show_models,
)

PICTURE = saved(noise(80, 50))
# A chat as version 1 of the format stores it. Every later version must open this.
STORED_HEADER = {
    "version": 1,
    "id": "kept",
    "revision": 3,
    "title": "Is it a ferry?",
    "updated": 1767000000000,
    "model": "seeing",
    "settings": {"system": "Be brief.", "temperature": "0", "maxTokens": "", "seed": "7"},
    "draftText": "And the",
    "firstSent": 0,
    "withoutPictures": False,
}
STORED_PARTS = [
    [],
    {"text": "Is it a ferry?", "pictures": [{"name": "boat.png", "url": data_uri(PICTURE)}]},
    {
        "model": "seeing",
        "text": "Yes",
        "reasoning": "",
        "tokens": [{"token": "Yes", "logprob": -0.5, "bytes": list(b"Yes"), "top_logprobs": []}],
        "ending": "length",
        "tokensPerSecond": None,
        "firstSeconds": 0.25,
    },
]


def store(page, header, parts):
    page.evaluate(
        """([header, parts]) => new Promise((resolve) => {
          indexedDB.open("inferry:/").onsuccess = ({ target: { result } }) => {
            const transaction = result.transaction(["chats", "parts"], "readwrite");
            transaction.objectStore("chats").put(header);
            const store = transaction.objectStore("parts");
            parts.forEach((part, at) => store.put(part, [header.id, at]));
            transaction.oncomplete = resolve;
          };
        })""",
        [header, parts],
    )


def wait_until_stored(page, text):
    script = """async () => {
      const { readChat, readHeaders } = await import("./playground/store.js");
      const chats = await Promise.all((await readHeaders()).map(({ id }) => readChat(id)));
      return JSON.stringify(chats);
    }"""
    eventually(lambda: text in page.evaluate(script))


def attach(page, name="noise.png", data=PICTURE):
    give_file(page, "paste", name, "image/png", data)
    expect(page.get_by_role("button", name=f"Remove {name}")).to_be_visible()


def sent_by(panel, action):
    with panel.page.expect_request("**/chat/completions") as sent:
        action()
    return sent.value.post_data_json


def open_menu(panel, name):
    panel.locator("summary", has_text=name).click()


def test_a_chat_survives_a_reload_whole(page, visit):
    panel = visit("chat")
    be_greedy(panel, 12)
    attach(page)
    say(panel, "What? 東京🙂")
    finished(panel)
    attach(page, "next.png")
    panel.get_by_label("Message").fill("Half a thought")
    wait_until_stored(page, "Half a thought")
    before = panel.locator(".turns").inner_text()
    tokens = panel.locator(".tokens").inner_html()
    page.reload()
    expect(panel.get_by_label("Message")).to_have_value("Half a thought")
    assert panel.locator(".turns").inner_text() == before
    assert panel.locator(".tokens").inner_html() == tokens
    panel.locator(".tokens span").first.hover()
    expect(panel.locator(".alternatives ol").first.locator("li")).to_have_count(5)
    expect(panel.get_by_role("combobox", name="Model")).to_have_value("seeing")
    body = sent_by(panel, lambda: press(panel, "Send"))
    assert (body["model"], body["temperature"], body["max_tokens"]) == ("seeing", 0, 12)
    first, _, second = (message["content"] for message in body["messages"])
    assert [first[1]["text"], second[1]["text"]] == ["What? 東京🙂", "Half a thought"]
    for content in (first, second):
        assert picture_at(content[0]["image_url"]["url"]).tobytes() == noise(80, 50).tobytes()


def test_a_double_click_sends_once_and_a_reload_keeps_the_reply_so_far(page, visit, server):
    panel = visit("chat")
    choose(panel, "Model", "endless")
    be_greedy(panel)
    panel.get_by_label("Message").fill("Go on")
    panel.get_by_role("button", name="Send").dblclick()
    expect(panel.locator("[aria-busy] .facts")).to_contain_text("tokens/s")
    panel.get_by_label("Message").fill("Not yet")
    panel.get_by_role("button", name="Stop").dblclick()  # The second click lands on Send.
    expect(finished(panel).locator(".facts")).to_contain_text("stopped")
    expect(panel.get_by_label("Message")).to_have_value("Not yet")
    press(panel, "Send")
    wait_until_stored(page, "unfinished")
    page.reload()
    reply = finished(panel, 2)
    expect(reply.locator(".facts")).to_contain_text("cut short when the page closed")
    expect(reply.locator("div.prose").first).to_be_visible()
    eventually(lambda: not server.get("/v1/jobs")["data"])


def test_version_1_opens_and_a_later_version_is_left_alone(page, visit):
    panel = visit("chat")
    store(page, STORED_HEADER, STORED_PARTS)
    store(page, {"version": 2, "id": "later", "title": "From the future", "updated": 2e12}, [])
    page.reload()
    expect(panel.locator(".question")).to_have_text("Is it a ferry?")
    expect(panel.get_by_alt_text("boat.png")).to_be_visible()
    expect(panel.locator(".tokens [data-band='1']")).to_have_text("Yes")
    expect(panel.locator(".reply .facts")).to_have_text(
        "seeing · 1 token · first in 0.25 s · reached the token limit"
    )
    expect(panel.get_by_label("Message")).to_have_value("And the")
    expect(panel.get_by_label("System prompt")).to_have_value("Be brief.")
    open_menu(panel, "Chats")
    expect(panel.get_by_role("button", name="A newer version of Inferry")).to_be_disabled()


def test_a_chat_is_copied_and_exported(page, visit, server, tmp_path):
    def clipboard():
        return page.evaluate("navigator.clipboard.readText()")

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.clock.install(time="2030-01-01")
    panel = visit("chat")
    store(page, STORED_HEADER, STORED_PARTS)
    page.reload()
    expect(panel.locator(".question")).to_be_visible()
    page.clock.pause_at("2030-01-02")  # The button says "Copied" only for a moment.
    press(panel, "Copy")
    expect(panel.get_by_role("button", name="Copied")).to_be_visible()
    page.clock.resume()
    assert clipboard() == "Yes"
    open_menu(panel, "Export")
    text = "## System\n\nBe brief.\n\n## You\n\n{}\n\nIs it a ferry?\n\n## seeing\n\nYes\n"
    assert downloaded(panel, "Save .md") == text.format(f"![boat.png]({data_uri(PICTURE)})")
    (path := tmp_path / "chat.json").write_text(downloaded(panel, "Save .json"))
    in_the_terminal, model = Conversation.load(path)
    assert (in_the_terminal.system, model) == ("Be brief.", "seeing")
    exported = json.loads(path.read_text())
    assert [each["role"] for each in exported["messages"]] == ["system", "user", "assistant"]
    exported["messages"].append({"role": "user", "content": "Why?"})
    assert server.post("/v1/chat/completions", **exported, max_tokens=1).status_code == 200
    # A page that came over plain HTTP from another machine has no clipboard object.
    page.evaluate("Object.defineProperty(navigator, 'clipboard', {configurable: true})")
    press(panel, "Copy as Markdown")
    page.evaluate("delete navigator.clipboard")
    assert clipboard() == text.format("[Picture: boat.png]")


def test_a_new_chat_keeps_the_old_and_a_deletion_can_be_undone(page, visit):
    panel = visit("chat")
    for text in ("First", "Second"):
        say(panel, text)
        finished(panel)
        press(panel, "New chat")
        expect(panel.locator(".welcome")).to_be_visible()
    wait_until_stored(page, '"title":""')
    page.reload()
    open_menu(panel, "Chats")
    titles = panel.locator(".chats span:first-child")
    expect(titles).to_have_text(["Second", "First"])
    panel.get_by_role("button", name="Delete Second").dblclick()
    expect(titles).to_have_text(["First"])
    titles.click()
    expect(panel.locator(".question")).to_have_text("First")
    open_menu(panel, "Chats")
    press(panel, "Delete First")
    expect(titles).to_have_count(0)
    press(panel, "Undo")
    wait_until_stored(page, "First")
    page.reload()
    expect(finished(panel).locator(".tokens")).to_have_text(ANSWER)


def test_two_windows_on_one_chat_lose_nothing(page, visit, server):
    panel = visit("chat")
    say(panel, "Shared")
    finished(panel)
    wait_until_stored(page, "top_logprobs")
    other = page.context.new_page()
    other.goto(server.url)
    other.get_by_label("Message").fill("There")
    wait_until_stored(page, "There")
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(panel.get_by_label("Message")).to_have_value("There")
    panel.get_by_label("Message").fill("Here")
    wait_until_stored(page, "Here")
    other.get_by_label("Message").fill("Elsewhere")  # It has not had the focus, and is behind.
    expect(other.get_by_text("goes on as a copy")).to_be_visible()
    for window, draft in ((page, "Here"), (other, "Elsewhere")):
        window.reload()
        expect(window.get_by_label("Message")).to_have_value(draft)
        expect(finished(window).locator(".tokens")).to_have_text(ANSWER)


def limit_storage(page):
    """Refuses any large value. Under a real quota, the browser may refuse small ones after it."""
    page.add_init_script(
        """const { put } = IDBObjectStore.prototype;
        IDBObjectStore.prototype.put = function (...given) {
          if (JSON.stringify(given[0]).length < 1e6) return put.apply(this, given);
          this.transaction.abort();
          throw new DOMException("Too large", "QuotaExceededError");
        };"""
    )


def attach_more_than_fits(page, panel):
    attach(page, "large.png", saved(noise(800, 800)))
    expect(panel.get_by_role("alert")).to_contain_text("This browser's storage is full")


def expect_stored_after_all(page, panel, draft):
    expect(panel.get_by_role("alert")).to_have_count(0)
    page.reload()
    expect(panel.get_by_label("Message")).to_have_value(draft)


def test_the_browsers_own_quota_is_told(page, visit, server):
    devtools = page.context.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1_000_000})
    attach_more_than_fits(page, visit("chat"))
    assert page.evaluate("!dispatchEvent(new Event('beforeunload', {cancelable: true}))")


def test_a_full_store_is_told_and_the_chat_is_kept_until_there_is_room(page, visit):
    limit_storage(page)
    panel = visit("chat")
    attach_more_than_fits(page, panel)
    assert page.evaluate("!dispatchEvent(new Event('beforeunload', {cancelable: true}))")
    press(panel, "New chat")
    open_menu(panel, "Chats")
    panel.locator(".chats").get_by_text("large.png").click()
    panel.get_by_label("Message").fill("Smaller, then")
    press(panel, "Remove large.png")
    expect_stored_after_all(page, panel, "Smaller, then")


def test_a_change_during_a_save_that_fails_is_stored(page, visit):
    limit_storage(page)
    panel = visit("chat")
    attach_more_than_fits(page, panel)
    panel.get_by_role("button", name="Remove large.png").evaluate(
        """(remove, message) => {
          message.value = "Smaller, then";
          message.dispatchEvent(new Event("input"));  // This starts a save, with the picture.
          remove.click();
        }""",
        panel.get_by_label("Message").element_handle(),
    )
    expect_stored_after_all(page, panel, "Smaller, then")


def test_a_chat_that_does_not_fit_holds_up_no_other(page, visit):
    limit_storage(page)
    panel = visit("chat")
    attach_more_than_fits(page, panel)
    press(panel, "New chat")
    for draft in ("A small one", "Another", "And a third"):
        panel.get_by_label("Message").fill(draft)
        wait_until_stored(page, draft)
    expect(panel.get_by_role("alert")).to_contain_text("This browser's storage is full")


def test_a_picture_with_a_text_model_has_ways_on(page, visit, server):
    show_models(page, listed(server, "scripted", "reader", "seeing"))
    panel = visit("chat")
    model = panel.get_by_role("combobox", name="Model")
    attach(page)
    expect(model).to_have_value("seeing")  # And not the reader of documents, which comes first.
    expect(panel.get_by_text("scripted cannot see pictures, so the model is now")).to_be_visible()
    choose(panel, "Model", "scripted")
    say(panel, "What is it?")
    expect(panel.get_by_role("button", name="Switch to seeing")).to_be_focused()
    assert not [url for url in page.requests if "completions" in url]
    press(panel, "Go on without pictures")
    body = sent_by(panel, lambda: page.keyboard.press("Enter"))
    assert body["messages"][0]["content"] == "[A picture was left out here.]\nWhat is it?"
    expect(finished(panel).locator(".tokens")).to_have_text(ANSWER)
    expect(panel.get_by_text("gets this chat without the pictures")).to_be_visible()
    be_greedy(panel, 1)
    choose(panel, "Model", "seeing")
    body = sent_by(panel, lambda: say(panel, "And now?"))
    assert body["messages"][0]["content"][0]["type"] == "image_url"


def test_a_new_chat_leaves_the_model_that_a_picture_brought(page, visit):
    panel = visit("chat")
    attach(page)
    press(panel, "New chat")
    expect(panel.get_by_text("The model is now scripted, in place of seeing.")).to_be_visible()


def test_a_damaged_picture_is_named_in_plain_words(page, visit):
    page.refusals.add(400)
    panel = visit("chat")
    attach(page, "damaged.png", b"words")
    say(panel, "What is it?")
    expect(panel.get_by_role("alert")).to_have_text(re.compile(r"^The picture[^\[{]*\.$"))
    press(panel, "Remove damaged.png")
    expect(panel.get_by_label("Message")).to_have_value("What is it?")


def test_a_chat_that_outgrows_the_context_has_a_way_on(page, visit):
    page.refusals.add(400)
    panel = visit("chat")
    long_question = {"text": "word " * 3000, "pictures": []}
    header = STORED_HEADER | {"model": "scripted", "settings": {}}
    store(page, header, [[], long_question, STORED_PARTS[2]])
    page.reload()
    say(panel, "Go on")
    expect(panel.get_by_role("alert")).to_contain_text("context")
    body = sent_by(panel, lambda: press(panel, "Leave out the oldest half"))
    assert body["messages"] == [{"role": "user", "content": "Go on"}]
    expect(finished(panel, 2).locator(".tokens")).to_have_text(ANSWER)
    expect(panel.get_by_text("without its first exchange")).to_be_visible()
