"""RoBERTa and XLM-RoBERTa: BERT whose positions count from the padding token's id."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from inferry.backends.native.architectures.bert import Bert
from inferry.backends.native.graph import Activation


class Roberta(Bert, frozen=True, kw_only=True):
    pad_token_id: int = 1

    model_types: ClassVar[tuple[str, ...]] = ("roberta", "xlm-roberta")
    root = "roberta"
    sequence_head = ("classifier.dense", Activation.TANH, "classifier.out_proj")

    @property
    def padding_token(self) -> int:
        return self.pad_token_id

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.padding_token - 1

    def positions(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        counted = tokens != self.padding_token
        return np.where(counted, np.cumsum(counted), 0) + self.padding_token
