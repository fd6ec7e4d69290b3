"""What needs torchvision and timm, and so an environment of its own: `make test-vision`."""

import transformers

from tests.support import download, encoders


def test_detr(session):
    name, pictures = (
        "facebook/detr-resnet-50",
        list(map(encoders.photo, ["china.jpg", "flower.jpg"])),
    )
    found = session.pipeline("object-detection", name)(pictures, threshold=0.1)
    folder = str(download(name))
    processor = transformers.DetrImageProcessorPil.from_pretrained(folder)
    expected = transformers.pipeline("object-detection", folder, image_processor=processor)(
        pictures, threshold=0.1
    )
    assert any(expected)
    encoders.assert_same(found, expected, 0.02)
