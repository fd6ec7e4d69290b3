"""SmolVLM and granite-docling on their published weights, against transformers."""

import numpy as np
import pytest

from inferry.checkpoints.folder import Checkpoint
from inferry.media.tiling import Tiling
from tests.support import DOCLING, SMOLVLM, download, noise, pages, twins
from tests.vision.test_vision import asking, assert_logits


@pytest.mark.parametrize("name", [SMOLVLM, DOCLING])
def test_tiles_tokens_and_logits(session, name):
    folder, (page, _) = download(name), pages.picture(pages.table)
    tiling = Checkpoint(name, folder).read_json("preprocessor_config.json", Tiling)
    model = session.text(name, quant="f32")
    for image in (page, noise(1, 1), noise(300, 20), noise(2000, 5), noise(3001, 2500)):
        messages = asking(image, "Read the text at <loc_5><loc_9>.")
        inputs = twins.reference_inputs(folder, messages, [image])
        tiles = [
            tiling.normalize(tile) for tile in tiling.tiles(image, tiling.plan(image.size, "high"))
        ]
        assert np.array_equal(np.stack(tiles).transpose(0, 3, 1, 2), inputs["pixel_values"][0])
        assert model.tokenize(messages).tokens == inputs["input_ids"][0].tolist()
    assert_logits(model, folder, [page.crop((0, 100, 1224, 260)), "Convert this page to docling."])
