"""The larger encoders on their published weights, against the libraries they were made for."""

import numpy as np
import pytest
import sentence_transformers
import transformers

from tests.pipelines.test_published import SCORE, TEXTS
from tests.support import PROSE, download, encoders

OTHER_SCRIPTS = [
    "東京は日本の首都であり、世界で最も人口の多い都市圏の中心です。",
    "Москва стоит на реке, и зимой там часто идёт снег.",
    "تقع القاهرة على ضفاف نهر النيل، وهي أكبر مدن مصر.",
    "नई दिल्ली भारत की राजधानी है।",
    "서울은 대한민국의 수도입니다 🙂🎉",
    "Ἐν ἀρχῇ ἦν ὁ λόγος; cafe\u0301, naïve, Ǆ",
]
ODD = ["", " ", "a" * 500, "def f(x):\n\treturn x ** 2  # [SEP]", "1234567890 " * 40]
LONG = [PROSE[:2500], " ".join(OTHER_SCRIPTS * 12), PROSE[:50000]]  # The last fills any length.


@pytest.mark.parametrize(
    "name", ["nomic-ai/modernbert-embed-base", "sentence-transformers/all-mpnet-base-v2"]
)
def test_cosines(session, name):
    texts = [*encoders.SENTENCES[:20], *OTHER_SCRIPTS, *ODD, *LONG]
    ours = session.pipeline("feature-extraction", name, truncate=True, threads=1)
    assert ours.backend == "native"
    theirs = sentence_transformers.SentenceTransformer(str(download(name)))
    expected = theirs.encode(texts, batch_size=1)
    cosines = (np.array(ours(texts)) * expected).sum(1)
    print(f"{name}: the worst cosine is {cosines.min():.6f}, and the longest has {cosines[-1]:.6f}")
    assert cosines.min() >= 0.999


def test_bart_classifies_on_the_torch_backend(session):
    task, name = "zero-shot-classification", "facebook/bart-large-mnli"
    texts, labels = TEXTS[6:8], ["films", "tax law"]
    found = session.pipeline(task, name)(texts, candidate_labels=labels)
    expected = transformers.pipeline(task, str(download(name)))(texts, candidate_labels=labels)
    encoders.assert_same(found, expected, SCORE)
