"""`inferry ocr`, end to end."""

import asyncio
import io
import itertools
import json
import os
import signal
import subprocess
import threading

import numpy as np
import psutil
import pytest
from PIL import Image

from inferry import InvalidRequestError, Limits
from inferry.batch import Client, Profile
from inferry.documents.journal import Journal, JournalHeader
from inferry.documents.method import Method
from inferry.ocr import Ocr
from inferry.targets.identity import Stamp
from tests.support import DOCLING, eventually, has_exited, noise, pages, saved
from tests.support.scripted import ScriptedServer
from tests.support.server import INFERRY, inferry

# A version 1 profile and journal, which every release must go on reading.
PROFILE = """version = 1
extends = "two-pass"
dpi = 72
box_scale = 100

[prompts]
layout = "Wo steht was?"
title = "Überschrift?"

[settings]
image_format = "png"
grid = 1
min_pixels = 1
"""
JOURNAL = """{"version":1,"source":"/a.pdf","sha256":"f"}
{"page":{"number":2,"width":5.0,"height":6.0,"unit":"point","blocks":[{"label":"table",\
"box":[0,1,2,3],"text":"a","confidence":0.5,"table":{"rows":[["a",""]],"header_rows":1,\
"merges":[{"row":0,"column":0,"rows":1,"columns":2}]},"level":null,"number":null,"language":null}],\
"flags":["cut"],"error":null,"confidence":0.5,"tokens":3,"tries":1},"method":"m"}
{"written":{".json":"1a",".md":"2b"}}
{"page":{"number":3,"wid"""


def by_width(handler):
    handler.say(
        f"<doctag><text><loc_0><loc_0><loc_250><loc_500>"
        f"Width {handler.asked.image.width}</text></doctag>"
    )


def scan(path, *widths):
    path.parent.mkdir(exist_ok=True)
    first, *rest = (noise(width, 30) for width in widths)
    first.save(path, "TIFF", save_all=True, append_images=rest)
    return path


def patches(sheet):
    """A page with ink but no print, against which no scripted reply is checked."""
    for top in (60, 200):
        sheet.canvas.rect(100, pages.HEIGHT - top - 30, 200, 30, fill=True)


def outputs(folder):
    return {path.name: path.read_text().split() for path in folder.glob("*.md")}


def overlap(a, b):
    """Their common area over their joint area."""
    common = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return common / (sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)) - common)


@pytest.mark.slow
def test_a_real_model_reads_a_table_cell_for_cell(session):
    data, (drawn,) = pages.make_pdf(pages.table)
    (page,) = session.ocr(DOCLING).read(data, text_layer="never").pages
    assert [block.label for block in page.blocks] == ["section_header", "text", "table", "text"]
    assert page.blocks[2].table.rows == pages.CELLS
    assert [" ".join(block.text.split()) for block in page.blocks] == [each.text for each in drawn]
    assert all(
        overlap(block.box, each.box) > 0.7 for block, each in zip(page.blocks, drawn, strict=True)
    )
    assert page.flags == []
    assert page.confidence > 0.9


def test_a_tilde_that_is_no_home_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scan(tmp_path / "~scan.tif", 40)
    with ScriptedServer(by_width) as server:
        reader = Ocr(Client(server.url, profile="doctags"))
        assert reader.read("~scan.tif").page_count == 1
        reader.convert("~scan.tif", "~out")
    assert list(outputs(tmp_path / "~out")) == ["~scan.md"]


