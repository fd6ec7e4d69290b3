"""ONNX files: tables from scikit-learn, choosing a file, external data, and shapes."""

import io
import shutil

import numpy as np
import onnx
import pytest
import skl2onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import (
    compose,
    datasets,
    ensemble,
    impute,
    linear_model,
    naive_bayes,
    pipeline,
    preprocessing,
    svm,
)

import inferry
from inferry.backends.encoder import HIDDEN
from inferry.backends.onnx.backend import OnnxBackend
from inferry.checkpoints.folder import Checkpoint
from inferry.core.options import ModelOptions
from tests.support import encoders
from tests.support.encoders import TEXTS

ROWS, SPECIES = datasets.load_iris(return_X_y=True)
ROWS = ROWS.astype(np.float32)


@pytest.mark.parametrize(
    ("model", "labels", "zipmap"),
    [
        (
            ensemble.RandomForestClassifier(9, random_state=0),
            np.array(["b", "é", "a"])[SPECIES],
            True,
        ),
        (linear_model.LogisticRegression(max_iter=999), SPECIES * 7 - 7, False),
        (ensemble.BaggingClassifier(n_estimators=3, random_state=0), SPECIES * 7 - 7, False),
        (naive_bayes.GaussianNB(), np.array(["b", "é", "a"])[SPECIES], False),
    ],
)
def test_classifiers(session, model, labels, zipmap):
    exported = skl2onnx.to_onnx(model.fit(ROWS, labels), ROWS[:1], options={"zipmap": zipmap})
    ours = session.pipeline("tabular-classification", io.BytesIO(exported.SerializeToString()))
    assert ours.metadata().labels == model.classes_.tolist()
    found = ours(ROWS)
    assert [each[0]["label"] for each in found] == model.predict(ROWS).tolist()
    scores = [
        [{e["label"]: e["score"] for e in each}[label] for label in model.classes_]
        for each in found
    ]
    np.testing.assert_allclose(scores, model.predict_proba(ROWS), atol=1e-5)
    assert ours(ROWS[0].tolist(), top_k=1)[0]["label"] == labels[0]
    with pytest.raises(
        inferry.InvalidRequestError, match=r"inputs\[1\] has 3 values, and the model takes 4"
    ):
        ours([[1, 2, 3, 4], [1, 2, 3]])
    with pytest.raises(inferry.InvalidRequestError, match="numbers"):
        ours([1, 2, "3", 4])
    with pytest.raises(inferry.UnsupportedModelError, match="is a label"):
        session.pipeline("tabular-regression", exported.SerializeToString())


def test_margins_are_not_passed_off_as_scores(session):
    model = svm.SVC().fit(ROWS, np.minimum(SPECIES, 1))
    ours = session.pipeline(
        "tabular-classification", skl2onnx.to_onnx(model, ROWS[:1]).SerializeToString()
    )
    assert ours(ROWS) == [[{"label": each, "score": None}] for each in model.predict(ROWS)]


def test_regression_on_named_columns_with_a_missing_value(session, tmp_path):
    table = np.array(
        [[size, "abc"[kind]] for size, kind in zip(ROWS[:, 0], SPECIES, strict=True)], object
    )
    columns = [("size", impute.SimpleImputer(), [0]), ("kind", preprocessing.OneHotEncoder(), [1])]
    model = pipeline.make_pipeline(compose.ColumnTransformer(columns), linear_model.Ridge()).fit(
        table, ROWS[:, 2]
    )
    types = [("size", FloatTensorType([None, 1])), ("kind", StringTensorType([None, 1]))]
    path = tmp_path / "Petals.ONNX"
    path.write_bytes(skl2onnx.to_onnx(model, initial_types=types).SerializeToString())
    ours = session.pipeline("tabular-regression", path)
    expected = model.predict(np.array([[5.0, "a"], [np.nan, "c"], [6.0, "b"]], object))
    found = ours([{"kind": "a", "size": 5}, {"size": None, "kind": "c"}, [6.0, "b"]])
    np.testing.assert_allclose(found, expected, atol=1e-5)
    with pytest.raises(inferry.InvalidRequestError, match="lacks the column size"):
        ours({"kind": "a"})
    results = list(ours.map([[5, "a"], [5, "unheard of"], [6, "b"]], return_errors=True))
    assert [isinstance(each, inferry.InvalidRequestError) for each in results] == [
        False,
        True,
        False,
    ]


def test_choosing_a_file_and_external_data(session, bert, tmp_path):
    expected = session.pipeline("feature-extraction", bert["embedder"], quant="f32")(TEXTS)
    folder = shutil.copytree(
        bert["embedder"], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    whole = (folder / "onnx/model.onnx").rename(folder / "onnx/whole.onnx")
    onnx.save(
        onnx.load(whole),
        folder / "onnx/split.onnx",
        save_as_external_data=True,
        location="weights.bin",
    )
    with pytest.raises(
        inferry.InvalidRequestError, match=r"several.*onnx/split.onnx, onnx/whole.onnx"
    ):
        session.pipeline("feature-extraction", folder)
    for model, file in ((folder, "split.onnx"), (folder, whole.read_bytes()), (whole, None)):
        with session.pipeline(
            "feature-extraction", model, onnx_file=file, onnx_providers=["cpu"], threads=1
        ) as ours:
            np.testing.assert_allclose(ours(TEXTS), expected, atol=1e-5)
    with pytest.raises(inferry.InvalidRequestError, match=r"installed.*'tensorrt'"):
        session.pipeline("feature-extraction", whole, onnx_providers=["tensorrt"])
    (folder / "onnx/weights.bin").unlink()
    with pytest.raises(inferry.CheckpointError, match=r"needs onnx/weights\.bin"):
        session.pipeline("feature-extraction", folder, onnx_file="split.onnx")
    whole.write_bytes(whole.read_bytes()[:5000])
    with pytest.raises(inferry.CheckpointError, match=r"whole\.onnx is truncated"):
        session.pipeline("feature-extraction", whole)


def test_an_onnx_option_is_never_dropped(session, bert):
    assert (
        session.pipeline("feature-extraction", bert["embedder"], onnx_buckets=True).backend
        == "onnx"
    )


def test_buckets_and_fixed_shapes_change_no_result(bert, tmp_path):
    def loaded(folder, **values):
        backend = OnnxBackend(
            Checkpoint("", folder), ModelOptions.of(folder, values), inferry.Limits()
        )
        backend.load(1, id)
        return backend

    rng = np.random.default_rng(0)
    items = [
        {"input_ids": rng.integers(5, 99, n), "token_type_ids": np.zeros(n, int)}
        for n in (3, 4, 7, 9, 20, 24)
    ]
    plain = loaded(bert["embedder"])
    expected = [plain.run([item], [HIDDEN])[0][HIDDEN] for item in items]
    bucketed = loaded(
        bert["embedder"], onnx_buckets={"batches": [1, 4], "lengths": [8, 32], "cached_shapes": 2}
    )
    fixed = loaded(encoders.export(encoders.save(tmp_path), fixed=True))
    assert (bucketed.max_length, fixed.max_length) == (32, 24)
    for backend in (plain, bucketed, fixed):
        for count in (1, 3, 6):
            for found, alone in zip(backend.run(items[:count], [HIDDEN]), expected, strict=False):
                np.testing.assert_allclose(found[HIDDEN], alone, atol=1e-5)
    assert len(bucketed._sessions) == 2
    sizes = {"batch": 4, "sequence": 32}
    assert bucketed._sessions.get(sizes).get_inputs()[0].shape == [4, 32]
