"""Trains a very small Stable Diffusion model on drawn shapes, serves it, and asks it for pictures.

    python examples/shapes.py [FOLDER]

It needs the image extra, downloads nothing, and trains in a few minutes on a CPU. The model stays
in FOLDER/model, and what it drew through the `openai` SDK in FOLDER/sheet.png. The exit status is
1 unless every picture shows what was asked for.
"""

import base64
import io
import itertools
import random
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import diffusers
import numpy as np
import openai
import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw

SIDE = 32
COLOURS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (40, 70, 220)}
SHAPES = ("circle", "square", "triangle")  # A triangle points up, so a flipped picture shows.
KINDS = list(itertools.product(COLOURS, SHAPES))
PROMPTS = [f"a {colour} {shape}" for colour, shape in KINDS]


def draw(colour, shape, box):
    left, top, right, bottom = (4 * each for each in box)
    large = Image.new("RGB", (4 * SIDE, 4 * SIDE), "white")
    pen = ImageDraw.Draw(large)
    fill = COLOURS[colour]
    if shape == "triangle":
        pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill)
    elif shape == "circle":
        pen.ellipse((left, top, right, bottom), fill)
    else:
        pen.rectangle((left, top, right, bottom), fill)
    return np.asarray(large.reduce(4))


def examples(count):
    """Pictures from -1 to 1, and each one's place in PROMPTS."""
    labels = torch.arange(count) % len(KINDS)
    pictures = []
    for label in labels:
        size = random.uniform(18, 24)
        left, top = (random.uniform(3, SIDE - 3 - size) for _ in range(2))
        pictures.append(draw(*KINDS[label], (left, top, left + size, top + size)))
    return torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2) / 127.5 - 1, labels


def fit(name, parameters, steps, loss_of):
    optimizer = torch.optim.AdamW(parameters, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, pct_start=0.1)
    for step in range(1, steps + 1):
        loss = loss_of()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1)
        optimizer.step()
        schedule.step()
        if step % 200 == 0:
            print(f"{name}: step {step} of {steps}, loss {loss.item():.4f}", flush=True)


def train_vae(pictures):
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[8, 16, 32],
        norm_num_groups=2,
        mid_block_add_attention=False,
    )

    def loss():
        batch = pictures[torch.randint(len(pictures), (8,))]
        latents = vae.encode(batch).latent_dist.mean
        noisy = latents + 0.1 * latents.std() * torch.randn_like(latents)
        return (vae.decode(noisy).sample - batch).square().mean() + 1e-3 * latents.square().mean()

    fit("VAE", vae.parameters(), 800, loss)
    with torch.no_grad():
        latents = torch.cat([vae.encode(each).latent_dist.mean for each in pictures.split(64)])
    vae.register_to_config(scaling_factor=1 / latents.std().item())
    return vae, latents * vae.config.scaling_factor


def make_text_encoder():
    """It stays random: the UNet learns to tell its outputs apart."""
    words = ["<end>", "<unknown>", "a", *COLOURS, *SHAPES]
    model = tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<unknown>")
    splitter = tokenizers.Tokenizer(model)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<end>", model_max_length=4
    )
    config = transformers.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=4,
        bos_token_id=0,
        eos_token_id=0,
    )
    return tokenizer, transformers.CLIPTextModel(config).eval()


def train(folder):
    random.seed(0)
    torch.manual_seed(0)
    pictures, labels = examples(2700)
    vae, latents = train_vae(pictures)
    tokenizer, text_encoder = make_text_encoder()
    with torch.no_grad():
        tokens = tokenizer([*PROMPTS, ""], padding="max_length", return_tensors="pt").input_ids
        texts = text_encoder(tokens).last_hidden_state
    unet = diffusers.UNet2DConditionModel(
        sample_size=latents.shape[-1],
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "UpBlock2D"],
        block_out_channels=[32, 48],
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=32,
        attention_head_dim=2,
    )
    scheduler = diffusers.DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
        steps_offset=1,
    )

    def loss():
        chosen = torch.randint(len(latents), (16,))
        clean = latents[chosen]
        times = (1000 * torch.rand(16) ** 0.6).long()
        noise = torch.randn_like(clean)
        said = torch.where(torch.rand(16) < 0.1, -1, labels[chosen])  # Guidance needs "" too.
        guess = unet(scheduler.add_noise(clean, noise, times), times, texts[said]).sample
        return (guess - scheduler.get_velocity(clean, noise, times)).square().mean()

    fit("UNet", unet.parameters(), 2400, loss)
    diffusers.StableDiffusionPipeline(
        vae, text_encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    ).save_pretrained(folder)


def recognize(image):
    """The prompt whose drawing, put where this picture has ink, is nearest to it."""
    pixels = np.asarray(image).astype(float)
    rows, columns = np.nonzero(pixels.min(2) < 150)
    if not len(rows):
        return "nothing"
    box = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    errors = [np.abs(draw(*kind, box) - pixels).mean() for kind in KINDS]
    return PROMPTS[np.argmin(errors)] if min(errors) < 20 else "something else"


def ask(client, prompt, response_format, seed):
    settings = {"seed": seed, "steps": 20, "guidance": 2}
    reply = client.images.generate(
        prompt=prompt, n=2, response_format=response_format, extra_body=settings
    )
    for each in reply.data:
        if each.url:
            png = urllib.request.urlopen(each.url).read()
        else:
            png = base64.b64decode(each.b64_json)
        yield Image.open(io.BytesIO(png))


def main():
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "shapes")
    if not (folder / "model" / "model_index.json").exists():
        train(folder / "model")
    command = [sys.executable, "-m", "inferry", "serve", "-m", folder / "model", "--port", "0"]
    sheet = Image.new("RGB", (len(PROMPTS) * SIDE, 4 * SIDE))
    right = 0
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = server.stderr.readline()
            address = re.search(r"http://\S+/v1", line)
            if not address:
                sys.exit(line)
            client = openai.OpenAI(base_url=address[0], api_key="unused")
            for column, prompt in enumerate(PROMPTS):
                seed = 4 * column
                images = [*ask(client, prompt, "b64_json", seed)]
                images += ask(client, prompt, "url", seed + 2)
                seen = [recognize(image) for image in images]
                print(f"{prompt}: {', '.join(seen)}")
                right += seen.count(prompt)
                for row, image in enumerate(images):
                    sheet.paste(image, (column * SIDE, row * SIDE))
        finally:
            server.terminate()
    sheet.resize((4 * sheet.width, 4 * sheet.height), Image.NEAREST).save(folder / "sheet.png")
    print(f"{right} of {4 * len(PROMPTS)} are right; see {folder / 'sheet.png'}")
    if right < 4 * len(PROMPTS):
        sys.exit(1)


if __name__ == "__main__":
    main()
