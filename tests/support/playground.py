"""Chromium on a server's pages, and the models that the playground's tests serve."""

import base64
import contextlib
import io
import json
import os
import shutil

import numpy as np
import skl2onnx
import torch
import transformers
from PIL import ExifTags, Image
from playwright.sync_api import expect
from sklearn import datasets, linear_model

from tests.support import diffusion, encoders, saved, twins

# The shell is the same engine without the browser's own window, which is costly to draw.
USUAL_CHROMIUM = shutil.which("chromium-headless-shell") or "chromium"
CHROMIUM = shutil.which(os.environ.get("CHROMIUM", USUAL_CHROMIUM))
TIMEOUT_MILLISECONDS = 60_000  # It only keeps a broken test from hanging.
DISABLED_FEATURES = [
    # Each new window would start processes for an address bar and a spare page that nobody sees.
    "InitialWebUI",
    "PreloadTopChromeWebUI",
    "SpareRendererForSitePerProcess",
    "WebUIOmniboxAimPopup",
    "WebUIOmniboxFullPopup",
    "WebUIOmniboxPopup",
    "WebUIReloadButton",
    # This list replaces Playwright's own, of which these keep a test steady and off the network.
    "AimEnabled",
    "AvoidUnnecessaryBeforeUnloadCheckSync",
    "DestroyProfileOnBrowserClose",
    "HttpsUpgrades",
    "LensOverlay",
    "MediaRouter",
    "NetworkTimeServiceQuerying",
    "OptimizationHints",
    "PaintHolding",
    "PreconnectToSearch",
]
FLAGS = [
    f"--disable-features={','.join(DISABLED_FEATURES)}",
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]
HTML = "<img src=x onerror=alert(1)>"
ANSWER = f"# Hi 東京🙂\n\n**Bold** {HTML}\n\n![a](/x.png) [b](javascript:alert(2))"
# A page's side is 500 in DocTags.
DOCTAGS = [
    "<doctag>",
    "<title><loc_50><loc_25><loc_250><loc_100>Harbour notes</title>",
    f"<text><loc_50><loc_150><loc_450><loc_200>2 * 3 {HTML}</text>",
    "<otsl><loc_50><loc_250><loc_450><loc_400><ched>Pier<ched>Boats<nl><fcel>A|B<fcel>7<nl></otsl>",
    "</doctag>",
]
ROWS, SPECIES = datasets.load_iris(return_X_y=True)


@torch.no_grad()
def save_reader(folder):
    """A vision twin that reads every page as DOCTAGS, in the way of `twins.save_scripted`."""
    model = twins.vision_reference(twins.save_vision(folder))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(DOCTAGS)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for weight in model.parameters():
        weight.zero_()
    model.model.text_model.norm.weight += 1
    embedding = model.get_input_embeddings().weight
    embedding[:, 0] = 1
    for state, token in enumerate([*tokenizer.convert_tokens_to_ids(DOCTAGS), twins.END]):
        model.lm_head.weight[token, state] = 10
        if token != twins.END:
            embedding[token] = torch.eye(embedding.shape[1])[state + 1]
    model.save_pretrained(folder)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@torch.no_grad()
def save_confident(folder):
    """A vision twin that is sure of some tokens. A plain twin is sure of none."""
    model = twins.vision_reference(twins.save_vision(folder))
    model.lm_head.weight *= 3
    model.save_pretrained(folder)
    return folder


def save_table_model(stem, model):
    path = stem.with_suffix(".onnx")
    rows = ROWS.astype(np.float32)
    path.write_bytes(skl2onnx.to_onnx(model.fit(rows, SPECIES), rows[:1]).SerializeToString())
    return path


def save_endless(folder):
    def never_ends(model):
        model.lm_head.weight[twins.END] = 0

    long = {"max_position_embeddings": 65536, "num_hidden_layers": 8}
    return twins.save(folder, "llama", **long, edit=never_ends)


def save_exported(folder, family):
    exported = encoders.export(encoders.save_seeing(folder, family))
    (exported / "model.safetensors").unlink()
    return exported


def save_bert(*head):
    return lambda folder: encoders.save(folder, "bert", *head)


# What saves each model in a folder, by its served name.
MODELS = {
    "scripted": lambda folder: twins.save_scripted(folder, [ANSWER]),
    "endless": save_endless,
    "seeing": save_confident,
    "reader": save_reader,  # After "seeing", so that only its purpose gets it chosen.
    "tagger": save_bert("ForTokenClassification", encoders.ENTITIES[1:]),  # So every token is one.
    "classifier": save_bert("ForSequenceClassification", encoders.NLI),
    "ranker": save_bert("ForSequenceClassification", ["LABEL_0"]),
    "answerer": save_bert("ForQuestionAnswering"),
    "embedder": save_bert(""),
    "detector": lambda folder: save_exported(folder, "detr"),
    "viewer": lambda folder: save_exported(folder, "resnet"),
    "species": lambda path: save_table_model(path, linear_model.LogisticRegression(C=0.1)),
    "line": lambda path: save_table_model(path, linear_model.Ridge()),
    "painter": lambda folder: diffusion.save(folder, diffusion.klein),
}


