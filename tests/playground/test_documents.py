"""The Documents tab, and the stream of pages that it reads."""

import functools
import json
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from inferry.batch.profile import BUILT_IN
from inferry.server.routes.ocr import WORKING_BYTES
from tests.support import data_uri, eventually, pages, saved
from tests.support.playground import (
    HTML,
    choose,
    downloaded,
    drawn_boxes,
    give_file,
    on_its_side,
    overlapping_tags,
    picture_at,
    press,
)

PIXEL = 1 / 200  # Of a drawn picture, which is larger than this each way.
SHARES = [(0.1, 0.05, 0.5, 0.2), (0.1, 0.3, 0.9, 0.4), (0.1, 0.5, 0.9, 0.8)]  # The reader's boxes.
LONG = 400  # Pages that no test waits for.


def pdf(*kinds, **options):
    return pages.make_pdf(*kinds, **options)[0]


@functools.cache
def book():
    return pdf(*[pages.typewritten] * LONG)


def drop_pdf(page, name, data):
    give_file(page, "drop", name, "application/pdf", data)


def set_up(panel, *, text_layer="never", page_ranges=""):
    panel.get_by_text("Settings").click()
    choose(panel, "A PDF's own text", text_layer)
    panel.get_by_role("textbox", name="Pages").fill(page_ranges)
    panel.page.keyboard.press("Escape")


def has_read(panel, words):
    expect(panel.get_by_role("status")).to_contain_text(f"Read {words} · ")


def uploads(page):
    return len([url for url in page.requests if url.endswith("/v1/ocr")])


def test_a_pdf_is_sent_once_to_the_model_that_was_made_for_it(page, visit):
    panel = visit("documents")
    expect(panel.get_by_role("combobox", name="Model")).to_have_value("reader")
    set_up(panel)
    drop_pdf(page, "a.pdf", pdf(pages.table, pages.blank))
    has_read(panel, "2 of 2 pages")
    assert uploads(page) == 1
    expect(panel.locator(".page header h2")).to_have_text(["Page 1", "Page 2"])
    first = panel.locator(".page").first
    np.testing.assert_allclose(drawn_boxes(first)[:3], SHARES, atol=PIXEL)
    assert overlapping_tags(first.locator(".boxed")) == []
    expect(first.locator(".prose > :is(h2, p)")).to_contain_text(["Harbour notes", f"2 * 3 {HTML}"])
    expect(first.locator("td")).to_contain_text(["A|B", "7"])
    assert first.locator("img").count() == 1
    expect(panel.locator(".page").last).to_contain_text("This page is blank.")
    panel.get_by_text("Blocks", exact=True).click()
    table = first.get_by_role("listitem").nth(2)
    expect(table).to_contain_text("read by the model")
    table.focus()
    expect(first.locator(".box.lit")).to_have_text("3 Table", use_inner_text=True)


def test_a_document_is_one_job_that_can_be_cancelled_and_continued(page, visit, server):
    panel = visit("documents")
    set_up(panel)
    drop_pdf(page, "book.pdf", book())
    expect(panel.get_by_role("status")).to_have_text(re.compile(rf"Read [1-9]\d* of {LONG} pages…"))
    drop_pdf(page, "other.pdf", b"%PDF-1.4")
    expect(panel.get_by_role("alert")).to_contain_text("“book.pdf” is still being read.")

    def jobs_with_a_page():
        jobs = server.get("/v1/jobs")
        return any(job.get("parent") for job in jobs["data"]) and jobs

    # Between two pages the list has no page's job to hide, so the tab gets one that has.
    jobs = eventually(jobs_with_a_page)
    page.route("**/v1/jobs", lambda route: route.fulfill(json=jobs))
    page.get_by_role("tab", name="Status").click()
    rows = page.get_by_role("table", name="Jobs").locator("tbody tr")
    expect(rows).to_have_text([re.compile(rf"Document.*Reading pages[1-9]\d* of {LONG} pages")])
    rows.get_by_role("button").click()
    page.get_by_role("tab", name="Documents").click()
    expect(panel.get_by_role("status")).to_contain_text("stopped")
    eventually(lambda: not server.get("/v1/jobs")["data"])

    def numbers():
        return [each["number"] for each in json.loads(downloaded(panel, "Save .json"))["pages"]]

    before = numbers()
    with page.expect_request("**/v1/ocr") as sent:
        panel.get_by_role("button", name="Read the rest").dblclick()
    assert sorted(before + sent.value.post_data_json["pages"]) == list(range(1, LONG + 1))
    expect(panel.locator(".page").nth(len(before))).to_be_visible()
    press(panel, "Stop")
    eventually(lambda: not server.get("/v1/jobs")["data"])
    after = numbers()
    assert after == sorted(set(after))
    assert set(after) > set(before)
    assert downloaded(panel, "Save .md").count("Harbour notes") >= len(after)


