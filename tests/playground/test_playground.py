"""The playground in Chromium: its frame, and the Chat, Pipelines, Images and Status tabs."""

import json
import math
import re
from importlib import resources

import httpx
import numpy as np
import pytest
from PIL import ImageOps
from playwright.sync_api import expect

from inferry.core.tasks import TASKS
from inferry.server.routes.playground import ASSETS
from tests.support import ENDLESS, eventually, image_part, noise, saved
from tests.support.playground import (
    ANSWER,
    HTML,
    be_greedy,
    choose,
    drawn_boxes,
    finished,
    give_file,
    on_its_side,
    overlapping_tags,
    picture_at,
    press,
    say,
)

PIXEL = 1 / 200  # Of a drawn picture, which is larger than this each way.


def percents(scope):
    return [float(text.strip("<%")) / 100 for text in scope.locator(".number").all_inner_texts()]


def test_only_the_listed_files_are_served_and_they_need_no_key(server):
    folder = resources.files("inferry.server") / "playground"
    assert {file.name for file in folder.iterdir()} == {"index.html", *ASSETS}
    with httpx.Client(base_url=server.url, trust_env=False) as keyless:
        for path in ("/", "/docs", *(f"/playground/{name}" for name in ASSETS)):
            policy = keyless.get(path).raise_for_status().headers["content-security-policy"]
            assert {"default-src 'none'", "frame-ancestors 'none'"} < set(policy.split("; "))
            assert "unsafe" not in policy
        for name in ("index.html", "..%2Fapp.py", "absent.js"):
            assert keyless.get(f"/playground/{name}").status_code == 404


def test_the_key_the_keyboard_and_the_reference(page, server):
    page.refusals.add(401)
    page.goto(server.url)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.type("wröng東\n")
    expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
    for unfit in ("a\x01b", "a" * 100_000):
        page.get_by_label("API key").fill(unfit)
        page.keyboard.press("Enter")
        assert page.evaluate("sessionStorage.getItem('inferry-key')") == "wröng東"
    page.get_by_label("API key").fill("")
    page.keyboard.type(f"{server.key}\n")
    expect(page.get_by_label("Message")).to_be_visible()
    page.reload()
    expect(page.get_by_label("Message")).to_be_visible()
    assert page.evaluate("[sessionStorage.length, localStorage.length]") == [1, 0]
    page.keyboard.press("Tab")
    for key, name in [("ArrowRight", "Documents"), ("End", "Status"), ("ArrowRight", "Chat")]:
        page.keyboard.press(key)
        expect(page.get_by_role("tab", name=name, selected=True)).to_be_focused()
        expect(page.get_by_role("tabpanel")).to_have_accessible_name(name)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="POST /v1/ocr")).to_be_visible()
    expect(page.get_by_role("cell", name="page_images")).to_be_visible()


def test_under_a_proxy_s_prefix(page, server):
    def forward(route):
        headers = route.request.headers | {"Authorization": f"Bearer {server.key}"}
        route.fulfill(
            response=route.fetch(url=route.request.url.replace("/llm", ""), headers=headers)
        )

    page.route("**/llm/**", forward)
    page.goto(f"{server.url}/llm/")
    say(page, "Hello")
    expect(finished(page).locator(".tokens")).to_have_text(ANSWER)
    assert all(url.startswith(f"{server.url}/llm/") for url in page.requests)
    page.unroute_all(behavior="ignoreErrors")  # The reply's Markdown may still be on its way.


def test_light_dark_and_a_phone(page, visit):
    def luminance(name):
        colour = page.evaluate(f"getComputedStyle(document.body).{name}")
        levels = [(int(level) / 255) ** 2.2 for level in re.findall(r"\d+", colour)]
        return np.dot(levels, [0.2126, 0.7152, 0.0722]) + 0.05

    page.set_viewport_size({"width": 360, "height": 700})
    for name in ("chat", "documents", "pipelines", "images", "status"):
        assert visit(name).evaluate("(panel) => panel.scrollWidth") == 360, name
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert luminance("backgroundColor") / luminance("color") > 7
    page.emulate_media(color_scheme="dark")
    assert luminance("color") / luminance("backgroundColor") > 7


