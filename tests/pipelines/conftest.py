import pytest

from tests.support import encoders

HEADS = {
    "embedder": ("", None),
    "classifier": ("ForSequenceClassification", encoders.NLI),
    "ranker": ("ForSequenceClassification", ["LABEL_0"]),
    "tagger": ("ForTokenClassification", encoders.ENTITIES),
    "answerer": ("ForQuestionAnswering", None),
}


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """A twin for each head, with safetensors and ONNX weights."""
    return {
        name: encoders.export(encoders.save(tmp_path_factory.mktemp(name), "bert", *head))
        for name, head in HEADS.items()
    }
