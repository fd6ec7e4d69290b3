"""Tiny diffusion pipelines that diffusers builds and saves in the published layouts."""

import json
import re
import shutil

import diffusers
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

from tests.support import twins

diffusers.logging.set_verbosity_error()
diffusers.logging.disable_progress_bar()

PROMPT = "a red barn"
KLEIN = {
    "in_channels": 16,
    "num_layers": 1,
    "num_single_layers": 1,
    "attention_head_dim": 32,
    "num_attention_heads": 4,
    "guidance_embeds": False,
}
QWEN = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 28,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "tie_word_embeddings": True,
}
CLIP = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def vae(kind=diffusers.AutoencoderKL, blocks=3, **more):
    return kind(
        down_block_types=["DownEncoderBlock2D"] * blocks,
        up_block_types=["UpDecoderBlock2D"] * blocks,
        block_out_channels=[16] * blocks,
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=4,
        **more,
    )


def clip(kind=transformers.CLIPTextModel):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*letters, *(f"{each}</w>" for each in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    ends = {"bos_token_id": len(pieces) - 2, "eos_token_id": len(pieces) - 1}
    config = transformers.CLIPTextConfig(vocab_size=len(pieces), projection_dim=32, **CLIP, **ends)
    return tokenizer, kind(config)


def padding_tokenizer():
    tokenizer = twins.make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def unet(**more):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        block_out_channels=[16, 32],
        norm_num_groups=4,
        attention_head_dim=2,
        **more,
    )


def klein(transformer=(), encoder=(), distilled=True, blocks=3):
    tokenizer, shape = padding_tokenizer(), KLEIN | dict(transformer)
    config = transformers.Qwen3Config(vocab_size=len(tokenizer), **QWEN | dict(encoder))
    decoder = vae(diffusers.AutoencoderKLFlux2, blocks)
    decoder.bn.running_mean.normal_()
    decoder.bn.running_var.uniform_(0.5, 2)
    return diffusers.Flux2KleinPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift=3.0),
        decoder,
        transformers.Qwen3ForCausalLM(config),
        tokenizer,
        diffusers.Flux2Transformer2DModel(
            joint_attention_dim=3 * config.hidden_size,
            axes_dims_rope=[shape["attention_head_dim"] // 4] * 4,
            **shape,
        ),
        is_distilled=distilled,
    )


def flux():
    tokenizer, encoder = clip()
    second = padding_tokenizer()
    config = transformers.T5Config(
        vocab_size=len(second), d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2
    )
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=[4, 6, 6],
        guidance_embeds=True,
    )
    decoder = vae(
        shift_factor=0.2, scaling_factor=0.4, use_quant_conv=False, use_post_quant_conv=False
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    t5 = transformers.T5EncoderModel(config)
    return diffusers.FluxPipeline(scheduler, decoder, encoder, tokenizer, t5, second, transformer)


def sd():
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    tokenizer, encoder = clip()
    sight = CLIP | {"image_size": 16, "patch_size": 8}
    checker = StableDiffusionSafetyChecker(
        transformers.CLIPConfig(text_config=CLIP, vision_config=sight, projection_dim=8)
    )
    return diffusers.StableDiffusionPipeline(
        vae(),
        encoder,
        tokenizer,
        unet(cross_attention_dim=32),
        diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1, **BETAS),
        checker,
        transformers.CLIPImageProcessorPil(size=16, crop_size=16),
    )


def sdxl():
    tokenizer, encoder = clip()
    _, second = clip(transformers.CLIPTextModelWithProjection)
    denoiser = unet(
        cross_attention_dim=64,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + 32,
    )
    scheduler = diffusers.EulerAncestralDiscreteScheduler(**BETAS)  # It draws noise at each step.
    return diffusers.StableDiffusionXLPipeline(
        vae(), encoder, second, tokenizer, tokenizer, denoiser, scheduler
    )


@torch.no_grad()
def enliven(part):
    """As the libraries initialize a model, most layers would hardly change its picture."""
    for weight in part.parameters():
        if weight.ndim == 1:
            weight += 0.1 * torch.randn_like(weight)
        elif hasattr(part, "from_single_file"):  # One of diffusers' own.
            weight *= 1.7


def save(folder, build, dtype=torch.float32, seed=0, **options):
    torch.manual_seed(seed)
    pipeline = build(**options)
    for name, part in pipeline.components.items():
        if isinstance(part, torch.nn.Module) and name != "safety_checker":
            enliven(part)
    pipeline.to(dtype).save_pretrained(folder)
    return folder


