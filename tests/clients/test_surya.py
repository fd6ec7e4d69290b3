"""Surya's own client against `inferry serve`, and our OCR with the prompts of its package.

The model is a twin with Surya's kind of tokenizer, whose logits follow a script. The package's
dependencies clash with ours, so `make test-clients` installs it without them.
"""

import json
import os
import sys
from pathlib import Path

import pytest
from PIL import Image
from surya.inference import SuryaInferenceManager, prompts
from surya.layout import LayoutPredictor
from surya.recognition import RecognitionPredictor
from surya.settings import settings
from surya.table_rec import TableRecPredictor

from inferry.batch import Profile
from tests.support import data_uri, noise, qwen_vision, saved
from tests.support import surya as twin
from tests.support.scripted_model import ScriptedModel
from tests.support.server import serve

PAGE = noise(280, 224)


def save_twin(folder, version):
    """Surya's configuration names an end token that its vocabulary does not have."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(qwen_vision, "make_tokenizer", lambda: twin.make_tokenizer(version))
        qwen_vision.save(folder, "qwen3_5")
    for name in ("config.json", "generation_config.json"):
        fields = json.loads((folder / name).read_text()) | {"eos_token_id": 248044}
        (folder / name).write_text(json.dumps(fields))
    return folder


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The client takes the server's first model, which must have the name that it expects."""
    folder = tmp_path_factory.mktemp("surya")
    older, newer = save_twin(folder / "a", "2"), save_twin(folder / "b", "2.5")
    model = ScriptedModel(folder)
    with serve(
        *("-m", f"{settings.SURYA_MODEL_CHECKPOINT}={older}", "-m", f"newer={newer}"),
        *("--threads", 1, "--context", 4096),
        command=(sys.executable, "-m", "tests.support.scripted_worker"),
        cwd=Path(__file__).parents[2],
        env=os.environ | {"SCRIPT_FOLDER": str(folder)},
    ) as server:
        yield server, model


@pytest.fixture(params=["llamacpp", "vllm"])
def manager(request, served, monkeypatch):
    monkeypatch.setattr(settings, "SURYA_INFERENCE_URL", f"{served[0].url}/v1")
    monkeypatch.setattr(settings, "SURYA_INFERENCE_AUTOSTART", False)
    return SuryaInferenceManager(request.param)


def test_a_whole_page(served, manager):
    _, model = served
    model.will_say(twin.HTML_PAGE)
    (page,) = RecognitionPredictor(manager)([PAGE])
    assert [(block.label, block.html) for block in page.blocks] == [
        ("SectionHeader", "<h2>Tides</h2>"),
        ("Text", "<p>The café has <math>x^2</math> seats.</p>"),
    ]
    assert page.blocks[0].confidence > 0.99
    (prompt,) = model.prompts
    assert f"<|vision_end|>{prompts.HIGH_ACCURACY_BBOX_PROMPT}<|im_end|>" in prompt.text


def test_a_layout_that_follows_its_schema_and_then_a_block(served, manager):
    _, model = served
    layout = [{"label": "Text", "bbox": "0 0 500 1000", "count": 50}]
    model.will_say(json.dumps(layout), "<p>東京</p>")
    layouts = LayoutPredictor(manager)([PAGE])
    assert [(box.label, box.bbox) for box in layouts[0].bboxes] == [("Text", [0, 0, 140, 224])]
    (page,) = RecognitionPredictor(manager)([PAGE], layouts)
    assert page.blocks[0].html == "<p>東京</p>"


def test_a_tables_rows_and_columns(served, manager):
    _, model = served
    lines = [("Row", "0 0 1000 500"), ("Row", "0 500 1000 1000"), ("Col", "0 0 1000 1000")]
    model.will_say(json.dumps([{"label": label, "bbox": box} for label, box in lines]))
    (table,) = TableRecPredictor(manager)([PAGE])
    assert (len(table.rows), len(table.cols), len(table.cells)) == (2, 1, 2)


def test_the_newer_models_labels_reach_a_client_that_does_not_ask_for_them(served):
    server, model = served
    model.will_say(twin.COMPACT_PAGE)
    image = {"type": "image_url", "image_url": {"url": data_uri(saved(PAGE))}}
    content = [image, {"type": "text", "text": prompts.BLOCK_PROMPT}]
    reply = server.openai.chat.completions.create(
        model="newer", messages=[{"role": "user", "content": content}], temperature=0
    )
    assert reply.choices[0].message.content == twin.COMPACT_PAGE
    assert 2 not in model.prompts[0].tokens  # The marker after the full stop is spelled out.


@pytest.mark.parametrize("is_newer", [False, True])
def test_our_ocr_knows_the_model_and_takes_the_packages_prompt(served, is_newer):
    server, model = served
    model.will_say(twin.COMPACT_PAGE if is_newer else twin.HTML_PAGE)
    page = Image.new("RGB", PAGE.size, "white")
    page.paste(noise(200, 60), (40, 26))
    name = "newer" if is_newer else settings.SURYA_MODEL_CHECKPOINT
    reply = server.post("/v1/ocr", model=name, document=data_uri(saved(page))).json()
    assert reply["markdown"].endswith("## Tides\n\nThe café has $x^2$ seats.\n")
    assert prompts.HIGH_ACCURACY_BBOX_PROMPT in model.prompts[0].text
    assert sorted(Profile.load("surya").prompts.values()) == sorted(prompts.PROMPT_MAPPING.values())
