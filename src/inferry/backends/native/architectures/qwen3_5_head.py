"""Qwen3.5's multi-token prediction (MTP) head, in its checkpoint or in a GGUF file beside it."""

import re
from dataclasses import dataclass

from inferry.backends.native.architectures import gguf_conventions, qwen3_5_tensors
from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.decoder_config import FULL_ATTENTION, Layer
from inferry.backends.native.architectures.qwen3_5 import Qwen35
from inferry.backends.native.graph import Graph
from inferry.checkpoints import readers
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError

# The head is traced as one more layer of the model. These are its further modules, as GGUF names
# them, by their names under `mtp` in safetensors.
OWN_MODULES = {
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "fc": "nextn.eh_proj",
    "norm": "nextn.shared_head_norm",
}
COPIES = ("nextn.embed_tokens", "nextn.shared_head_head")  # Of what the main model has.
IN_SAFETENSORS = re.compile(r"(?:.*\.)?mtp\.(?:layers\.0\.)?(?!layers\.)(.+)\.([^.]+)")


@dataclass(frozen=True)
class Qwen35Head:
    """One attention layer, whose input is a token and the state from which it was chosen."""

    source: str
    model: Qwen35  # As the head's own file describes it.
    main: Decoder
    tensors: dict[str, Tensor]

    def trace_inputs(self, graph: Graph) -> None:
        """Normalizes the states, which are its input, and then the tokens' embeddings."""
        states = graph.input(self.model.hidden_size)
        graph.output(graph.normalize(states, self.model.norm(self._module("nextn.hnorm"))))
        table, _ = self.main.vocabulary_modules(graph)
        embedded = graph.embed(table, self.main.vocab_size, self.model.hidden_size)
        graph.normalize(embedded, self.model.norm(self._module("nextn.enorm")))

    def trace(self, graph: Graph) -> None:
        """From those two side by side, the embeddings first, to logits."""
        model = self.model
        joined = graph.input(2 * model.hidden_size)
        x = graph.linear("head input", joined, {self._module("nextn.eh_proj"): model.hidden_size})
        # With the last layer's number, it is finished only for the rows that are wanted.
        layer = Layer(model.num_hidden_layers - 1, _layer_name(model), FULL_ATTENTION)
        x = model.trace_layers(graph, [layer], x)
        norm = self._module("nextn.shared_head_norm")
        if f"{norm}.weight" not in graph.tensors:
            norm = f"model.{model.names.final_norm}"
        _, output_head = self.main.vocabulary_modules(graph)
        x = graph.give_states(x, model.norm(norm))
        self.main.output_head(graph, output_head, x, model.norm(norm))

    def _module(self, name: str) -> str:
        return f"{_layer_name(self.model)}.{name}"


def read_head(checkpoint: Checkpoint, model: object, main: Decoder) -> Qwen35Head | None:
    """The head for `main` that a checkpoint holds, if any. `model` is the checkpoint's own."""
    if not isinstance(model, Qwen35):
        return None
    if isinstance(checkpoint, GgufCheckpoint):
        tensors = _from_gguf(checkpoint, model)
    else:
        tensors = _from_safetensors(checkpoint, model)
    prefix = f"{_layer_name(model)}."
    arranged = model.arrange_tensors(tensors)
    own = {name: tensor for name, tensor in arranged.items() if name.startswith(prefix)}
    if not own:
        return None
    if _outline(model) != _outline(main):
        raise CheckpointError(
            f"{checkpoint.source} is the prediction head of a model with {_outline(model)}, "
            f"and this one has {_outline(main)}"
        )
    return Qwen35Head(checkpoint.source, model, main, own)


def _outline(model: Decoder) -> str:
    return (
        f"{model.num_hidden_layers} {model.gguf_architecture} layers of width "
        f"{model.hidden_size} and {model.vocab_size} tokens"
    )


def _layer_name(model: Qwen35) -> str:
    return f"model.layers.{model.num_hidden_layers}"


def _from_gguf(gguf: GgufCheckpoint, model: Qwen35) -> dict[str, Tensor]:
    block = f"blk.{model.num_hidden_layers}"
    stored = {
        name: tensor
        for name, tensor in gguf.tensors.items()
        if name.startswith(f"{block}.") and not name.removeprefix(f"{block}.").startswith(COPIES)
    }
    qwen3_5_tensors.unfuse_attention(stored, block, model.heads(model.layers()[0]))
    own_modules = gguf_conventions.in_layers({name: name for name in OWN_MODULES.values()})
    return gguf_conventions.rename_tensors(gguf, stored, model.gguf_modules() | own_modules)


def _from_safetensors(checkpoint: Checkpoint, model: Qwen35) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in readers.open_tensors(checkpoint).stored.items():
        if found := IN_SAFETENSORS.fullmatch(name):
            module, parameter = found.groups()
            module = OWN_MODULES.get(module, module)
            tensors[f"{_layer_name(model)}.{module}.{parameter}"] = tensor
        elif name.endswith("conv1d.weight"):  # Its shape tells how the file keeps its norms.
            tensors[name] = tensor
    return tensors
