"""Qwen's vision models against transformers, and the same bits however a prompt is run."""

import random
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

import inferry
from inferry.backends.native import tower
from inferry.core.reports import Finished
from inferry.engine import engine, tiles
from inferry.media.resizing import Resizing
from tests.support import heads, noise, qwen_vision, saved
from tests.vision.seer import Seer
from tests.vision.test_vision import asking

# Too small, tall, wide, one token high, as it is, and too large: 1,600 patches, in two slices.
SIZES = [(1, 1), (30, 101), (93, 45), (400, 3), (48, 48), (333, 301)]
SEVERAL = ["Compare", noise(100, 60), "with", "these:", noise(30, 90), noise(64, 64, 1), "Well?"]


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    folders = {}

    def of(model_type="qwen3_5"):
        if model_type not in folders:
            folders[model_type] = qwen_vision.save(tmp_path_factory.mktemp("qwen"), model_type)
        return folders[model_type]

    return of


def expected_of(folder, parts, reply=()):
    images = [part for part in parts if not isinstance(part, str)]
    inputs = qwen_vision.reference_inputs(folder, asking(*parts), images, reply)
    return inputs["input_ids"][0].tolist(), qwen_vision.reference_logits(folder, inputs)


def assert_logits(seer, folder, parts):
    tokens, logits = expected_of(folder, parts)
    assert seer.tokens(asking(*parts)) == tokens
    assert np.abs(seer.logits(asking(*parts)) - logits).max() < 1e-3


def test_any_size_gives_transformers_logits(twin):
    seer = Seer(twin())
    for size in SIZES:
        assert_logits(seer, twin(), [noise(*size), "What is it?"])


@pytest.mark.parametrize("model_type", qwen_vision.TWINS)
def test_several_images_and_the_reply_after_them(twin, model_type):
    folder = twin(model_type)
    seer = Seer(folder)
    assert_logits(seer, folder, SEVERAL)
    reply = seer.reply_of(seer.start_reply(asking(*SEVERAL), max_tokens=12))
    _, logits = expected_of(folder, SEVERAL, reply)
    assert reply == logits[-13:-1].argmax(-1).tolist()


def test_each_page_of_a_tiff_is_an_image(twin):
    first, second = noise(100, 60), noise(30, 90)
    tiff = saved(first, "TIFF", save_all=True, append_images=[second])
    tokens, logits = expected_of(twin(), [first, second, "Well?"])
    seer = Seer(twin())
    assert seer.tokens(asking(tiff, "Well?")) == tokens
    assert np.abs(seer.logits(asking(tiff, "Well?")) - logits).max() < 1e-3


def test_the_default_precision_stays_near(twin):
    parts = [noise(333, 301), "What is it?"]
    _, expected = expected_of(twin(), parts)
    errors = {
        quant: np.std(Seer(twin(), quant).logits(asking(*parts)) - expected) / np.std(expected)
        for quant in ("f16", "q8")
    }
    assert errors["f16"] < 0.01
    assert errors["q8"] < 0.1


def test_sizes_and_pixels_are_the_processors():
    rng = random.Random(0)
    ours = Resizing(patch_size=16, min_pixels=2**16, max_pixels=2**22)
    for _ in range(3000):
        width = round(2 ** rng.uniform(1, 13))
        height = max(1, round(width * 2 ** rng.uniform(-6, 6)))
        theirs = smart_resize(height, width, 32, 2**16, 2**22)
        assert ours.plan((width, height), "high").sizes == [theirs[::-1]]
    picture = noise(301, 170)
    theirs = transformers.Qwen2VLImageProcessorPil()(picture, return_tensors="np")["pixel_values"]
    (tile,) = Resizing().tiles(picture, Resizing().plan(picture.size, "high"))
    first_patch = Resizing().normalize(tile)[:14, :14].transpose(2, 0, 1)
    assert np.array_equal(first_patch, theirs[0].reshape(3, 2, 14, 14)[:, 0])


def test_detail_bounds_the_area():
    resizing = Resizing(patch_size=16, min_pixels=2**16, max_pixels=2**24)

    def sizes(size):
        return [resizing.plan(size, detail).sizes[0] for detail in ("high", "original", "low")]

    assert sizes((64, 9)) == [(704, 96), (64, 32), (64, 32)]
    assert sizes((4000, 3000)) == [(4000, 3008), (4000, 3008), (576, 416)]
    with pytest.raises(inferry.InvalidRequestError, match="402×2 is too narrow"):
        resizing.plan((402, 2), "high")


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_vl"])
def test_neighbours_chunks_slices_threads_and_hits_change_no_bit(twin, model_type, monkeypatch):
    prompts = [asking(*SEVERAL), asking("Only text."), asking(noise(170, 150), "And this?")]
    alone = [Seer(twin(model_type), "q8").logits(each) for each in prompts]
    monkeypatch.setattr(tower, "SLICE_PATCHES", 52)
    monkeypatch.setattr(engine, "MOST_STEP_TOKENS", 37)
    seer = Seer(twin(model_type), "q8", threads=2)
    keys = [seer.start_logits(each) for each in prompts]
    for key, expected in zip(keys, alone, strict=True):
        assert np.array_equal(seer.logits_of(key), expected)
    for prompt, expected in zip(prompts[::2], alone[::2], strict=True):
        assert np.array_equal(seer.logits(prompt, [-1])[0], expected[-1])
        assert seer.reused >= len(expected) - 64
    assert seer.tiles == 4


