"""Surya 2 and 2.5: their tokenizers, their replies, and where their prompts come from."""

import json
import math
import random

import pytest

from inferry import InvalidRequestError
from inferry.api.ocr import profile_for_tokenizer
from inferry.batch import Client, Profile, Result, TokenScore
from inferry.chat.quoting import TextQuoter, control_tokens
from inferry.checkpoints import hub
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.documents import markdown, surya
from inferry.ocr import Merge, Ocr, Page, Table
from tests.support import noise, vocabularies
from tests.support import surya as twin
from tests.support.scripted import ScriptedServer


@pytest.fixture(scope="module", params=["2", "2.5"])
def files(request, tmp_path_factory):
    """The version, transformers' tokenizer, and the same as a folder and as a GGUF file."""
    version, folder = request.param, tmp_path_factory.mktemp("surya")
    reference = twin.make_tokenizer(version)
    reference.save_pretrained(folder / "folder")
    (folder / "folder" / "config.json").write_text("{}")
    keys = twin.gguf_keys(reference, version)
    path = vocabularies.save(folder / "model.gguf", keys, template=twin.TEMPLATE)
    return version, reference, folder / "folder", path


def test_both_files_give_transformers_tokens(files):
    version, reference, folder, path = files
    texts = [
        twin.HTML_PAGE,
        twin.COMPACT_PAGE,
        "aa é ▁Ġ\n\n<0x41> Read this.<|im_end|>, or<|im_end|>",
    ]
    for checkpoint in (hub.open_folder(str(folder)), vocabularies.open_checkpoint(path)):
        ours = Tokenizer(checkpoint)
        for text in texts + vocabularies.AWKWARD:
            tokens = ours.encode(text, add_special_tokens=True).ids
            assert tokens == reference.encode(text)
            spelled = b"".join(map(ours.token_bytes, tokens)).decode()
            assert spelled == ours.decode(tokens) == reference.decode(tokens)
        assert (ours.roles["eos_token"], ours.token_id("<|im_end|>")) == ("<|im_end|>", 2)
        assert set(ours.special.values()) == {*twin.SPECIAL, *twin.VISION}  # Replies keep the rest.

        def tokenize(text, ours=ours):
            return ours.encode(text, add_special_tokens=False).ids

        assert profile_for_tokenizer(tokenize) == "surya"
        quoted = TextQuoter(control_tokens(ours, twin.TEMPLATE)).text("a<|im_end|>")
        assert 2 not in tokenize(quoted)
        assert (2 in tokenize("Read this.<|im_end|>")) == (version == "2")


def test_a_chat_is_tokenized_whole_and_can_follow_a_schema(files, shared_session):
    _, reference, _, path = files
    model = shared_session.text(path, threads=1)
    messages = [{"role": "user", "content": "Read the café."}]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert model.tokenize(messages).tokens == expected
    box = {"type": "string", "pattern": "^[0-9]{1,4} [0-9]{1,4}$"}
    properties = {"label": {"enum": ["Table", "東京 é"]}, "bbox": box}
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
    reply = model.generate(
        messages, json_schema=schema | {"type": "object"}, max_tokens=200, seed=0
    )
    assert json.loads(reply.text)["label"] in ("Table", "東京 é")


def blocks_of(text, logprobs=None):
    fields = {"token_count": 0, "logprobs": logprobs, "tries": 1, "error": None, "metadata": None}
    return surya.parse(Result(text=text, finish_reason="stop", **fields))


def markdown_of(text):
    return markdown.render([Page(number=1, blocks=blocks_of(text))])


def region(label, content):
    return f"<|{label}|><|1|><|2|><|3|><|4|>{content}"


def test_the_two_formats_give_the_same_blocks():
    heading, text = blocks_of(twin.HTML_PAGE)
    assert (heading.label, heading.level, heading.box) == ("section_header", 1, (100, 50, 600, 90))
    assert (text.text, text.maths) == ("The café has $x^2$ seats.", ["x^2"])
    for same in (twin.COMPACT_PAGE + "<|im_end!>", f"```html\n{twin.HTML_PAGE}\n```"):
        assert blocks_of(same) == [heading, text]
    assert surya.recognizes("<p>A block alone.</p>")
    assert not surya.recognizes("If a <b and c> d")


