"""Outputs have attributes, and are still the dicts that they were."""

import asyncio
import copy
import json
import pickle

import pytest
import yaml

import inferry
from inferry.core import tasks
from inferry.core.task_outputs import typed

TEXT = "Ada lives in Paris."
BOX = {"xmin": 1, "ymin": 2, "xmax": 3, "ymax": 4}


def assert_acts_as_a_dict(output, kind):
    plain = json.loads(json.dumps(output))
    assert type(output) is kind
    assert output == plain
    assert repr(output) == repr(plain)
    assert yaml.safe_dump(output) == yaml.dump(output) == yaml.safe_dump(plain)
    assert {key: getattr(output, key) for key in plain} == plain
    assert all(hasattr(kind, key) or key in kind.__annotations__ for key in plain)
    for twin in (pickle.loads(pickle.dumps(output)), copy.deepcopy(output)):
        assert (type(twin), twin) == (kind, plain)
    assert not hasattr(output, "absent")
    output["added"] = 1
    output.score = 2
    assert (output.added, output["score"]) == (1, 2)


@pytest.mark.parametrize(
    ("task", "head", "given", "parameters", "kind"),
    [
        ("text-classification", "classifier", TEXT, {}, inferry.Label),
        (
            "zero-shot-classification",
            "classifier",
            TEXT,
            {"candidate_labels": "a, b"},
            inferry.LabelScores,
        ),
        ("token-classification", "tagger", TEXT, {"ignore_labels": []}, inferry.Entity),
        (
            "text-ranking",
            "ranker",
            {"query": "Who?", "documents": [TEXT]},
            {"return_documents": True},
            inferry.RankedDocument,
        ),
        (
            "question-answering",
            "answerer",
            {"question": "Who?", "context": TEXT},
            {},
            inferry.Answer,
        ),
    ],
)
def test_every_way_to_call_gives_typed_outputs(
    shared_session, bert, task, head, given, parameters, kind
):
    async def main():
        async with shared_session.pipeline(task, bert[head], threads=1, **parameters) as pipeline:
            outputs = [pipeline(given), *pipeline([given]), *pipeline.map([given])]
            outputs.append(await pipeline.call_async(given))
        with pytest.raises(inferry.ShutdownError):
            pipeline(given)
        return outputs

    for output in asyncio.run(main()):
        assert_acts_as_a_dict(output[0] if isinstance(output, list) else output, kind)


def test_a_detections_box_has_attributes_too():
    (found,) = typed([{"score": 0.5, "label": "cat", "box": BOX}], tasks.ObjectDetection())
    assert pickle.loads(pickle.dumps(found)).box.xmax == 3
    assert_acts_as_a_dict(found, inferry.Detection)