def test_the_same_bytes_in_another_shape_are_another_image(twin):
    wide, tall = (asking(Image.new("RGB", size, "white")) for size in [(128, 64), (64, 128)])
    seer = Seer(twin())
    seer.logits(wide, [-1])
    assert np.array_equal(seer.logits(tall, [-1]), Seer(twin()).logits(tall, [-1]))


def test_the_end_of_a_large_image_serves_a_second_question(twin, monkeypatch):
    monkeypatch.setattr(tiles, "RECENT_IMAGE_TOKENS", 100)
    monkeypatch.setattr(tiles, "TAIL_TOKENS", 64)
    image = noise(150, 150)
    seer, cold = Seer(twin("qwen3_vl")), Seer(twin("qwen3_vl"))
    seer.logits(asking(image, "One?"), [-1])
    expected = cold.logits(asking(image, "Two?"))
    assert np.array_equal(seer.logits(asking(image, "Two?"), [-1])[0], expected[-1])
    assert seer.tiles == 1
    assert np.array_equal(seer.logits(asking(image, "Two?")), expected)  # That needs all of it.
    assert seer.tiles == 2


@pytest.mark.usefixtures("own_cache")
def test_the_disk_keeps_a_prompt_with_images(twin):
    def run(*seeds):
        seer = Seer(twin(), "q8", uses_disk=True)
        prompt = asking(*(noise(150, 150, seed) for seed in seeds), "Which is it? " * 20)
        logits = seer.logits(prompt, [-1])
        seer.disk.flush()
        return logits, seer.tiles

    first, again, other = run(0, 1, 2), run(0, 1, 2), run(3, 1, 2)
    assert [tile_count for _, tile_count in (first, again, other)] == [3, 0, 3]
    assert np.array_equal(first[0], again[0])


def test_drafts_change_no_reply(twin, tmp_path):
    folder = shutil.copytree(twin(), tmp_path / "with a head")
    head = heads.save(tmp_path / "text", "qwen3_5", vocab_size=len(qwen_vision.make_tokenizer()))
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors |= {f"mtp.{name}": each.clone() for name, each in head.tensors().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")

    def reply(**options):
        seer = Seer(folder, **options)
        # Drafts must be worth checking, however poor they are.
        seer.engine._drafts.step_cost.seconds = lambda tokens: 1e3 + 1e-6 * tokens
        key = seer.start_reply(asking(*SEVERAL), max_tokens=40, drafts=bool(seer.backend.drafter))
        return seer.reply_of(key), seer.wait(key, Finished)[0]

    plain, _ = reply(draft="none")
    with_head, of_head = reply()
    with_model, of_model = reply(draft=str(twin()))
    assert plain == with_head == with_model
    assert of_head.drafted_tokens > 0
    assert of_model.drafted_tokens > 0


def test_a_request_pays_for_an_unusually_large_image(twin, monkeypatch):
    monkeypatch.setattr(tower, "USUAL_TILE_TOKENS", 100)
    seer = Seer(twin(), "q8")
    embedding, patch = 96 * 4, (64 + 32) * 4 + 2 * (2 * 32 * 2 + 12)
    seer.start_logits(asking(noise(80, 80)))
    assert seer.accepted.held_bytes == 100 * embedding
    seer.start_logits(asking(noise(160, 160), noise(80, 80)))
    assert seer.accepted.held_bytes >= 500 * embedding + 300 * 4 * patch


def test_mlxs_names_and_kernel(twin, tmp_path):
    folder = shutil.copytree(twin("qwen3_vl"), tmp_path / "mlx")
    tensors = {}
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        moved = torch.movedim(tensor, 1, -1).contiguous() if tensor.ndim == 5 else tensor
        tensors[name.replace("model.visual.", "vision_tower.")] = moved
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    assert_logits(Seer(folder), twin("qwen3_vl"), [noise(50, 70)])


def test_it_runs_on_native_by_itself(session, twin):
    model = session.text(twin(), threads=1)
    info = model.load()
    assert (info.backend, info.tasks) == ("native", ["text", "vision"])
    reply = model.generate("What is <|image_pad|>?", images=[noise(64, 48)], max_tokens=2)
    blind = model.generate(asking("What is <|image_pad|>?"), max_tokens=2)
    assert reply.usage.prompt_tokens == blind.usage.prompt_tokens + 8 * 6 + 2
