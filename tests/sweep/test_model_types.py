"""A twin of each text model that transformers has, on the torch backend."""

import pytest
import torch

import inferry
from tests.support import shrunken
from tests.support.bench import Bench, assert_same_as

MODEL_TYPES = sorted({*shrunken.CAUSAL, *shrunken.MULTIMODAL})
# Their prompt's tokens see those after them.
REFUSED = {"cpmant", "paligemma", "prophetnet", "xlm", "xlnet"}
# transformers' `generate` differs from their own forward pass, which we follow.
GENERATE_DIFFERS = {"camembert", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"}
# Twins whose answers differ from transformers', with the reason.
DIFFERENT = {
    "shieldgemma2": "transformers saves it without its head",
    "unlimited_ocr": "its window begins after the prompt, which it takes to be the first chunk",
}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_twin_gives_transformers_answers(tmp_path, model_type, request):
    try:
        reference = shrunken.load(shrunken.save(tmp_path, model_type), model_type)
        with torch.no_grad():
            reference(input_ids=torch.arange(20, 50)[None])
    except Exception as error:
        pytest.skip(f"no twin runs on text in transformers: {error!r:.200}")
    if model_type in REFUSED:
        with pytest.raises(inferry.UnsupportedModelError, match=f"{model_type} is not supported"):
            Bench(tmp_path)
        return
    if model_type in DIFFERENT:
        request.applymarker(pytest.mark.xfail(reason=DIFFERENT[model_type], strict=True))
    assert_same_as(reference, Bench(tmp_path), tmp_path, model_type not in GENERATE_DIFFERS)