def test_bad_files_among_good_ones(tmp_path):
    folder, (good, _) = tmp_path / "in", pages.make_pdf(pages.prose, pages.blank)
    scan(folder / "report.TIF", 40, 41)
    scan(folder / "sub" / "Report.png", 42)
    scan(folder / ".hidden.png", 43)
    (folder / "report.pdf").write_bytes(b"\n junk " + good)
    (folder / "locked.pdf").write_bytes(pages.make_pdf(pages.prose, encrypt="secret")[0])
    (folder / "torn.pdf").write_bytes(good[:300])
    (folder / "notes.txt").write_text("Not an input")
    with ScriptedServer(by_width) as server:
        for resumed in (0, 5):
            flags = ["--url", server.url, "--boxes", "--text-layer", "never"]
            done = inferry("ocr", folder, folder / "report.pdf", "-o", folder, *flags)
            assert done.returncode == 1
            assert "locked.pdf is encrypted" in done.stderr
            assert "torn.pdf is a damaged PDF" in done.stderr
            assert f"3 read, 2 failed; pages: 5 read, of which {resumed} resumed" in done.stdout
            # The blank page needs no model, and the prose is read again, as its reply is too short.
            assert len(server.asked) == 5
    assert outputs(folder) == {
        "report.md": ["Width", "40", "Width", "41"],
        "report.pdf.md": [
            "<!--",
            "page",
            "1",
            "is",
            "flagged:",
            "uncovered",
            "-->",
            "Width",
            "1224",
        ],
        "Report.png.md": ["Width", "42"],
    }
    written = json.loads((folder / "report.pdf.json").read_text())
    assert (written["version"], written["pages"][0]["blocks"][0]["box"]) == (1, [0, 0, 306, 792])
    drawing = Image.open(folder / "report.pdf.boxes" / "page-1.png")
    assert drawing.getpixel((612, 800)) == (0, 114, 178)


def test_no_run_overwrites_what_belongs_to_another_input(tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "mine.md").write_text("My notes")
    with ScriptedServer(by_width) as server:
        reader = Ocr(Client(server.url, profile="doctags"))
        for name, width in [
            ("a/x.tif", 40),
            ("b/x.tif", 41),
            ("c/x.tif", 42),
            ("a/x.tif", 43),
            ("mine.tif", 44),
        ]:
            reader.convert(scan(tmp_path / name, width), out)
        (tmp_path / "b").rename(tmp_path / "moved")
        assert reader.convert(tmp_path / "moved", out)[0].resumed == 1
    assert sorted(words[1] for words in outputs(out).values()) == ["41", "42", "43", "44", "notes"]


def test_a_killed_run_repeats_no_finished_page(tmp_path):
    source, out = scan(tmp_path / "book.tif", *range(40, 52)), tmp_path / "out"
    journal = out / ".inferry" / "book.jsonl"
    with ScriptedServer(lambda h: by_width(h) if h.asked.image.width < 45 else h.stall()) as server:
        command = ["ocr", str(source), "-o", str(out), "--url", server.url]
        with subprocess.Popen([*INFERRY, *command]) as first:
            eventually(lambda: journal.exists() and journal.read_text().count("Width") == 5)
            assert "another run" in inferry(*command).stderr
            (renderer,) = psutil.Process(first.pid).children()
            first.kill()
        eventually(lambda: has_exited(renderer.pid))
        assert not list(out.glob("book.*"))
    with journal.open("a") as file:
        file.write('\n{"number":6,"blo')
    with ScriptedServer(by_width) as server:
        assert inferry(*command[:-1], server.url).returncode == 0
        assert sorted(each.image.width for each in server.asked) == list(range(45, 52))
        assert outputs(out)["book.md"][1::2] == list(map(str, range(40, 52)))


def test_a_later_run_loses_no_page_and_no_correction(tmp_path):
    source, text = scan(tmp_path / "a.tif", 40, 41, 42), tmp_path / "a.md"

    def convert(script, pages=None, **settings):
        with ScriptedServer(script) as server:
            reader = Ocr(Client(server.url, profile="doctags", **settings))
            return reader.convert(source, tmp_path, pages=pages)[0], len(server.asked)

    def second_only(handler):
        handler.say("<text>Anew</text>") if handler.asked.image.width == 41 else handler.fail(400)

    convert(by_width)
    text.write_text("Corrected")
    assert (convert(by_width)[1], text.read_text()) == (0, "Corrected")
    outcome, asked = convert(second_only, "1-2", max_tokens=99)  # Another method.
    assert (asked, [page.flags for page in outcome.flagged]) == (2, [["error"]])
    assert text.read_text().split() == ["Width", "40", "Anew", "Width", "42"]
    assert next(tmp_path.glob("*.bak")).read_text() == "Corrected"
    assert (convert(by_width)[1], text.read_text().split()[1::2]) == (0, ["40", "41", "42"])


