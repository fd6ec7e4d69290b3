"""Embeddings, as sentence-transformers makes them."""

from collections.abc import Callable

import numpy as np

from inferry.backends.encoder import HIDDEN, TOKENS, Item
from inferry.checkpoints import recipe
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.readers import open_tensors
from inferry.core import checks, tasks
from inferry.core.errors import InvalidRequestError
from inferry.pipelines.task import Encoder, Floats, Output, Query, Task, finite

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

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self._texts = self.need_texts()
        self._recipe = recipe.read_recipe(encoder.checkpoint)
        self._prompts = recipe.read_prompts(encoder.checkpoint)
        self._lowercase = recipe.read_text_settings(encoder.checkpoint).do_lower_case
        named = {each.name: each for each in encoder.backend.outputs}
        output = named.get(HIDDEN) or named.get("token_embeddings") or named.get(POOLED)
        output = output or self.need_output(HIDDEN, 3, "a vector for each token")
        self.outputs, self._is_pooled = (output.name,), len(output.shape) == 2
        width = output.shape[-1]
        width = (
            width if isinstance(width, int) else encoder.checkpoint.config.get("hidden_size", "")
        )
        if not isinstance(width, int):
            self.refuse(f"neither {output.name} nor config.json gives the vectors' size")
        self._token_width = width
        self._width = width if self._is_pooled else width * len(self._recipe.pooling)
        self._layers = (
            [] if self._is_pooled else [self._dense(*each) for each in self._recipe.layers]
        )

    def _dense(self, folder: Checkpoint, layer: recipe.Dense) -> Callable[[Floats], Floats]:
        activation = ACTIVATIONS.get(layer.activation_function.rpartition(".")[2])
        if not activation or layer.use_residual:
            self.refuse(f"its Dense module has a residual, or uses {layer.activation_function}")
        tensors, rows = open_tensors(folder), layer.out_features
        tensors.expect("linear.weight", (rows, self._width))
        weight, bias = tensors.read("linear.weight", 0, rows), np.zeros(rows, np.float32)
        if layer.bias:
            tensors.expect("linear.bias", (rows,))
            bias = tensors.read("linear.bias", 0, rows)
        self._width = rows
        return lambda x: activation((weight * x).sum(1) + bias)  # BLAS's order of sums may vary.

    def check(self, parameters: tasks.FeatureExtraction) -> None:
        if parameters.pooling and (
            self._is_pooled or (self._layers and parameters.pooling != "none")
        ):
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
        if parameters.prompt is not None:
            if parameters.prompt_name is not None:
                raise InvalidRequestError("give prompt or prompt_name, not both", param="prompt")
            return parameters.prompt
        name, known = (
            parameters.prompt_name or self._prompts.default_prompt_name,
            self._prompts.prompts,
        )
        if name and not known:
            raise InvalidRequestError(
                "the model declares no prompts; give `prompt`", param="prompt_name"
            )
        return (name and known[checks.one_of("prompt_name", name, known)]) or ""

    def query(
        self, given: str | tasks.TokenIds, parameters: tasks.FeatureExtraction, name: str
    ) -> Query:
        prompt, skipped = self._prompt(parameters), 0
        if isinstance(given, str):
            text = (prompt + given).lower() if self._lowercase else prompt + given
            item = self._texts.item(text, name, parameters.truncate)
            if prompt and not self._recipe.pools_prompt:
                skipped = int(max(self._texts.encode(prompt, "prompt").parts[0], default=-1)) + 1
        else:
            item = self._item_of_ids(given.tokens, parameters, name)
        modes = (parameters.pooling,) if parameters.pooling else self._recipe.pooling
        by_token, size = parameters.pooling == "none", self.dimensions(parameters)
        normalize = parameters.normalize
        if normalize is None:
            normalize = self._recipe.normalize and not by_token

        def finish(outputs: list[Item]) -> Output:
            vectors: Floats = finite(outputs[0][self.outputs[0]])
            if not (by_token or self._is_pooled):
                first = min(skipped, len(vectors) - 1)
                vectors = np.concatenate([POOLINGS[mode](vectors[first:], first) for mode in modes])
                for layer in self._layers:
                    vectors = layer(vectors)
            vectors = vectors[..., :size]
            if normalize:
                vectors = vectors / np.maximum(
                    1e-12, np.square(vectors).sum(-1, keepdims=True) ** 0.5
                )
            return Output(vectors.astype("<f4").tobytes())

        return Query([item], finish, values=size * (len(item[TOKENS]) if by_token else 1))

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