def test_chat_keeps_html_as_text_and_characters_whole(page, visit):
    panel = visit("chat")
    panel.get_by_label("Message").fill(HTML)
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("more\n")
    reply = finished(panel)
    assert panel.locator(".question p").text_content() == f"{HTML}\nmore"
    assert reply.locator(".tokens").text_content() == ANSWER
    spans = reply.locator(".tokens span").count()
    assert int(re.search(r"(\d+) tokens", reply.locator(".facts").inner_text())[1]) > spans > 10
    panel.get_by_text("Markdown", exact=True).click()
    expect(reply.get_by_role("heading")).to_have_text("Hi 東京🙂")
    expect(reply.locator(".prose p")).to_have_text(
        [f"Bold {HTML}", "![a](/x.png) [b](javascript:alert(2))"]
    )
    assert panel.locator(".log :is(img, a)").count() == 0
    with page.expect_request("**/chat/completions") as sent:
        say(panel, "Again")
    said = [message["content"] for message in sent.value.post_data_json["messages"]]
    assert said == [f"{HTML}\nmore", ANSWER, "Again"]


def test_markdown(page, visit):
    cases = {
        "a *b* __c__ `<d>` ~~e~~": (
            "<p>a <em>b</em> <strong>c</strong> <code>&lt;d&gt;</code> <del>e</del></p>"
        ),
        "*a **b** c* **d *e***": (
            "<p><em>a <strong>b</strong> c</em> <strong>d <em>e</em></strong></p>"
        ),
        "~" * 70000 + "\na": "<pre><code>a</code></pre>",
        r"2 * 3 * a_b_c \*d\*": "<p>2 * 3 * a_b_c *d*</p>",
        "3. a\n   - b\n\n4. c": (
            '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'
        ),
        "a\n```py\n# *b*\n\n<c>": "<p>a</p><pre><code># *b*\n\n&lt;c&gt;</code></pre>",
        "> ## a\n---": "<blockquote><h3>a</h3></blockquote><hr>",
        "a | b\n-|-:\n1 | \\|": (
            '<div class="scroll"><table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
            '<tbody><tr><td>1</td><td class="right">|</td></tr></tbody></table></div>'
        ),
        "[a](https://b.test)": (
            '<p><a href="https://b.test" title="https://b.test" target="_blank" '
            'rel="noreferrer">a</a></p>'
        ),
        "[a](JavaScript:b) ![c](https://d.test)": "<p>[a](JavaScript:b) ![c](https://d.test)</p>",
        "<!-- a -->": "<p>&lt;!-- a --&gt;</p>",
        "<script>a</script>": "<p>&lt;script&gt;a&lt;/script&gt;</p>",
        "<javascript:a> [b](java&#115;cript:c) [d](//e.test) [f]()": (
            "<p>&lt;javascript:a&gt; [b](javascript:c) [d](//e.test) <a>f</a></p>"
        ),
        "A\n=\n\n&copy; a  \nb\n\n    c": "<h2>A</h2><p>© a\nb</p><pre><code>c</code></pre>",
    }
    visit("chat")
    *drawn, deep = page.evaluate(
        """async (texts) => {
          const { markdown } = await import("./playground/markdown.js");
          const html = [];
          for (const text of texts) {
            html.push((await markdown(text)).map((node) => node.outerHTML).join(""));
          }
          return html;
        }""",
        [*cases, ">" * 50000 + "end"],
    )
    assert drawn == list(cases.values())
    assert "end" in deep


def test_the_markdown_route_needs_the_key_and_is_no_part_of_the_api(server):
    body = {"text": "<!-- picture -->\n\n\\<!-- read -->", "notes": True}
    assert server.post("/playground/markdown", **body).json() == [
        {"tag": "p", "children": ["picture"], "attributes": {"class": "note"}},
        {"tag": "p", "children": ["<!-- read -->"], "attributes": {}},
    ]
    table = '<table><tr><script colspan="2" onclick="a">&lt;b&gt;</script></tr></table>'
    (drawn,) = server.post("/playground/markdown", text=table, notes=True).json()
    (cell,) = drawn["children"][0]["children"][0]["children"]
    assert cell == {"tag": "td", "children": ["<b>"], "attributes": {"colspan": "2"}}
    keyless = httpx.post(f"{server.url}/playground/markdown", json=body, trust_env=False)
    assert keyless.status_code == 401
    assert not [path for path in server.get("/openapi.json")["paths"] if "playground" in path]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("*a* " + "b" * 2**17, id="long"),
        pytest.param("- a\n" * 20000, id="many blocks"),
        pytest.param("*a* " * 20000, id="many marks"),
        pytest.param(">" * 17 + "a", id="deep blocks"),
        pytest.param("*" * 2000 + "a" + "*" * 2000, id="deep emphasis"),
        pytest.param("|a" * 256 + "\n" + "|-" * 256 + "\n" + "a\n" * 256, id="empty cells"),
        pytest.param("[a]: https://b.test\n[a]", id="a reference"),
    ],
)
def test_markdown_that_would_be_costly_stays_plain_text(server, text):
    (paragraph,) = server.post("/playground/markdown", text=text).json()
    assert (paragraph["tag"], "".join(paragraph["children"])) == ("p", text)