def load(folder, dtype=torch.float32, **parts):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype, **parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipeline, prompt=PROMPT, *, seed, size, steps, guidance=None, **more):
    """diffusers' own picture, from the arguments that we take."""
    if guidance is not None:
        more["guidance_scale"] = guidance
    generator = torch.Generator("cpu").manual_seed(seed)
    width, height = size
    return pipeline(
        prompt=prompt,
        width=width,
        height=height,
        num_inference_steps=steps,
        generator=generator,
        **more,
    ).images[0]


def differences(first, second):
    assert first.size == second.size
    return np.abs(np.asarray(first).astype(int) - np.asarray(second))


def _pack(weight, bits, group):
    """MLX's three tensors, and the values that they stand for. Two bits are ternary."""
    groups = weight.float().unflatten(1, (-1, group))
    if bits > 2:
        biases = groups.amin(2)
        scales = (groups.amax(2) - biases) / (2**bits - 1)
    else:
        biases = -groups.abs().mean(2) * (1.5 if bits == 2 else 1)
        scales = -biases * (2 // bits)
    scales, biases = (each.to(weight.dtype)[..., None] for each in (scales, biases))
    codes = ((groups - biases) / scales).round_().clamp_(0, 2 if bits == 2 else 2**bits - 1)
    fields = codes.to(torch.uint8).reshape(len(weight), -1, 8 // bits)
    packed = (fields << torch.arange(0, 8, bits, dtype=torch.uint8)).sum(2, dtype=torch.uint8)
    tensors = {
        "weight": packed.view(torch.uint32),
        "scales": scales[..., 0],
        "biases": biases[..., 0],
    }
    return tensors, codes.mul_(scales).add_(biases).flatten(1).to(weight.dtype)


def save_bonsai(folder, expanded, bits):
    """Packs the klein in `expanded`, and leaves there the floats that the codes stand for."""
    shutil.copytree(expanded, folder, ignore=shutil.ignore_patterns("transformer", "text_encoder"))
    for part, name, pattern, settings in (
        ("transformer", "transformer-packed-mflux", "blocks", {"bits": bits, "group_size": 128}),
        ("text_encoder", "text_encoder-mlx-4bit", "", {"bits": 4, "group_size": 32}),
    ):
        (path,) = (expanded / part).glob("*.safetensors")
        stored = {}
        floats = load_file(path)
        for key, weight in floats.items():
            if weight.ndim == 2 and re.search(pattern, key):
                tensors, floats[key] = _pack(weight, *settings.values())
                stored |= {key.removesuffix("weight") + end: x for end, x in tensors.items()}
            else:
                stored[key] = floats[key] = weight.clone()
        (folder / name).mkdir()
        save_file(stored, folder / name / path.name)
        save_file(floats, path, {"format": "pt"})
        config = json.loads((expanded / part / "config.json").read_text())
        if part == "transformer":
            (folder / name / "quantization_config.json").write_text(json.dumps(settings))
        else:
            config["quantization"] = settings
        (folder / name / "config.json").write_text(json.dumps(config))
    return folder


def save_lora(path, layers, *, kohya=False, seed=0, rank=4, metadata=None):
    """`layers` gives the shape of each one's weight, by its name in the file."""
    torch.manual_seed(seed)
    tensors = {}
    down, up = ("lora_down", "lora_up") if kohya else ("lora_A", "lora_B")
    for name, (rows, *inputs) in layers.items():
        tensors[f"{name}.{down}.weight"] = torch.randn(rank, *inputs) / np.prod(inputs) ** 0.5
        tensors[f"{name}.{up}.weight"] = 0.2 * torch.randn(rows, rank, *[1] * (len(inputs) - 1))
        if kohya:
            tensors[f"{name}.alpha"] = torch.tensor(rank / 2)
    save_file(tensors, path, metadata and {"lora_adapter_metadata": json.dumps(metadata)})
    return path


def layers(pipeline, part, pattern, prefix=None):
    """Under diffusers' names; or, with a prefix, under kohya's spelling of them."""
    return {
        prefix + name.replace(".", "_") if prefix else f"{part}.{name}": layer.weight.shape
        for name, layer in getattr(pipeline, part).named_modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and re.search(pattern, name)
    }