def test_a_turned_tiff_is_shown_upright_and_stays_after_wrong_files(page, visit):
    page.refusals.add(400)
    panel = visit("documents")
    upright = Image.new("L", (1000, 2000), "white")
    upright.paste("black", (100, 100, 500, 400))  # Where the reader finds its title.
    file = {"name": "a.tif", "mimeType": "image/tiff", "buffer": on_its_side(upright, "TIFF")}
    panel.locator("[type=file]").set_input_files(file)
    has_read(panel, "1 of 1 page")
    shown = picture_at(panel.get_by_alt_text("Page 1").get_attribute("src"))
    assert shown.size == (800, 1600)
    ink = shown.convert("L").point(lambda level: level < 128).getbbox()
    np.testing.assert_allclose(drawn_boxes(panel)[0], np.divide(ink, shown.size * 2), atol=PIXEL)
    wrong_files = {
        "b.pdf": b"%PDF-1.4",
        "notes.txt": b"words",
        "empty.pdf": b"",
        "cut.png": saved(pages.picture(pages.prose)[0])[:2000],
    }
    for name, data in wrong_files.items():
        give_file(page, "drop", name, "", data)
        expect(panel.get_by_role("alert")).to_contain_text(f"“{name}”")
        if name == "notes.txt":
            expect(panel.get_by_role("alert")).to_contain_text("is no PDF and no PNG, JPEG")
        expect(panel.locator("strong").first).to_have_text("a.tif")
        expect(panel.get_by_role("heading", name="Harbour notes")).to_be_visible()
    assert "Harbour notes" in downloaded(panel, "Save .md")


def test_a_locked_pdf_asks_for_its_password(page, visit, server):
    page.refusals.add(400)
    panel = visit("documents")
    set_up(panel, page_ranges="2")
    drop_pdf(page, "locked.pdf", pdf(pages.table, pages.blank, encrypt="open sesame"))
    expect(panel.get_by_role("alert")).to_contain_text("“locked.pdf” needs a password.")
    page.keyboard.type("barley\n")
    expect(panel.get_by_role("alert")).to_contain_text("That is not the password")
    page.keyboard.type("open sesame\n")
    has_read(panel, "1 of 1 page")
    expect(panel.locator(".page header h2")).to_have_text(["Page 2"])
    assert "sesame" not in server.log + page.evaluate("JSON.stringify({...localStorage})")


def test_origins_flags_merged_cells_and_running_headers(page, visit):
    cells = {
        "rows": [["Boats", ""], ["<b>", "7"]],
        "header_rows": 1,
        "merges": [{"row": 0, "column": 0, "rows": 1, "columns": 2}],
    }
    blocks = [
        {"label": "page_header", "text": "Harbour Gazette", "origin": "layer"},
        {"label": "table", "text": "Boats", "table": cells, "origin": "checked"},
    ]
    blocks = [block | {"box": None, "confidence": None} for block in blocks]
    read = {"number": 1, "blocks": blocks, "flags": ["uncovered", "mismatch"], "confidence": None}
    events = [
        {"type": "document", "page_numbers": [1]},
        {"type": "page", "page": read | {"rotation": 90}, "markdown": ""},
    ]
    stream = "".join(f"data: {event}\n\n" for event in [*map(json.dumps, events), "[DONE]"])
    page.route("**/v1/ocr", lambda route: route.fulfill(body=stream))
    panel = visit("documents")
    drop_pdf(page, "a.pdf", b"")
    expect(panel.locator("td")).to_have_text(["<b>", "7"])
    expect(panel.locator("th")).to_have_attribute("colspan", "2")
    expect(panel.locator(".flag")).to_have_text(
        ["Some of the page may be missing", "The model and the PDF's own text disagree"]
    )
    expect(panel.locator("header span.facts")).to_contain_text("turned by 90°")
    expect(panel.locator(".blocks .facts")).to_contain_text(["the PDF's own text", "checked"])
    assert "Gazette" not in downloaded(panel, "Save .md")
    panel.get_by_text("Settings").click()
    panel.get_by_label("Keep running headers").check()
    expect(panel.locator(".prose")).to_contain_text("Harbour Gazette")
    page.keyboard.press("Escape")
    assert "Gazette" in downloaded(panel, "Save .md")
    assert uploads(page) == 1