def test_a_streaming_reply_is_parsed_only_while_its_markdown_is_shown(page, visit, server):
    def parse_requests():
        return [url for url in page.requests if url.endswith("/playground/markdown")]

    panel = visit("chat")
    choose(panel, "Model", "endless")
    be_greedy(panel)
    say(panel, "Go on")
    expect(panel.locator("[aria-busy] .facts")).to_contain_text("tokens/s")
    assert parse_requests() == []
    panel.get_by_text("Markdown", exact=True).click()
    prose = panel.locator("[aria-busy] .as-markdown")
    expect(prose).not_to_be_empty()
    expect(prose).not_to_have_text(prose.text_content())  # It keeps growing.
    assert len(parse_requests()) >= 2
    press(panel, "Stop")
    eventually(lambda: not server.get("/v1/jobs")["data"])


def test_a_reply_is_plain_text_where_the_server_cannot_parse_it(page, visit):
    page.refusals.add(503)
    page.route("**/playground/markdown", lambda route: route.fulfill(status=503))
    panel = visit("chat")
    panel.get_by_text("Markdown", exact=True).click()
    say(panel, "Hello")
    expect(finished(panel).locator(".prose p")).to_have_text([ANSWER])
    assert panel.locator(".log :is(img, a, h2)").count() == 0


def test_reasoning_is_quoted_above_the_answer(page, visit):
    deltas = [{"reasoning_content": "*Hm*"}, {"content": "**Yes**"}]
    events = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas]
    stream = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
    page.route("**/chat/completions", lambda route: route.fulfill(body=stream))
    panel = visit("chat")
    panel.get_by_text("Markdown", exact=True).click()
    say(panel, "Well?")
    reply = finished(panel)
    expect(reply.locator("blockquote em")).to_have_text("Hm")
    expect(reply.locator("blockquote + .prose strong")).to_have_text("Yes")


def test_an_image_s_answer_is_coloured_by_the_model_s_probabilities(page, visit, server):
    panel = visit("chat")
    image = saved(noise(80, 50))
    be_greedy(panel, 12)
    give_file(page, "drop", "other.png", "image/png", saved(noise(9, 9)))
    press(panel, "Remove other.png")
    give_file(page, "paste", "noise.png", "image/png", image)
    expect(panel.get_by_alt_text("noise.png")).to_be_visible()
    say(panel, "What?")
    reply = finished(panel)
    messages = [{"role": "user", "content": [image_part(image), {"type": "text", "text": "What?"}]}]
    asked = {"temperature": 0, "max_tokens": 12, "logprobs": True, "top_logprobs": 5}
    (choice,) = server.post("/v1/chat/completions", messages=messages, **asked).json()["choices"]
    assert reply.locator(".tokens").text_content() == choice["message"]["content"]
    expect(reply.locator(".facts")).to_contain_text(re.compile("^seeing .* the token limit"))
    entries = iter(choice["logprobs"]["content"])
    page.keyboard.press("Shift+Tab")  # To the reply's Copy button,
    page.keyboard.press("Shift+Tab")  # and on to its tokens.
    bands = set()
    for _ in range(reply.locator(".tokens span").count()):
        tokens = [(each, next(entries)) for each in reply.locator(".alternatives ol").all()]
        for shown, entry in tokens:
            likely = [math.exp(each["logprob"]) for each in entry["top_logprobs"]]
            assert percents(shown) == pytest.approx(likely, abs=0.001)
        joint = math.exp(sum(entry["logprob"] for _, entry in tokens))
        band = len([least for least in (0.9, 0.6, 0.3, 0.1) if joint < least])
        bands.add(band)
        assert reply.locator(".current").get_attribute("data-band") == str(band)
        page.keyboard.press("ArrowRight")
    colour = "(all) => all.map((each) => getComputedStyle(each).backgroundColor)"
    legend = panel.locator(".swatch").evaluate_all(colour)
    assert len(set(legend)) == 5
    assert set(reply.locator(".tokens span").evaluate_all(colour)) == {legend[at] for at in bands}
    assert len(bands) > 1
    page.keyboard.press("Escape")
    expect(reply.locator(".alternatives")).to_be_hidden()


