"""Decoders that serve as encoders: Qwen3-Embedding, Qwen3-Reranker and EmbeddingGemma."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from inferry.backends.native.architectures import encoder_files
from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.decoder_config import Layer
from inferry.backends.native.architectures.encoder import EncoderTrace
from inferry.backends.native.architectures.gemma3 import Gemma3
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.backends.native.architectures.qwen3 import Qwen3
from inferry.backends.native.graph import Graph, Value
from inferry.checkpoints import kinds, rerankers
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.encoders import CLASSIFIER
from inferry.checkpoints.kinds import Head
from inferry.checkpoints.tensors import Tensor, Tensors, stack
from inferry.core.errors import UnsupportedModelError

SCORE = "score"  # transformers' name for a decoder's classifier.


class PooledQwen3(Qwen3, frozen=True, kw_only=True):
    use_bidirectional_attention: bool | None = None  # Only a model's own code follows it.

    def unsupported_feature(self) -> str | None:
        if self.use_bidirectional_attention:
            return "use_bidirectional_attention"
        return super().unsupported_feature()

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        gguf.require_setting("attention.causal", True)
        return super().gguf_fields(gguf)

    def gguf_tensors(self, gguf: GgufCheckpoint) -> dict[str, Tensor]:
        return _without_output_head(gguf)

    def gguf_modules(self) -> dict[str, str]:
        return super().gguf_modules() | {"cls.output": SCORE}


class PooledGemma3(Gemma3, frozen=True, kw_only=True):
    """Gemma 3, whose tokens may also see those after them, as in EmbeddingGemma."""

    @property
    def looks_ahead(self) -> bool:
        return self.use_bidirectional_attention is True

    def unsupported_feature(self) -> str | None:
        if not self.looks_ahead:
            return super().unsupported_feature()
        causal = msgspec.structs.replace(self, use_bidirectional_attention=None, is_causal=True)
        return causal.unsupported_feature()

    def mix_tokens(self, graph: Graph, layer: Layer, x: Value) -> Value:
        if not self.looks_ahead:
            return super().mix_tokens(graph, layer, x)
        rotary = self.rotary_table(graph, layer)
        norm = self.layer_norm(layer, self.names.attention_norm)
        qkv = graph.linear("qkv", x, self.qkv_modules(layer), norm=norm, bias=self.has_bias("qkv"))
        window = self.window(layer)  # Half of it lies on each side.
        return graph.attention(
            qkv,
            self.heads(layer),
            rotary=rotary,
            causal=False,
            window=window // 2 + 1 if window else None,
            scale=self.attention_scale(layer),
            query_norm=self.layer_norm(layer, self.names.query_norm),
            key_norm=self.layer_norm(layer, self.names.key_norm),
        )

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        return super().gguf_fields(gguf) | {"use_bidirectional_attention": True}

    def gguf_tensors(self, gguf: GgufCheckpoint) -> dict[str, Tensor]:
        return _without_output_head(gguf)


# By `model_type`.
POOLED_DECODERS: dict[str, type[Decoder]] = {"qwen3": PooledQwen3, "gemma3_text": PooledGemma3}


class PooledDecoder:
    """A decoder with the methods of an `Encoder`. It reads each text whole, and keeps no cache."""

    token_types = 0

    def __init__(self, decoder: Decoder, checkpoint: Checkpoint) -> None:
        self.decoder = decoder
        self.model_type = decoder.model_type
        self.hidden_size = decoder.hidden_size
        self._head = kinds.head_of(checkpoint)
        self._padding_token = checkpoint.config.get("pad_token_id")

    @property
    def max_length(self) -> int:
        return self.decoder.max_context

    def positions(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.arange(len(tokens))

    def classified_token(self, tokens: NDArray[np.int64]) -> int:
        """The last one. As in transformers, a classifier passes over any padding at the end."""
        if self._head == "verdict":
            return len(tokens) - 1
        others = np.flatnonzero(tokens != self._padding_token)
        return int(others[-1]) if len(others) else 0

    def unsupported_feature(self) -> str | None:
        if self._head not in (None, "sequence", "verdict"):
            return f"a {self._head} head on a decoder"
        return self.decoder.unsupported_feature()

    def trace(self, graph: Graph, head: Head | None, labels: int) -> EncoderTrace:
        decoder = self.decoder
        graph.has_cache = False
        x = decoder.embed(graph, "model.embed_tokens")
        norm = decoder.norm(f"model.{decoder.names.final_norm}")
        if head is None:
            for layer in decoder.layers():
                x = decoder.finish_layer(graph, layer, decoder.mix_tokens(graph, layer, x), x)
            return EncoderTrace(graph.normalize(x, norm))
        x = decoder.trace_layers(graph, decoder.layers(), x)
        if head == "sequence":
            return EncoderTrace(graph.linear("head", x, {SCORE: labels}, norm=norm, role="exact"))
        # The softmax of two logits is the sigmoid of their difference.
        logits = graph.linear("head", x, {SCORE: 2}, norm=norm, role="exact")
        yes, no = graph.slice(logits, 0, 1), graph.slice(logits, 1, 1)
        return EncoderTrace(graph.add(yes, graph.scale(no, -1)))

    def open_tensors(self, checkpoint: Checkpoint) -> Tensors:
        """A verdict needs only two rows of the output head, which a GGUF file has apart."""
        tensors = self.decoder.open_tensors(checkpoint)
        if isinstance(checkpoint, GgufCheckpoint):
            if self._head and CLASSIFIER not in checkpoint.tensors:
                raise UnsupportedModelError(
                    f"{checkpoint.path} is a reranker that lacks its {CLASSIFIER}; "
                    "convert the model again with a current llama.cpp"
                )
        elif self._head == "verdict":
            head = self._output_head(tensors)
            rows = [head.rows(token, token + 1) for token in rerankers.verdict_tokens(checkpoint)]
            return Tensors(tensors.source, tensors.stored | {f"{SCORE}.weight": stack(rows)})
        return tensors

    def _output_head(self, tensors: Tensors) -> Tensor:
        is_tied = self.decoder.ties_embeddings and "lm_head.weight" not in tensors
        name = "model.embed_tokens.weight" if is_tied else "lm_head.weight"
        tensors.expect(name, (self.decoder.vocab_size, self.hidden_size))
        return tensors.stored.get(name) or tensors.stored[name.removeprefix("model.")]


def _without_output_head(gguf: GgufCheckpoint) -> dict[str, Tensor]:
    tensors = encoder_files.body_tensors(gguf)
    tensors.pop("output.weight", None)
    return tensors
