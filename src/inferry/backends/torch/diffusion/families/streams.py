"""What FLUX.1 and FLUX.2 share: a transformer of double-stream and then single-stream blocks."""

from collections.abc import Mapping
from typing import ClassVar

from inferry.backends.torch.diffusion.families.base import BaseFamily

TEXT_TOKENS = 512
VALUES_PER_WIDTH = 32  # That a block holds for each token, at its fullest.

# Black Forest Labs' names, each with diffusers' layers whose rows it stacks.
ATTENTION = {
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
}
OUTER = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
}
EMBEDDERS = {"time_in": "timestep", "guidance_in": "guidance", "vector_in": "text"}


class FluxFamily(BaseFamily):
    """The base of both. Its tables map Black Forest Labs' names of layers to diffusers'."""

    patch = 2
    double_names: ClassVar[Mapping[str, str]]
    single_names: ClassVar[Mapping[str, str]]
    outer_names: ClassVar[Mapping[str, str]] = {}
    embedders: ClassVar[str]

    @property
    def usual_size(self) -> tuple[int, int]:
        side = self.pipeline.default_sample_size * self.pipeline.vae_scale_factor
        return side, side

    def original_names(self) -> dict[str, list[str]]:
        config = self.pipeline.transformer.config
        names = {original: [ours] for original, ours in {**OUTER, **self.outer_names}.items()}
        for original, ours in EMBEDDERS.items():
            for number, layer in enumerate(("in_layer", "out_layer"), 1):
                names[f"{original}.{layer}"] = [f"{self.embedders}.{ours}_embedder.linear_{number}"]
        for theirs, ours, count, table in (
            ("double", "transformer", config.num_layers, {**ATTENTION, **self.double_names}),
            ("single", "single_transformer", config.num_single_layers, self.single_names),
        ):
            for index in range(count):
                for original, layers in table.items():
                    stacked = [f"{ours}_blocks.{index}.{layer}" for layer in layers.split()]
                    names[f"{theirs}_blocks.{index}.{original}"] = stacked
        return names

    def denoiser_bytes(self, latents: int, value_bytes: int) -> int:
        tokens = TEXT_TOKENS + latents // self.patch**2
        return int(tokens * self.pipeline.transformer.inner_dim * VALUES_PER_WIDTH * value_bytes)
