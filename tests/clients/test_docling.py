"""The request that Docling's client sends, to the published model that it is made for."""

from PIL import Image, ImageDraw

from tests.support import DOCLING, image_part, saved
from tests.support.server import serve


def test_the_tags_are_kept_unless_a_request_drops_them():
    page = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(page).text((40, 40), "Rivers of Europe", "black", font_size=28)
    image = image_part(saved(page), detail="low")
    content = [image, {"type": "text", "text": "Convert this page to docling."}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 12, "temperature": 0}
    body["stop"] = ["</doctag>", "<|end_of_text|>"]
    with serve("-m", DOCLING) as server:
        kept, dropped = (
            server.post("/v1/chat/completions", **body, **fields).json()["choices"][0]["message"]
            for fields in ({}, {"skip_special_tokens": True})
        )
    assert kept["content"].startswith("<doctag>")
    assert "<doctag>" not in dropped["content"]