def test_stop_keeps_the_text_and_ends_the_job(page, visit, server):
    def cancelled_jobs():
        models = {each["model"]: each for each in server.get("/v1/system")["models"]}
        return models["endless"]["statistics"]["cancelled_jobs"]

    before = cancelled_jobs()
    panel = visit("chat")
    choose(panel, "Model", "endless")
    be_greedy(panel)
    stops = [lambda: press(panel, "Stop"), lambda: page.keyboard.press("Escape")]
    for turn, stop in enumerate(stops, 1):
        say(panel, "Go on")
        expect(panel.locator("[aria-busy] .facts")).to_contain_text("tokens/s")
        so_far = panel.locator("[aria-busy] .tokens").text_content()
        stop()
        reply = finished(panel, turn)
        assert reply.locator(".tokens").text_content().startswith(so_far)
        expect(reply.locator(".facts")).to_contain_text("stopped")
        eventually(lambda: not server.get("/v1/jobs")["data"])
    assert cancelled_jobs() == before + 2


def test_a_refused_message_comes_back_with_the_reason(page, visit):
    page.refusals.add(400)
    panel = visit("chat")
    long = "word " * 3000 + "end"
    say(panel, long)
    expect(panel.get_by_role("alert")).to_contain_text("context")
    expect(panel.get_by_label("Message")).to_have_value(long)
    for label, typed in (("Seed", str(2**53 + 1)), ("Max tokens", "1e")):
        panel.get_by_text("Settings").click()
        panel.get_by_label(label).press_sequentially(typed)
        page.keyboard.press("Escape")
        say(panel, "Hi")
        expect(panel.get_by_role("alert")).to_contain_text(f"{label}: ")
        expect(panel.get_by_label("Message")).to_have_value("Hi")


def run_task(panel):
    """Gives the request's body, and its outputs."""
    with panel.page.expect_response("**/pipelines/*") as answered:
        press(panel, "Run")
    expect(panel.get_by_role("button", name="Run")).to_be_visible()
    expect(panel.get_by_text("JSON", exact=True)).to_be_visible()
    return answered.value.request.post_data_json, answered.value.json()["outputs"]


def test_entities_and_answers_are_marked_by_code_points(visit):
    panel = visit("pipelines")
    text = f"🙂🙂 Élan in 東京 𝒳 and {HTML} the object"
    tasks = panel.get_by_label("Task").locator("option").all()
    assert {task.get_attribute("value") for task in tasks} == set(TASKS)
    assert all(re.fullmatch(r"[A-Z][a-z]+( [a-z']+)+", task.inner_text()) for task in tasks)
    panel.get_by_role("textbox").fill(text)
    _, (found,) = run_task(panel)
    assert len(found) > 3
    assert panel.locator("mark").all_text_contents() == [each["word"] for each in found]
    assert panel.locator(".marked").text_content() == text
    assert set(panel.locator(".tag").all_inner_texts()) <= {"Person", "Place", "Organization"}
    assert panel.locator("img").count() == 0
    choose(panel, "Task", "question-answering")
    panel.get_by_label("Context").fill(text)
    _, (found,) = run_task(panel)
    assert panel.locator("mark").text_content() == found[0]["answer"]


@pytest.mark.parametrize("kind", ["JPEG", "WEBP"])
def test_detected_boxes_lie_on_a_turned_photo(page, visit, kind):
    panel = visit("pipelines")
    choose(panel, "Task", "object-detection")
    give_file(page, "drop", "photo", f"image/{kind.lower()}", on_its_side(noise(90, 60), kind))
    expect(panel.get_by_alt_text("photo")).to_be_visible()
    panel.get_by_label("Threshold").fill("0")
    body, (found,) = run_task(panel)
    seen = ImageOps.exif_transpose(picture_at(body["inputs"][0])).size
    drawn = panel.locator(".boxed img").bounding_box()
    assert drawn["width"] / drawn["height"] == pytest.approx(seen[0] / seen[1], abs=0.01)
    boxes = [[each["box"][side] for side in ("xmin", "ymin", "xmax", "ymax")] for each in found]
    assert boxes
    expected = np.divide(boxes, seen * 2).clip(0, 1)
    np.testing.assert_allclose(drawn_boxes(panel.locator(".boxed")), expected, atol=PIXEL)
    assert overlapping_tags(panel.locator(".boxed")) == []
    panel.locator(".score").last.focus()
    expect(panel.locator(".box.lit span span")).to_be_visible()


