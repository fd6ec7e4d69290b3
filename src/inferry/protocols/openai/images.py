"""From outside values to image requests, for Python, the command line and HTTP alike."""

import secrets
from collections.abc import Iterable

from inferry.core import checks
from inferry.core.images import LARGEST_SEED, FinishedImage, ImageDefaults, Lora
from inferry.core.requests import ImageRequest
from inferry.protocols.fields import Json
from inferry.protocols.openai.bodies import ImageBody

RANDOM_SEEDS = 2**31  # Any JSON reader keeps these exact.
LARGEST_SCALE = 100


def lora(name: str, scale: object, path: str | None = None) -> Lora:
    scale = 1 if scale is None else scale
    return Lora(name, checks.number("loras", scale, -LARGEST_SCALE, LARGEST_SCALE), path)


def image_request(
    prompt: object,
    *,
    negative_prompt: object,
    size: object,
    steps: object,
    guidance: object,
    seed: object,
    n: object,
    loras: Iterable[Lora],
) -> ImageRequest:
    """Checks a caller's values. One that is None is left to the model, and the seed to chance."""
    if not (isinstance(prompt, str) and prompt.strip()):
        checks.refuse("prompt", "some text", prompt)
    if not isinstance(negative_prompt, str | None):
        checks.refuse("negative_prompt", "text", negative_prompt)
    count = checks.integer("n", n, 1)
    seed = secrets.randbelow(RANDOM_SEEDS) if seed is None else seed
    return ImageRequest(
        prompt=prompt,
        negative_prompt=negative_prompt,
        given=ImageDefaults.of({"size": size, "steps": steps, "guidance": guidance}),
        seed=checks.integer("seed", seed, 0, LARGEST_SEED - (count - 1)),
        n=count,
        loras=list(loras),
    )


def body_request(body: ImageBody) -> ImageRequest:
    """The request of an HTTP body. Its LoRAs have names only, so it can reach no file."""
    return image_request(
        body.prompt,
        negative_prompt=body.negative_prompt,
        size=body.size,
        steps=body.steps,
        guidance=body.guidance,
        seed=body.seed,
        n=body.n,
        loras=(
            Lora(each) if isinstance(each, str) else lora(each.name, each.scale)
            for each in body.loras
        ),
    )


def image_reply(
    job_id: str, model: str, created: int, data: list[tuple[FinishedImage, Json]]
) -> Json:
    """The reply, for pictures that each come with their `b64_json` or their `url`."""
    described = []
    for picture, content in data:
        fields = content | {"seed": picture.settings.seed}
        if picture.flagged:
            fields["flagged"] = True
        described.append(fields)
    return {
        "id": job_id,
        "model": model,
        "created": created,
        "output_format": "png",
        "data": described,
    }