def test_boxes_are_drawn_later_without_reading_again(tmp_path):
    source = scan(tmp_path / "a.tif", 40, 41)
    with ScriptedServer(by_width) as server:
        reader = Ocr(Client(server.url, profile="doctags"))
        reader.convert(source, tmp_path / "out")
        written = (tmp_path / "out" / "a.json").read_bytes()
        (outcome,) = reader.convert(source, tmp_path / "out", boxes=True)
        assert (outcome.resumed, len(server.asked)) == (2, 2)
    assert (tmp_path / "out" / "a.json").read_bytes() == written
    drawing = Image.open(tmp_path / "out" / "a.boxes" / "page-1.png")
    assert drawing.getpixel((20, 25)) == (0, 114, 178)  # The box's right side.


def test_each_finished_page_comes_with_its_picture(tmp_path):
    seen = {}

    async def on_picture(page, picture):
        seen[page.blocks[0].text] = picture.size

    with ScriptedServer(by_width) as server:
        reader = Ocr(Client(server.url, profile="doctags"))
        asyncio.run(reader.read_async(scan(tmp_path / "a.tif", 40, 41), on_picture=on_picture))
    assert seen == {"Width 40": (40, 30), "Width 41": (41, 30)}


def test_pages_in_flight_can_follow_the_target(tmp_path):
    together = threading.Barrier(2, timeout=60)

    def script(handler):
        together.wait()  # No page is answered until the other has been sent too.
        by_width(handler)

    with ScriptedServer(script) as server:
        client = Client(server.url, profile="doctags", concurrency=2)
        reader = Ocr(client, pages_at_once=1, follow_target=True)
        document = reader.read(scan(tmp_path / "a.tif", 40, 41))
    assert document.markdown.split() == ["Width", "40", "Width", "41"]


def test_faint_and_odd_scans_are_read_and_noisy_blank_ones_are_not():
    grey = np.asarray(pages.picture(pages.prose)[0].convert("L"))
    paper = np.random.default_rng(0).normal(235, 3, grey.shape).astype(np.uint8)
    arrays = [grey.astype(np.uint16) * 16, (235 + grey * (20 / 255)).astype(np.uint8), paper]
    first, *rest = map(Image.fromarray, arrays)
    data = saved(first, "TIFF", save_all=True, append_images=rest)
    with ScriptedServer(lambda handler: handler.say("Totals:\n|a|\n|-|\n|1|")) as server:
        reader = Ocr(Client(server.url, grid=1))
        for source in (data, Image.open(io.BytesIO(data))):
            labels = [[block.label for block in page.blocks] for page in reader.read(source).pages]
            assert labels == [["text", "table"], ["text", "table"], []]
        reader.read(saved(noise(400, 200), "TIFF", dpi=(200, 100)))  # A fax.
        assert server.asked[-1].image.size == (400, 400)


def test_a_folder_leaves_out_no_document(tmp_path):
    (folder := tmp_path / "in").mkdir()
    scan(folder / "no suffix", 40)
    (folder / "linked").symlink_to(scan(tmp_path / "elsewhere" / "b.tif", 41).parent)
    (folder / "itself").symlink_to(folder)
    (folder / "loop.pdf").symlink_to(folder / "loop.pdf")
    (folder / "photo\x1b.HEIC").write_bytes(bytes(99))
    with ScriptedServer(by_width) as server:
        done = inferry("ocr", folder, "-o", tmp_path / "out", "--url", server.url)
    assert "2 read, 2 failed" in done.stdout
    assert r"photo\x1b.HEIC is no PDF and no PNG" in done.stderr


def test_a_version_1_journal(tmp_path):

    (tmp_path / "a").write_text(JOURNAL)
    contents = Journal(tmp_path / "a").read(
        JournalHeader(sha256="f"), Method(Stamp("m", "w"), Stamp(""))
    )
    assert contents.written == {".json": "1a", ".md": "2b"}
    (page,) = contents.reusable.values()
    assert (page.number, page.flags, page.blocks[0].table.merges[0].columns) == (2, ["cut"], 2)