def test_the_other_tasks(page, visit):
    panel = visit("pipelines")
    for task in ("text-classification", "text-ranking", "image-classification"):
        choose(panel, "Task", task)
        if task.startswith("image"):
            give_file(page, "paste", "photo", "image/png", saved(noise(40, 40)))
            expect(panel.get_by_alt_text("photo")).to_be_visible()
        _, (found,) = run_task(panel)
        assert len(found) >= 3
        assert percents(panel) == pytest.approx([each["score"] for each in found], abs=0.001)
    choose(panel, "Task", "zero-shot-classification")
    _, (found,) = run_task(panel)
    expect(panel.locator(".label")).to_have_text(found["labels"])
    choose(panel, "Task", "feature-extraction")
    expect(panel.get_by_role("combobox", name="Model")).to_have_value("embedder")
    vectors = np.array(run_task(panel)[1])
    shown = np.array(panel.locator(".heat").all_inner_texts(), float).reshape(3, 3)
    np.testing.assert_allclose(shown, vectors @ vectors.T, atol=0.0051)


def test_an_output_stays_beside_an_error_and_after_another_task(page, visit):
    page.set_viewport_size({"width": 360, "height": 500})  # The output begins below this screen.
    panel = visit("pipelines")
    choose(panel, "Task", "zero-shot-classification")
    _, (found,) = run_task(panel)
    expect(panel.locator(".label").last).to_be_in_viewport()
    panel.get_by_role("textbox", name="Labels").fill(" , ")
    press(panel, "Run")
    expect(panel.get_by_role("alert")).to_have_text("Give at least one label.")
    expect(panel.locator(".label")).to_have_text(found["labels"])
    choose(panel, "Task", "image-classification")
    give_file(page, "drop", "photo", "image/png", saved(noise(40, 40)))
    expect(panel.get_by_alt_text("photo")).to_be_visible()
    run_task(panel)
    before = percents(panel)
    give_file(page, "drop", "notes.txt", "text/plain", b"words")
    expect(panel.get_by_role("alert")).to_contain_text("notes.txt is not an image")
    assert percents(panel) == before
    choose(panel, "Task", "zero-shot-classification")
    expect(panel.locator(".label")).to_have_text(found["labels"])


def test_an_empty_state_gives_the_command_and_loads_a_table_s_model(visit):
    panel = visit("pipelines")
    choose(panel, "Task", "tabular-regression")
    expect(panel.locator(".empty")).to_contain_text("inferry serve -m ./model.onnx")
    expect(panel.get_by_role("button", name="Run")).to_be_hidden()
    press(panel, "Load line")
    panel.get_by_role("textbox", name="Rows").fill("5, 3, 1, 0.2\n[6, 3, 5, 2]")
    body, found = run_task(panel)
    assert body["inputs"] == [[5, 3, 1, 0.2], [6, 3, 5, 2]]
    expect(panel.locator(".prediction .facts")).to_have_text(["5, 3, 1, 0.2", "6, 3, 5, 2"])
    shown = [float(text) for text in panel.locator(".value").all_inner_texts()]
    assert shown == pytest.approx(found, rel=1e-5)
    choose(panel, "Task", "tabular-classification")
    press(panel, "Load species")
    _, (found,) = run_task(panel)
    expect(panel.locator(".label")).to_have_text([str(each["label"]) for each in found])


