"""Embeddings, as sentence-transformers makes them."""

from collections.abc import Callable

import numpy as np

from inferry.backends.encoder import HIDDEN, TOKENS, Item
from inferry.checkpoints import recipe
from inferry.checkpoints.readers import open_tensors
from inferry.core import checks, tasks
from inferry.core.errors import InvalidRequestError
from inferry.pipelines.task import Floats, LoadedEncoder, PreparedInput, Task, TaskOutput, finite

POOLED = "sentence_embedding"
# Each takes the tokens' vectors, and the position of the first of them.
POOLINGS: dict[str, Callable[[Floats, int], Floats]] = {
    "cls": lambda rows, _: rows[0],
    "lasttoken": lambda rows, _: rows[-1],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, first: np.average(rows, 0, np.arange(len(rows)) + first + 1),
}
ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
}


class FeatureExtraction(Task[tasks.FeatureExtraction]):
    name = "feature-extraction"

    def __init__(self, encoder: LoadedEncoder) -> None:
        super().__init__(encoder)
        self._texts = self.require_texts()
        self._recipe = recipe.read_recipe(encoder.checkpoint)
        self._prompts = recipe.read_prompts(encoder.checkpoint)
        self._lowercase = recipe.read_text_settings(encoder.checkpoint).do_lower_case
        named = {each.name: each for each in encoder.backend.outputs}
        output = named.get(HIDDEN) or named.get("token_embeddings") or named.get(POOLED)
        output = output or self.require_output(HIDDEN, 3, "a vector for each token")
        self.outputs = (output.name,)
        self._is_pooled = len(output.shape) == 2  # An export may hold all the modules.
        width = output.shape[-1]
        if not isinstance(width, int):
            width = encoder.checkpoint.config.get("hidden_size", "")
        if not isinstance(width, int):
            self.refuse(f"neither {output.name} nor config.json gives the vectors' size")
        self._token_width = width
        self._width = width  # Of the finished vector.
        self._layers = []
        if not self._is_pooled:
            self._width *= len(self._recipe.pooling)
            for layer in self._recipe.layers:
                self._layers.append(self._dense(layer, self._width))
                self._width = layer.settings.out_features

    def _dense(self, stored: recipe.DenseLayer, width: int) -> Callable[[Floats], Floats]:
        """Loads a Dense module whose input has `width` values."""
        layer, checkpoint, module = stored
        activation = ACTIVATIONS.get(layer.activation_function.rpartition(".")[2])
        if not activation or layer.use_residual:
            self.refuse(f"its Dense module has a residual, or uses {layer.activation_function}")
        tensors = open_tensors(checkpoint)
        rows = layer.out_features
        tensors.expect(f"{module}.weight", (rows, width))
        weight = tensors.read(f"{module}.weight", 0, rows)
        bias = np.zeros(rows, np.float32)
        if layer.bias:
            tensors.expect(f"{module}.bias", (rows,))
            bias = tensors.read(f"{module}.bias", 0, rows)
        # BLAS's order of sums may vary, and einsum's does not.
        return lambda x: activation(np.einsum("oi,i->o", weight, x) + bias)

    def check(self, parameters: tasks.FeatureExtraction) -> None:
        # Dense modules were trained on one pooling, and only `none` leaves them out.
        feeds_dense = self._layers and parameters.pooling != "none"
        if parameters.pooling and (self._is_pooled or feeds_dense):
            raise InvalidRequestError("this model's pooling cannot be changed", param="pooling")
        if parameters.dimensions:
            checks.integer("dimensions", parameters.dimensions, 1, self._full_width(parameters))
        self._prompt(parameters)

    def _full_width(self, parameters: tasks.FeatureExtraction) -> int:
        return self._token_width if parameters.pooling else self._width

    def dimensions(self, parameters: tasks.FeatureExtraction) -> int:
        full = self._full_width(parameters)
        return parameters.dimensions or min(full, self._prompts.truncate_dim or full)

    def _prompt(self, parameters: tasks.FeatureExtraction) -> str:
        """The text that goes before each input."""
        if parameters.prompt is not None:
            if parameters.prompt_name is not None:
                raise InvalidRequestError("give prompt or prompt_name, not both", param="prompt")
            return parameters.prompt
        name = parameters.prompt_name or self._prompts.default_prompt_name
        if not name:
            return ""
        known = self._prompts.prompts
        if not known:
            raise InvalidRequestError(
                "the model declares no prompts; give `prompt`", param="prompt_name"
            )
        return known[checks.one_of("prompt_name", name, known)] or ""

    def prepare(
        self, given: str | tasks.TokenIds, parameters: tasks.FeatureExtraction, name: str
    ) -> PreparedInput:
        prompt = self._prompt(parameters)
        skipped = 0  # The first tokens, which are left out of the pooling.
        if isinstance(given, str):
            text = (prompt + given).lower() if self._lowercase else prompt + given
            special = parameters.add_special_tokens
            item = self._texts.item(text, name, parameters.truncate, add_special_tokens=special)
            if prompt and not self._recipe.pools_prompt:
                encoded = self._texts.encode(prompt, "prompt", add_special_tokens=special)
                prompt_positions, _ = encoded.parts
                skipped = int(max(prompt_positions, default=-1)) + 1
        else:
            item = self._item_of_ids(given.tokens, parameters, name)
        modes = (parameters.pooling,) if parameters.pooling else self._recipe.pooling
        by_token = parameters.pooling == "none"
        size = self.dimensions(parameters)
        normalize = parameters.normalize
        if normalize is None:
            normalize = self._recipe.normalize and not by_token

        def finish(outputs: list[Item]) -> TaskOutput:
            vectors: Floats = finite(outputs[0][self.outputs[0]])
            if not (by_token or self._is_pooled):
                first = min(skipped, len(vectors) - 1)
                vectors = np.concatenate([POOLINGS[mode](vectors[first:], first) for mode in modes])
                for layer in self._layers:
                    vectors = layer(vectors)
            vectors = vectors[..., :size]
            if normalize:
                lengths = np.square(vectors).sum(-1, keepdims=True) ** 0.5
                vectors = vectors / np.maximum(1e-12, lengths)
            return TaskOutput(vectors.astype("<f4").tobytes())

        return PreparedInput([item], finish, values=size * (len(item[TOKENS]) if by_token else 1))

    def _item_of_ids(
        self, tokens: list[int], parameters: tasks.FeatureExtraction, name: str
    ) -> Item:
        if not self.encoder.options.accept_token_ids:
            raise InvalidRequestError(
                f"{name} is token ids, which may be another tokenizer's; send text (in LangChain, "
                "set check_embedding_ctx_length=False), or set accept_token_ids for this model",
                param=name,
            )
        if parameters.prompt or parameters.prompt_name:
            raise InvalidRequestError("a prompt cannot be put before token ids", param="prompt")
        checks.integer(name, max(tokens), 0, self._texts.tokenizer.size - 1)
        return self._texts.item_of_ids(tokens, name, parameters.truncate)
