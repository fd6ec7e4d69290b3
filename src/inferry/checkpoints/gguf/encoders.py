"""What a GGUF file says of itself when its model embeds, classifies or ranks."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from inferry.checkpoints.gguf.vocabulary import Vocabulary
from inferry.checkpoints.tensors import Tensor

# The values of `pooling_type`, by sentence-transformers' names. 0 is for none.
POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}
RANKING = 4
CLASSIFIER = "cls.output.weight"
# They follow the pooling, in this order. Two are llama.cpp's names, and two Ollama's.
DENSE_LAYERS = ("dense_2", "dense_3", "dense.0", "dense.1")
# By GGUF's name for the architecture. Any other is given as it is.
MODEL_TYPES = {
    "modern-bert": "modernbert",
    "nomic-bert": "nomic_bert",
    "gemma-embedding": "gemma3_text",
    "gemma3": "gemma3_text",  # Ollama's EmbeddingGemma.
}
ONLY_ENCODERS = ("bert", "modern-bert", "nomic-bert", "gemma-embedding")
# Its early files may neither name a pooling, nor add the token that is pooled.
QWEN3_EMBEDDING = re.compile(r"qwen3.embed", re.IGNORECASE)
QWEN3_POOLED_TOKEN = "<|endoftext|>"


class EncoderHeader:
    """The part of a file's header that says which tasks its model does, and how."""

    def __init__(
        self, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], must_generate: bool
    ) -> None:
        self._metadata = metadata
        self._tensors = tensors
        self._architecture = str(metadata.get("general.architecture"))[:100]
        name = str(metadata.get("general.name", ""))
        is_qwen3 = self._architecture == "qwen3"
        is_named = is_qwen3 and bool(QWEN3_EMBEDDING.search(name))
        self.is_known_only_by_name = is_named and not self._setting("pooling_type")
        self._is_qwen3_embedding = is_named and not (self.is_known_only_by_name and must_generate)

    @property
    def is_encoder(self) -> bool:
        is_pooled = (
            self._setting("pooling_type") in (*POOLINGS, RANKING) or self._is_qwen3_embedding
        )
        return is_pooled or self._architecture in ONLY_ENCODERS

    @property
    def pooling(self) -> str:
        number = self._setting("pooling_type")
        if type(number) is int and number in POOLINGS:
            return POOLINGS[number]
        return "lasttoken" if self._architecture == "qwen3" else "mean"

    @property
    def rerank_template(self) -> str | None:
        template = self._metadata.get("tokenizer.chat_template.rerank")
        return template if isinstance(template, str) else None

    def config(self) -> dict[str, Any]:
        """The keys of config.json that tasks read. An architecture reads the rest from the file."""
        model_type = MODEL_TYPES.get(self._architecture, self._architecture)
        if model_type == "bert" and "token_types.weight" not in self._tensors:
            model_type = "distilbert"
        config: dict[str, Any] = {
            "model_type": model_type,
            "hidden_size": self._setting("embedding_length"),
            "max_position_embeddings": self._setting("context_length"),
        }
        if embedding := self._tensors.get("token_embd.weight"):
            config["vocab_size"] = embedding.shape[0]
        if CLASSIFIER in self._tensors or self._setting("pooling_type") == RANKING:
            config["architectures"] = ["ModelForSequenceClassification"]
            labels = self._setting("classifier.output_labels")
            if isinstance(labels, list) and labels:
                config["id2label"] = dict(enumerate(labels))
            else:
                config["num_labels"] = 1
        return config

    def with_pooled_token(self, vocabulary: Vocabulary) -> Vocabulary:
        """The vocabulary, set to end each text with the token that the model pools."""
        if not (self._is_qwen3_embedding and QWEN3_POOLED_TOKEN in vocabulary.tokens):
            return vocabulary
        token = vocabulary.tokens.index(QWEN3_POOLED_TOKEN)
        return msgspec.structs.replace(vocabulary, eos_token_id=token, add_eos_token=True)

    def _setting(self, key: str) -> Any:
        return self._metadata.get(f"{self._architecture}.{key}")