@contextlib.contextmanager
def watched_page(browser, origin):
    """It fails on a request to another origin, a dialog, or an error in the console.

    Chromium logs every refusal, so a test adds the statuses that it expects to `page.refusals`.
    A connection that fails has Chromium's word for it there, such as `ERR_CONNECTION_REFUSED`.
    """
    with browser.new_context(viewport={"width": 800, "height": 600}) as context:
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        page = context.new_page()
        page.refusals = set()
        page.requests = []
        troubles = []

        def on_console(message):
            expected = any(str(refusal) in message.text for refusal in page.refusals)
            if message.type == "error" and not expected:
                troubles.append(message.text)

        def on_dialog(dialog):
            troubles.append(dialog.message)
            dialog.dismiss()

        context.on("request", lambda request: page.requests.append(request.url))
        page.on("console", on_console)
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("dialog", on_dialog)
        yield page
        assert troubles == []
        own = (f"{origin}/", f"blob:{origin}/", "data:")
        assert [url for url in page.requests if not url.startswith(own)] == []


def listed(server, *names):
    """These models' entries in the server's list."""
    models = {model["id"]: model for model in server.get("/v1/models")["data"]}
    return [models[name] for name in names]


def show_models(page, models):
    """Has the page get this list of models, in place of the server's."""
    body = json.dumps({"data": models})
    page.route("**/playground/models", lambda route: route.fulfill(body=body))
    page.evaluate("dispatchEvent(new Event('focus'))")


def press(panel, name):
    panel.get_by_role("button", name=name, exact=True).click()


def choose(panel, label, value):
    panel.get_by_role("combobox", name=label).select_option(value)


def say(panel, text):
    panel.get_by_label("Message").fill(text)
    panel.get_by_label("Message").press("Enter")


def finished(panel, count=1):
    expect(panel.locator(".reply:not([aria-busy])")).to_have_count(count)
    return panel.locator(".reply").last


def be_greedy(panel, max_tokens=""):
    panel.get_by_text("Settings").click()
    panel.get_by_label("Temperature").fill("0")
    panel.get_by_label("Max tokens").fill(str(max_tokens))
    panel.page.keyboard.press("Escape")


def picture_at(uri):
    return Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))


def give_file(page, how, name, kind, data):
    """`how` is drop or paste."""
    page.evaluate(
        """([how, name, type, encoded]) => {
          const files = new DataTransfer();
          const bytes = Uint8Array.from(atob(encoded), (letter) => letter.charCodeAt(0));
          files.items.add(new File([bytes], name, { type }));
          const options = { bubbles: true, cancelable: true };
          document.activeElement.dispatchEvent(how === "drop"
            ? new DragEvent(how, { dataTransfer: files, ...options })
            : new ClipboardEvent(how, { clipboardData: files, ...options }));
        }""",
        [how, name, kind, base64.b64encode(data).decode()],
    )


def drawn_boxes(picture):
    """Each box's left, top, right and bottom on the screen, as shares of the drawn picture."""
    return picture.evaluate(
        """async (element) => {
          await element.querySelector("img").decode();
          const { x, y, width, height } = element.querySelector("img").getBoundingClientRect();
          return [...element.querySelectorAll(".box")].map((box) => {
            const { left, top, right, bottom } = box.getBoundingClientRect();
            return [left, top, right, bottom].map(
              (side, at) => at % 2 ? (side - y) / height : (side - x) / width);
          });
        }"""
    )


def overlapping_tags(picture):
    """The tags of a picture's boxes that cover another, leave the picture, or are too small."""
    return picture.evaluate(
        """async (element) => {
          await element.querySelector("img").decode();
          for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
          const frame = element.getBoundingClientRect();
          const tags = [...element.querySelectorAll(".box-tag")].filter((tag) => tag.offsetWidth);
          const shared = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 0.5
            && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 0.5;
          return tags.filter((tag) => {
            const own = tag.getBoundingClientRect();
            return own.height < 12 || own.left < frame.left - 1 || own.right > frame.right + 1
              || own.top < frame.top - 1 || own.bottom > frame.bottom + 1
              || tags.some((other) => other !== tag && shared(own, other.getBoundingClientRect()));
          }).map((tag) => tag.textContent);
        }"""
    )


def on_its_side(upright, kind):
    """The file of a camera that was turned: its pixels lie sideways, and its EXIF says so."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


def downloaded(panel, button):
    """The text of the file that a button saves."""
    with panel.page.expect_download() as download:
        press(panel, button)
    return download.value.path().read_text(encoding="utf-8")
