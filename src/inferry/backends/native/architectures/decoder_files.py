"""How a decoder's configuration and weights are read from each kind of file."""

from typing import ClassVar, Self

import msgspec

from inferry.backends.native.architectures import gguf_conventions
from inferry.backends.native.architectures.decoder_config import DecoderConfig
from inferry.backends.native.architectures.fused import split_module
from inferry.backends.native.architectures.gguf_conventions import Fields
from inferry.checkpoints import multimodal, readers
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tensors import Tensor, Tensors
from inferry.core.errors import CheckpointError


class DecoderFiles(DecoderConfig, frozen=True, kw_only=True):
    """A configuration that can come from a GGUF file, and that finds the model's tensors."""

    gguf_architecture: ClassVar[str | None] = None
    # Parts of tensors' names as some files spell them, each with the spelling that the trace uses.
    other_spellings: ClassVar[dict[str, str]] = {}

    @classmethod
    def reads_gguf(cls, gguf: GgufCheckpoint) -> bool:
        return gguf.architecture == cls.gguf_architecture

    @classmethod
    def from_gguf(cls, gguf: GgufCheckpoint) -> Self:
        fields = cls.gguf_fields(gguf) | {"model_type": cls.model_types[0]}
        keys = {field.name: field.encode_name for field in msgspec.structs.fields(cls)}
        try:
            return msgspec.convert({keys[name]: value for name, value in fields.items()}, cls)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{gguf.path} is damaged: {error}") from None

    @classmethod
    def gguf_fields(cls, gguf: GgufCheckpoint) -> Fields:
        """Values for this class's fields, from a file's metadata."""
        fields = gguf_conventions.common_fields(gguf)
        if not cls.allows_partial_rope:
            gguf.require_setting("rope.dimension_count", fields["head_dim"])
        return fields

    def gguf_tensors(self, gguf: GgufCheckpoint) -> dict[str, Tensor]:
        """The tensors that the model runs, still under GGUF's names."""
        return gguf.tensors

    def gguf_modules(self) -> dict[str, str]:
        """The modules, by what a GGUF file calls them. `{}` stands for a layer's number."""
        names = self.names
        modules = {
            "token_embd": "model.embed_tokens",
            "output_norm": f"model.{names.final_norm}",
            "output": "lm_head",
        }
        in_layers = {
            "attn_norm": names.attention_norm,
            "attn_q": names.query,
            "attn_k": names.key,
            "attn_v": names.value,
            "attn_qkv": names.qkv,
            "attn_q_norm": names.query_norm,
            "attn_k_norm": names.key_norm,
            "attn_output": names.attention_output,
            "ffn_norm": names.mlp_norm,
            "ffn_gate": names.gate,
            "ffn_up": names.up,
            "ffn_down": names.down,
        }
        return modules | gguf_conventions.in_layers(in_layers)

    def undo_gguf_conversion(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor with the values that transformers has, where the converter changes them."""
        return tensor

    def open_tensors(self, checkpoint: Checkpoint) -> Tensors:
        """The weights, under transformers' names whatever the kind of file."""
        if isinstance(checkpoint, GgufCheckpoint):
            stored = self.gguf_tensors(checkpoint)
            named = gguf_conventions.rename_tensors(checkpoint, stored, self.gguf_modules())
        else:
            named = multimodal.text_tensors(readers.open_tensors(checkpoint).stored)
        tensors = {self._usual_spelling(name): tensor for name, tensor in named.items()}
        self._split_fused(tensors)
        if isinstance(checkpoint, GgufCheckpoint):
            tensors = {
                name: self.undo_gguf_conversion(name, tensor) for name, tensor in tensors.items()
            }
        return Tensors(checkpoint.source, self.arrange_tensors(tensors))

    def _usual_spelling(self, name: str) -> str:
        for other, usual in self.other_spellings.items():
            name = name.replace(other, usual)
        return name

    def _split_fused(self, tensors: dict[str, Tensor]) -> None:
        """Phi-3 fuses its projections, and llama.cpp's converter can fuse any family's."""
        names = self.names
        for layer in self.layers():
            split_module(tensors, f"{layer.name}.{names.qkv}", self.qkv_modules(layer))
            gate_and_up = (f"{layer.name}.{names.gate}", f"{layer.name}.{names.up}")
            widths = dict.fromkeys(gate_and_up, self.mlp_width(layer))
            split_module(tensors, f"{layer.name}.{names.gate_up}", widths)

    def arrange_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Splits or joins tensors, where the files' are not those that the trace names."""
        return tensors