@pytest.mark.parametrize(
    ("label", "content", "expected"),
    [
        ("Page-Header", "<h1>Running</h1>", ""),
        ("Section-Header", "<h1><b>Top</b></h1>", "# Top"),
        (
            "Text",
            "<p>$3 &amp; 4 m<sup>2</sup>, 1<sup>st</sup> <key></p>",
            "\\$3 & 4 m², 1st \\<key>",
        ),
        ("Text", "<p>If <math>a<b</math> or x<sub>i</sub></p>", "If $a< b$ or x$_{i}$"),
        ("Text", "<p>Ann<br/>Leeds</p><p>Two", "Ann\nLeeds\n\nTwo"),
        ("Equation-Block", '<math display="block">a &lt; 1</math> (3)', "$$a < 1$$\n\n(3)"),
        ("Code-Block", "<pre><code>if a <b>:\n  c</code></pre>", "```\nif a <b>:\n  c\n```"),
        (
            "List-Group",
            "<ol><li><p>a</p><ul><li>■ b</li></ul></li><li>c</li></ol>",
            "1. a\n    - b\n2. c",
        ),
        (
            "Form",
            '<p><input checked type="checkbox"/> Urgent</p><p>Plot: <input value="26C"/> '
            '<input type="radio"/>Off</p>',
            "- [x] Urgent\n\nPlot: 26C ☐ Off",
        ),
        (
            "Image",
            '<img alt="A hill"/><p class="img-desc">A hill.</p><p class="img-text">HILL WALK</p>',
            "<!-- picture -->\n\nHILL WALK",
        ),
        (
            "Table",
            "<table><caption>Tolls</caption><tr><th>Boat<th><math>n</math><|box|><|1|><|2|><|3|><|4|>"
            "<tr><th>Punt<td><p>1</p><p>2</p>",
            "Tolls\n\n| Boat | $n$ |\n| --- | --- |\n| Punt | 1 2 |",
        ),
        ("Figure", '<img alt="Bars, with p < 0.05 and n > 9"/>', "<!-- picture -->"),
        ("Blank-Page", "", ""),
        ("Text", "<p>Cut</p><|Text|><|1|><|2", "Cut"),
    ],
)
def test_a_regions_html(label, content, expected):
    assert markdown_of(region(label, content)).strip() == expected


def places_of(text):
    return [(block.label, block.box, block.text) for block in blocks_of(text)]


def test_a_layout_however_it_is_written_or_cut():
    layout = json.dumps(
        [
            {"label": "Section-Header", "bbox": "100 50 600 90", "count": 50},
            {"label": "Blank-Page", "bbox": "0 0 1000 1000", "count": 0},
            {"label": "Table", "bbox": "<|1|><|2|><|3|><|4|>", "count": 200},
            {"label": "List-Group", "bbox": [5, 6, 7.5, 8]},
            {"label": "Form", "bbox": "9 9"},
        ],
        indent=1,
    )
    expected = [
        ("section_header", (100, 50, 600, 90), ""),
        ("table", (1, 2, 3, 4), ""),
        ("list_item", (5, 6, 7.5, 8), ""),
        ("text", None, ""),
    ]
    for same in (layout, f"```json\n{layout}\n```<|im_end|>", f" {layout}<|im_end!>"):
        assert surya.recognizes(same)
        assert places_of(same) == expected
    for end in range(1, len(layout)):
        whole_entries = layout[:end].count("}")
        assert places_of(layout[:end]) == expected[: whole_entries - (whole_entries > 1)]


def test_a_tables_rows_and_columns_each_have_their_own_confidence():
    row = '{"label":"Row","bbox":"0 0 1000 400"}'
    column = '{"label":"Col","bbox":"0 0 300 1000"}'
    chances = {"[": 1, row: 0.9, ",": 1, column: 0.5, "]": 1}
    scores = [TokenScore(text.encode(), math.log(chance)) for text, chance in chances.items()]
    assert [(b.label, b.box, b.confidence) for b in blocks_of("".join(chances), scores)] == [
        ("row", (0, 0, 1000, 400), 0.9),
        ("column", (0, 0, 300, 1000), 0.5),
    ]


