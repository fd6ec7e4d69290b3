"""One file for each task, or for two that differ only in their input."""

from typing import Any

from inferry.pipelines.task import Task
from inferry.pipelines.tasks.answers import QuestionAnswering
from inferry.pipelines.tasks.classification import ImageClassification, TextClassification
from inferry.pipelines.tasks.detection import ObjectDetection
from inferry.pipelines.tasks.embeddings import FeatureExtraction
from inferry.pipelines.tasks.entities import TokenClassification
from inferry.pipelines.tasks.ranking import TextRanking
from inferry.pipelines.tasks.tabular import TabularClassification, TabularRegression
from inferry.pipelines.tasks.zero_shot import ZeroShotClassification

ALL: list[type[Task[Any]]] = [
    FeatureExtraction,
    TextClassification,
    TokenClassification,
    ZeroShotClassification,
    TextRanking,
    QuestionAnswering,
    ImageClassification,
    ObjectDetection,
    TabularClassification,
    TabularRegression,
]