def test_image_generation_shows_progress_stops_and_draws(visit, server):
    # The worker imports PyTorch and diffusers, which can take minutes on a busy machine.
    server.http.post("/v1/models/load", json={"model": "painter"}, timeout=600).raise_for_status()
    panel = visit("images")
    for label, value in {"Size": "256x256", "Steps": "1000", "Seed": "7", "Prompt": HTML}.items():
        panel.get_by_label(label, exact=True).fill(value)
    panel.page.keyboard.press("Enter")
    expect(panel.get_by_role("status")).to_have_text(
        re.compile(r"Denoising, step [1-9]\d* of 1000")
    )
    expect(panel.get_by_role("progressbar")).to_have_attribute("max", "1000")
    press(panel, "Stop")
    eventually(lambda: not server.get("/v1/jobs")["data"])
    panel.get_by_label("Size").fill("32 × 16")
    panel.get_by_label("Steps").fill("2")
    panel.get_by_role("button", name="Generate").dblclick()  # The second click lands on Stop.
    shown = picture_at(panel.get_by_alt_text(HTML).get_attribute("src"))
    body = {"prompt": HTML, "size": "32x16", "steps": 2, "seed": 7, "response_format": "b64_json"}
    (again,) = server.post("/v1/images/generations", **body).json()["data"]
    assert shown.tobytes() == picture_at("," + again["b64_json"]).tobytes()
    expect(panel.locator("figcaption p").first).to_have_text(HTML)


def test_status_cancels_unloads_and_loads(page, visit, server):
    page.refusals.add(409)
    job = "a/<b>?#"
    with server.send("/v1/completions", job, model="endless", prompt="Hi", **ENDLESS) as connection:
        eventually(lambda: server.job_state(job) == "decode")
        panel = visit("status")
        system = server.get("/v1/system")
        (pid,) = (each["pid"] for each in system["workers"] if each["model"] == "endless")
        row = panel.get_by_role("table", name="Models").get_by_role("row", name="endless")
        expect(row).to_contain_text(re.compile(rf"Busy.*{pid}\d+\sMiB.*1 job"))
        total = str(system["budget"]["total_bytes"])
        expect(panel.get_by_role("meter")).to_have_attribute("aria-valuemax", total)
        press(panel, "Unload endless")
        expect(panel.get_by_role("alert")).to_contain_text("unfinished jobs")
        press(panel, f"Cancel {job}")
        assert b" 200 " in connection.recv(20)
    expect(panel.get_by_text("Nothing is running.")).to_be_visible()
    press(panel, "Unload endless")
    expect(row).to_contain_text("Not loaded")
    page.keyboard.press("Enter")  # The button has kept the focus.
    expect(row).to_contain_text("Ready")


def test_a_double_click_cancels_one_job(page, visit, server):
    def start(job):
        connection = server.send("/v1/completions", job, model="endless", prompt="Hi", **ENDLESS)
        eventually(lambda: server.job_state(job) == "decode")
        return connection

    page.clock.set_fixed_time("2030-01-01")  # A cancelled job's row stays only for some seconds.
    with start("cmpl-first"), start("cmpl-second"):
        panel = visit("status")
        rows = panel.get_by_role("table", name="Jobs").locator("tbody tr")
        expect(rows).to_have_text([re.compile("Completion.*Writing the reply")] * 2)
        before = server.get("/v1/jobs")["data"]
        panel.get_by_role("button", name="Cancel cmpl-first").hover()
        for count in (1, 2, 1):  # A double click with a pause in it, and then a click too slow.
            page.mouse.down(click_count=count)
            page.mouse.up(click_count=count)
            expect(rows.first).to_contain_text("Cancelled")
        assert len([url for url in page.requests if url.endswith("/cancel")]) == 1
        assert server.job_state("cmpl-second") == "decode"
        late_list = {"data": [job | {"seconds": 999} for job in before]}
        page.route("**/v1/jobs", lambda route: route.fulfill(json=late_list))
        expect(rows.last).to_contain_text("999 s")
        expect(rows.first).to_contain_text("Cancelled")
    eventually(lambda: not server.get("/v1/jobs")["data"])


def test_polling_rests_while_unseen(page, visit):
    def polls_in_a_minute():
        before = page.evaluate("polls")
        page.clock.run_for(60_000)
        return page.evaluate("polls") - before

    def hide(hidden):
        page.evaluate(
            """(value) => {
              Object.defineProperty(document, "hidden", { value, configurable: true });
              document.dispatchEvent(new Event("visibilitychange"));
            }""",
            hidden,
        )

    page.clock.install()
    page.add_init_script(
        """window.polls = 0;
        const real = fetch;
        window.fetch = (path, options) => {
          if (path === "v1/system") polls += 1;
          return real(path, options);
        };"""
    )
    visit("status")
    assert polls_in_a_minute() > 0
    hide(True)
    assert polls_in_a_minute() == 0
    with page.expect_response("**/v1/system"):
        hide(False)
        page.clock.run_for(60_000)
    page.get_by_role("tab", name="Chat").click()
    assert polls_in_a_minute() == 0