def test_doubtful_pages_are_flagged_and_failed_ones_are_tried_again(tmp_path):
    text = "<doctag><text>Words</text>"
    scripts = {
        40: lambda handler: handler.say(
            itertools.cycle(["<text>", "Again", "</text>"]), pause=0.001
        ),
        41: lambda handler: handler.say(text, "length"),
        42: lambda handler: handler.fail(400),
        43: lambda handler: handler.say("<doctag></doctag>"),
        44: lambda handler: handler.say("No tags"),
        45: lambda handler: handler.say(text, probability=0.3),
        47: lambda handler: handler.say(
            "".join(f"<text><loc_{n}>All the same</text>" for n in range(5))
        ),
        46: lambda handler: handler.say(
            "<text>Index" + " ." * 40 + "</text><otsl>" + "<ecel><ecel><nl>" * 30
        ),
    }
    source = scan(tmp_path / "a.tif", *scripts)
    with ScriptedServer(lambda handler: scripts[handler.asked.image.width](handler)) as server:
        done = inferry("ocr", source, "-o", tmp_path, "--url", server.url, "--json", "--timings")
        (outcome,) = json.loads(done.stdout)
        flags = ["loop", "cut", "error", "empty", "unparsed", "low_confidence", "loop"]
        assert [page["flags"] for page in outcome["flagged"]] == [[flag] for flag in flags]
        assert done.returncode == 1
        assert "request" in done.stderr
        scripts[42] = by_width
        before = len(server.asked)
        done = inferry("ocr", source, "-o", tmp_path, "--url", server.url)
        assert (done.returncode, len(server.asked) - before) == (0, 1)
        assert "page 1 is flagged: loop" in done.stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", None])
def test_two_passes_and_a_users_own_profile(tmp_path, encoding):
    scale = 100 if encoding else 1000
    layout = [
        ("title", 10, 5, 60, 12),
        ("picture", 0, 0, 9, 9),
        ("table", 90, 40, 10, 18),
        ("text", 0, 80, 99, 99),
    ]

    def script(handler):
        if "response_format" in handler.asked.body:
            blocks = [
                {"label": label, "box": [x * scale // 100 for x in box]} for label, *box in layout
            ]
            handler.say(json.dumps(blocks))
        elif "table" in handler.asked.prompt:
            handler.say("|a|b|\n|-|-|\n|1|2|")
        else:
            handler.say(handler.asked.prompt[:11])

    (tmp_path / "a.pdf").write_bytes(pages.make_pdf(patches)[0])
    (tmp_path / "mine.toml").write_bytes(PROFILE.replace("\n", "\r\n").encode(encoding or "utf-8"))
    with ScriptedServer(script) as server:
        profile = "mine.toml" if encoding else "two-pass"
        flags = ["--url", server.url, "--profile", profile, "--text-layer", "never"]
        done = inferry("ocr", "a.pdf", "-o", ".", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    title = "Überschrift" if encoding else "Transcribe"
    assert (
        tmp_path / "a.md"
    ).read_text() == f"# {title}\n\n<!-- picture -->\n\n| a | b |\n| --- | --- |\n| 1 | 2 |\n"
    table = json.loads((tmp_path / "a.json").read_text())["pages"][0]["blocks"][2]
    assert table["box"] == [61.2, 142.6, 550.8, 316.8]
    assert len(server.asked) == 3  # The last block is blank.
    if encoding:
        sizes = sorted(each.image.size for each in server.asked)
        assert sizes == [(313, 65), (496, 183), (612, 792)]


@pytest.mark.parametrize(
    ("text", "words"),
    [("dpi = 0", "dpi"), ("[settings]\ngird = 1", "gird"), ("version = 2", "version 2")],
)
def test_a_mistake_in_a_profile_is_named(tmp_path, text, words):
    (tmp_path / "p.toml").write_text(text)
    with pytest.raises(InvalidRequestError, match=f"p.toml.*{words}"):
        Profile.load(tmp_path / "p.toml")


def test_the_renderers_limits():
    def script(handler):
        if len(server.asked) == 1:  # The renderer hangs from now on.
            children = psutil.Process().children()
            (renderer,) = (each for each in children if "rasterizer" in " ".join(each.cmdline()))
            os.kill(renderer.pid, signal.SIGSTOP)
        by_width(handler)

    def read(data, **limits):
        client = Client(server.url, profile="doctags")
        reader = Ocr(client, pages_at_once=1, limits=Limits(**limits))
        return reader.read(data, text_layer="never").pages

    data, _ = pages.make_pdf(*[patches] * 3)
    with ScriptedServer(script) as server:
        first, second, third = read(data, render_seconds=3)
        assert (first.flags, second.flags, third.flags) == ([], ["error"], [])
        assert "render_seconds" in second.error
        with pytest.raises(InvalidRequestError, match="document_pages"):
            read(data, document_pages=2)
        assert (
            "render_bytes" in read(saved(Image.new("1", (9000, 9000))), render_bytes=2**28)[0].error
        )
