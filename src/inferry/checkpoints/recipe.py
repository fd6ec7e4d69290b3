"""How a sentence-transformers model makes an embedding from its tokens' vectors."""

import logging
import re
from itertools import chain, repeat
from typing import Any, NamedTuple

import msgspec

from inferry.checkpoints.folder import CONFIG, Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.encoders import DENSE_LAYERS
from inferry.checkpoints.kinds import MODULES
from inferry.core.errors import UnsupportedModelError

TEXT_SETTINGS = "sentence_bert_config.json"
PROMPTS = "config_sentence_transformers.json"
SETTINGS = (TEXT_SETTINGS, PROMPTS)
# The flags of older files, in the order in which their vectors are joined.
POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
# A GGUF file records no prompts. These are the makers', by a pattern for the file's own name.
KNOWN_PROMPTS: dict[str, dict[str, str | None]] = {
    "embedding.?gemma|gemma-embedding": {
        "query": "task: search result | query: ",
        "document": "title: none | text: ",
    },
    "qwen3.embed": {
        "query": "Instruct: Given a web search query, retrieve relevant passages that answer the "
        "query\nQuery:",
        "document": "",
    },
    "nomic.embed.text|modernbert.embed": {
        "query": "search_query: ",
        "document": "search_document: ",
    },
}

log = logging.getLogger("inferry")


class Module(msgspec.Struct, frozen=True):
    """One step of the model, as modules.json lists it."""

    path: str
    type: str

    @property
    def kind(self) -> str:
        package, _, name = self.type.rpartition(".")
        return name if package.partition(".")[0] == "sentence_transformers" else self.type


class TextSettings(msgspec.Struct, frozen=True):
    """How a text is prepared for the tokenizer."""

    max_seq_length: int | None = None
    do_lower_case: bool = False
    tokenizer_args: dict[str, Any] = {}  # They override tokenizer_config.json,
    processor_kwargs: dict[str, Any] = {}  # as these do in later versions.


class Prompts(msgspec.Struct, frozen=True):
    """The prefixes that the model was trained with, by name."""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class Dense(msgspec.Struct, frozen=True):
    """A linear layer that follows the pooling."""

    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False


class DenseLayer(NamedTuple):
    """A Dense module, and where its weights are."""

    settings: Dense
    checkpoint: Checkpoint
    module: str = "linear"


class Recipe(NamedTuple):
    """The steps from token vectors to an embedding. The defaults suit a model that lists none."""

    pooling: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    layers: tuple[DenseLayer, ...] = ()
    normalize: bool = True


def read_modules(checkpoint: Checkpoint) -> list[Module]:
    modules = checkpoint.read_json(MODULES, list[Module]) if checkpoint.has(MODULES) else []
    for module in modules:
        checkpoint.within(module.path)  # It refuses a path that leads outside.
    return modules


def read_text_settings(checkpoint: Checkpoint) -> TextSettings:
    if not checkpoint.has(TEXT_SETTINGS):
        return TextSettings()
    return checkpoint.read_json(TEXT_SETTINGS, TextSettings)


def read_prompts(checkpoint: Checkpoint) -> Prompts:
    if isinstance(checkpoint, GgufCheckpoint):
        names = f"{checkpoint.own_name} {checkpoint.architecture}"
        for pattern, prompts in KNOWN_PROMPTS.items():
            if re.search(pattern, names, re.IGNORECASE):
                return Prompts(prompts)
    return checkpoint.read_json(PROMPTS, Prompts) if checkpoint.has(PROMPTS) else Prompts()


def read_recipe(checkpoint: Checkpoint) -> Recipe:
    """It knows a Transformer, then Pooling, then any Dense layers, then perhaps Normalize."""
    if isinstance(checkpoint, GgufCheckpoint):
        return _gguf_recipe(checkpoint)
    modules = read_modules(checkpoint)
    if len(modules) < 2 and all(module.kind == "Transformer" for module in modules):
        return Recipe()
    normalize = len(modules) > 2 and modules[-1].kind == "Normalize"
    steps = modules[:-1] if normalize else modules
    expected_kinds = chain(("Transformer", "Pooling"), repeat("Dense"))
    for module, expected in zip(steps, expected_kinds, strict=False):
        if module.kind != expected:
            raise UnsupportedModelError(
                f"{checkpoint.source} has the module {module.type} in its {MODULES}; supported "
                "are Transformer, Pooling, Dense and Normalize, in that order"
            )
    config = checkpoint.within(steps[1].path).read_json(CONFIG, dict[str, Any])
    flagged = [mode for flag, mode in POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    pooling = tuple(map(str, modes)) if isinstance(modes, list) else (str(modes),)
    unknown = set(pooling) - set(POOLING_FLAGS.values())
    if unknown:
        raise UnsupportedModelError(f"{checkpoint.source} has the unknown pooling {unknown.pop()}")
    folders = [checkpoint.within(module.path) for module in steps[2:]]
    layers = tuple(DenseLayer(folder.read_json(CONFIG, Dense), folder) for folder in folders)
    return Recipe(pooling, bool(config.get("include_prompt", True)), layers, normalize)


def _gguf_recipe(gguf: GgufCheckpoint) -> Recipe:
    """No key says whether to normalize. llama.cpp and Ollama always do."""
    layers = []
    for module in DENSE_LAYERS:
        if weight := gguf.tensors.get(f"{module}.weight"):
            has_bias = f"{module}.bias" in gguf.tensors
            settings = Dense(weight.shape[-1], weight.shape[0], has_bias, "Identity")
            layers.append(DenseLayer(settings, gguf, module))
    if gguf.architecture == "gemma-embedding" and not layers:
        log.warning(
            "%s lacks EmbeddingGemma's dense layers, so its vectors are not the original's; "
            "llama.cpp's converter keeps them with --sentence-transformers-dense-modules",
            gguf.source,
        )
    return Recipe((gguf.encoder.pooling,), layers=tuple(layers))
