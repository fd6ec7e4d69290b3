"""A Qwen3.5 vision twin on the torch backend, asked as Surya's OCR client asks."""

import base64
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch
import transformers
from PIL import Image

from tests.models.test_torch_backend import HYBRID
from tests.support import noise, saved, twins
from tests.support.server import serve

MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
TEMPLATE = twins.VISION_TEMPLATE.replace("<image>", "".join(MARKS[:3]))
BOX = {"type": "string", "pattern": r"^\d{1,3} \d{1,3} \d{1,3} \d{1,3}$"}
LAYOUT = {
    "type": "array",
    "minItems": 1,
    "maxItems": 3,
    "items": {
        "type": "object",
        "properties": {"label": {"enum": ["Text", "Table"]}, "bbox": BOX},
        "required": ["label", "bbox"],
        "additionalProperties": False,
    },
}


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    folder, tokenizer = (
        tmp_path_factory.mktemp("hybrid"),
        twins.make_tokenizer(template=None, added=[]),
    )
    tokenizer.backend_tokenizer.post_processor = twins.processors.ByteLevel()
    tokenizer.add_special_tokens({"additional_special_tokens": MARKS})
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    }
    tower = {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "out_hidden_size": 80,
    }
    config = transformers.Qwen3_5Config(
        text_config=twins.SHAPE | HYBRID | {"vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config=tower | {"initializer_range": 0.15},
        **dict(zip(names, tokenizer.convert_tokens_to_ids(MARKS), strict=True)),
    )
    torch.manual_seed(0)
    twins.disturb(model := transformers.Qwen3_5ForConditionalGeneration(config).eval())
    model.save_pretrained(folder)
    pictures = transformers.Qwen2VLImageProcessor(
        patch_size=16, min_pixels=64**2, max_pixels=256**2
    )
    processor = transformers.Qwen3VLProcessor(
        pictures, tokenizer, transformers.Qwen3VLVideoProcessor(), TEMPLATE
    )
    processor.save_pretrained(folder)
    with serve("-m", f"surya={folder}", "--backend", "torch") as server:
        yield server, model, processor


def ask(server, jpeg, **more):
    url = "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "Read it."},
    ]
    settings = {"temperature": 0, "top_p": 0.1, "logprobs": True, "max_tokens": 200} | more
    return server.openai.chat.completions.create(
        model="surya", messages=[{"role": "user", "content": content}], **settings
    ).choices[0]


def test_concurrent_pages_give_transformers_logprobs(twin):
    server, model, processor = twin
    pages = [saved(noise(*size), "JPEG") for size in [(200, 120), (90, 300), (64, 64)]]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda page: ask(server, page, max_tokens=24), pages))
    content = [{"type": "image"}, {"type": "text", "text": "Read it."}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    for page, reply in zip(pages, replies, strict=True):
        inputs = processor(text=[text], images=[Image.open(io.BytesIO(page))], return_tensors="pt")
        output = model.generate(
            **inputs, max_new_tokens=24, output_logits=True, return_dict_in_generate=True
        )
        expected = [
            float(row.log_softmax(-1).max()) for row in output.logits if row.argmax() != twins.END
        ]
        assert [each.logprob for each in reply.logprobs.content] == pytest.approx(
            expected, abs=1e-3
        )


def test_a_strict_schema_and_a_regex(twin):
    page = saved(noise(200, 120), "JPEG")
    form = {
        "type": "json_schema",
        "json_schema": {"name": "layout", "schema": LAYOUT, "strict": True},
    }
    reply = ask(twin[0], page, response_format=form)
    jsonschema.validate(json.loads(reply.message.content), LAYOUT)
    assert (
        b"".join(bytes(each.bytes) for each in reply.logprobs.content).decode()
        == reply.message.content
    )
    pattern = r"<p>[a-z]{1,9}</p>"
    assert re.fullmatch(
        pattern, ask(twin[0], page, extra_body={"guided_regex": pattern}).message.content
    )