def test_the_route_takes_every_built_in_profile(server):
    blank = data_uri(pdf(pages.blank))
    for profile in BUILT_IN:
        assert server.post("/v1/ocr", document=blank, profile=profile).status_code == 200, profile


def test_pages_that_no_reading_gives_are_refused(server):
    for block in ({"level": 10**9}, {"table": {"rows": []}}, {"table": {"rows": [[], ["a"]]}}):
        page = {"number": 1, "blocks": [{"label": "list_item", "text": "a"} | block]}
        assert server.post("/playground/pages", pages=[page]).status_code == 400


def test_a_stream_has_what_the_whole_reply_has(server):
    document = data_uri(pdf(pages.table, pages.blank, pages.typewritten))
    body = {"document": document, "pages": "2-", "page_images": True, "text_layer": "never"}
    whole = server.post("/v1/ocr", **body).json()
    assert whole["model"] == "reader"
    opening, *read, done, last = server.events("/v1/ocr", **body)
    read.sort(key=lambda event: event["page"]["number"])
    assert (opening.pop("type"), opening.pop("page_numbers")) == ("document", [2, 3])
    assert (done.pop("type"), last) == ("done", "[DONE]")
    gathered = {
        "pages": [event["page"] for event in read],
        "page_images": [event["page_image"] for event in read],
    }
    assert opening | gathered | done == whole
    assert [event["markdown"] for event in read] == ["", whole["markdown"]]
    damaged = server.post("/v1/ocr", document=data_uri(b"%PDF-1.4"), stream=True)
    assert damaged.status_code == 400


@pytest.mark.parametrize("how", ["cancel", "leave"])
def test_a_stream_ends_with_its_job(server, how):
    document = data_uri(book())
    body = {"document": document, "stream": True, "text_layer": "never"}
    with server.http.stream(
        "POST", "/v1/ocr", json=body, headers={"X-Request-Id": "book"}
    ) as reply:
        lines = (line for line in reply.iter_lines() if line.startswith("data: {"))
        assert json.loads(next(lines)[6:])["page_count"] == LONG
        parts = eventually(lambda: server.get("/v1/jobs")["data"][1:])
        assert {job["parent"] for job in parts} == {"book"}
        if how == "cancel":
            server.post("/v1/jobs/book/cancel").raise_for_status()
            *_, last = lines
            assert json.loads(last[6:])["error"]["code"] == "cancelled"
    eventually(lambda: not server.get("/v1/jobs")["data"])
    eventually(lambda: server.get("/v1/system")["budget"]["request_bytes"] == 0)


def test_page_images_are_opt_in_and_counted(server):
    body = {"model": "reader", "document": data_uri(saved(Image.new("RGB", (60, 40), "white")))}
    plain = server.post("/v1/ocr", **body).json()
    reply = server.post("/v1/ocr", **body, page_images=True).json()
    assert [picture_at(uri).size for uri in reply.pop("page_images")] == [(60, 40)]
    assert reply == plain
    blank = data_uri(pdf(*[pages.blank] * LONG))  # Blank pages make no model calls.
    with server.send("/v1/ocr", "book", model="reader", document=blank, page_images=True):
        without = WORKING_BYTES + 8 * len(blank)
        eventually(lambda: server.get("/v1/system")["budget"]["request_bytes"] > without)
    eventually(lambda: server.get("/v1/system")["budget"]["request_bytes"] == 0)