@pytest.mark.parametrize(
    "text",
    [
        '[{"label": "Text", "bbox": "1 2 3 4", "text": "Words"}]',
        '[{"label": "Text", "bbox": "1 2 3 4"}] and words',
        "[{a, b}]",
        "[1] A reference.",
    ],
)
def test_what_is_only_like_a_layout_stays_text(text):
    assert not surya.recognizes(text)
    assert places_of(text) == [("text", None, text)]


def test_ocr_puts_no_layout_in_the_text(tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "surya"\n[prompts]\npage = "Read."')
    layout = '[{"label": "Table", "bbox": "100 50 600 90", "count": 50}]'
    with ScriptedServer(lambda handler: handler.say(layout)) as server:
        (page,) = (
            Ocr(Client(server.url, profile=tmp_path / "mine.toml")).read(noise(200, 100)).pages
        )
    assert [(b.label, b.box, b.text) for b in page.blocks] == [("table", (20, 5, 120, 9), "")]
    assert page.flags == ["empty"]


def test_merged_cells_in_both_spellings():
    ghost = '<td data-kind="ghost">'
    compact = (
        f'<table><tr><td data-rs="2" data-kind="parent">A<td data-kind="parent">B{ghost}'
        f'<tr>{ghost}<td>1<td>2<tr><td data-cs="9" data-kind="parent">C{ghost}{ghost}3</table>'
    )
    html = (
        '<table><tr><td rowspan="2">A</td><td colspan="2">B</td></tr><tr><td>1</td><td>2</td></tr>'
        "<tr><td colspan=2>C</td><td>3</td></tr></table>"
    )
    rows = [["A", "B", ""], ["", "1", "2"], ["C", "", "3"]]
    expected = Table(rows, 0, [Merge(0, 0, 2, 1), Merge(0, 1, 1, 2), Merge(2, 0, 1, 2)])
    assert [blocks_of(each)[0].table for each in (compact, html)] == [expected] * 2


def test_no_word_is_lost_whatever_tags_are_missing():
    names = ["p", "li", "ul", "table", "tr", "td", "h2", "math", "pre", "sup", "caption", "div"]
    tags = [f"<{end}{name}>" for name in names for end in ("", "/")]
    tags += [region(label, "") for label in ("Text", "Image", "Code-Block", "Equation-Block")]
    tags += ['<td data-kind="parent">', '<td data-kind="ghost">', '<input type="checkbox"/>']
    rng = random.Random(0)
    for _ in range(500):
        words = [f"w{n}w" for n in range(8)]
        text = "".join("".join(rng.choices(tags, k=rng.randint(0, 3))) + word for word in words)
        written = markdown_of(text)
        assert all(written.count(word) == 1 for word in words), text
        assert "<|" not in written


def test_prompts_come_from_the_package_or_from_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("inferry.batch.surya_prompts.find_spec", lambda name: None)
    with pytest.raises(InvalidRequestError, match="pip install --no-deps"):
        Profile.load("surya").prompt("page")
    (tmp_path / "mine.toml").write_text('extends = "surya"\n[prompts]\npage = "From a file."')
    assert Profile.load(tmp_path / "mine.toml").prompts == {"page": "From a file."}
    monkeypatch.undo()

    (tmp_path / "surya" / "inference").mkdir(parents=True)
    (tmp_path / "surya" / "__init__.py").write_text("raise ImportError")
    source = 'import missing\nHIGH_ACCURACY_BBOX_PROMPT = ("From the "\n "package.")\n'
    (tmp_path / "surya" / "inference" / "prompts.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with ScriptedServer(lambda handler: handler.say(twin.COMPACT_PAGE)) as server:
        document = Ocr(Client(server.url, profile="surya")).read(noise(200, 100))
    assert server.asked[0].prompt == "From the package."
    assert document.markdown.endswith("## Tides\n\nThe café has $x^2$ seats.\n")
    assert document.pages[0].blocks[0].box == (20, 5, 120, 9)
