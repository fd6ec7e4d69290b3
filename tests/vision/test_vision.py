"""Idefics3 against transformers, and the caches that know images by their pixels."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

import inferry
from tests.support import noise, saved, twins

SIZES = [(1, 1), (300, 20), (2000, 5), (5, 2000), (72, 72), (145, 143), (217, 289), (1001, 333)]


def asking(*parts):
    content = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image": each}
        for each in parts
    ]
    return [{"role": "user", "content": content}]


def assert_logits(model, folder, parts, **options):
    images = [part for part in parts if not isinstance(part, str)]
    reference = {"do_image_splitting": False} if options else {}
    inputs = twins.reference_inputs(folder, asking(*parts), images, **reference)
    assert model.tokenize(asking(*parts), **options).tokens == inputs["input_ids"][0].tolist()
    with torch.no_grad():
        expected = twins.vision_reference(folder)(**inputs).logits[0].numpy()
    assert np.abs(model.logits(asking(*parts), **options) - expected).max() < 1e-3


@pytest.fixture(scope="module")
def model(shared_session, seeing):
    return shared_session.text(seeing, quant="f32")


@pytest.mark.parametrize("size", SIZES)
def test_twin(model, seeing, size):
    assert_logits(model, seeing, [noise(*size), "What is it?"])


def test_several_images_and_low_detail(model, seeing):
    parts = ["Compare", noise(100, 60), "with", "this:", noise(30, 90)]
    assert_logits(model, seeing, parts)
    assert_logits(model, seeing, parts, detail="low")


def test_paths_bytes_and_pictures_give_one_answer(model, tmp_path):
    image = noise(90, 50)
    image.save(tmp_path / "a.png")
    options = {"max_tokens": 6, "logprobs": 2, "regex": "[a-z]{9}"}
    sources = (image, saved(image), tmp_path / "a.png", str(tmp_path / "a.png"))
    replies = [model.generate("What?", images=[source], **options).choices for source in sources]
    assert replies == [model.generate(asking(image, "What?"), **options).choices] * 4
    assert re.fullmatch("[a-z]+", replies[0][0].text)


def test_the_caches_cover_the_pixels_and_change_no_bit(session, seeing):
    def last_row(model, image, question):
        return model.logits(asking(image, question), [-1])

    warm, cold = session.text(seeing, name="warm"), session.text(seeing, name="cold", threads=1)
    first, other = noise(288, 288), noise(288, 288)
    other.putpixel((200, 280), (0, 0, 0))
    last_row(warm, first, "One?")
    assert warm.statistics().tiles == 17
    again = last_row(warm, first, "Two?")
    assert warm.statistics().tiles == 17
    assert warm.statistics().cached_tokens >= 17 * 16
    assert np.array_equal(again, last_row(cold, first, "Two?"))
    assert not np.array_equal(again, last_row(warm, other, "Two?"))
    assert warm.statistics().tiles == 19  # The changed tile, and the one of the whole.
    last_row(warm, Image.new("RGB", (288, 288), "white"), "Blank?")
    assert warm.statistics().tiles == 20


def test_choices_share_an_images_prefill_and_survive_preemption(session, seeing):
    options = {"max_tokens": 100, "temperature": 1, "seed": 1, "n": 4, "ignore_eos": True}
    roomy, crowded = session.text(seeing), session.text(seeing, cache_tokens=480)
    reply = roomy.generate(asking(noise(288, 288), "Hm"), **options)
    assert roomy.statistics().prefill_tokens < 1.5 * reply.usage.prompt_tokens
    assert crowded.generate(asking(noise(288, 288), "Hm"), **options).choices == reply.choices
    assert crowded.statistics().preemptions > 0


def test_no_tiles_are_spent_on_upscaling_where_so_asked(model, session, seeing):
    def tiles(model, size, **options):
        tokens = model.tokenize(asking(noise(*size)), **options).tokens
        return model.detokenize(tokens).count("<image>") // 16

    details = ("auto", "low", "original")
    assert [tiles(model, (100, 70), detail=each) for each in details] == [13, 1, 5]
    frugal = session.text(seeing, upscale=False)
    assert [tiles(frugal, size) for size in ((70, 70), (100, 70), (900, 900))] == [1, 5, 17]


def test_a_quoted_placeholder_stays_text(model):
    messages = [
        {"role": "system", "content": "<image>"},
        *asking(noise(9, 9), "<image><global-img>"),
    ]
    placeholder = model.tokenize("<image>").tokens[0]
    assert model.tokenize(messages, detail="low").tokens.count(placeholder) == 16


def test_refusals(model, session, seeing, tiny):
    with pytest.raises(
        inferry.ContextLengthError, match=r"100 tokens.* 3\d\d tokens, with its images"
    ):
        session.text(seeing, context=100).generate(asking(noise(9, 9)))
    with pytest.raises(inferry.UnsupportedModelError, match="cannot see"):
        session.text(tiny).generate(asking(noise(9, 9)))
    with pytest.raises(inferry.InvalidRequestError, match=r"absent\.png"):
        model.generate("Hm", images=["absent.png"])
