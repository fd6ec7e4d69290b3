"""Image jobs in real workers: from Python, over HTTP and from the command line."""

import asyncio
import base64
import io
import json
import os
import re
import shutil
import signal
import subprocess

import httpx
import openai
import pytest
from PIL import Image

import inferry
from inferry.server.gallery import Gallery
from tests.support import ENDLESS, HELLO, diffusion, eventually, hear_interrupts
from tests.support import server as servers
from tests.support.diffusion import PROMPT, differences
from tests.support.server import INFERRY
from tests.support.specification import validate

ROUTE = "/v1/images/generations"
SMALL = {"size": "32x16", "steps": 2}
LONG = {"size": "512x512", "steps": 1000}


@pytest.fixture(scope="module")
def lora(twin):
    layers = {"transformer.transformer_blocks.0.attn.to_v": (128, 128)}
    layers["text_encoder.layers.0.mlp.up_proj"] = (64, 64)
    return diffusion.save_lora(twin("klein") / "ink.safetensors", layers)


@pytest.fixture(scope="module")
def server(twin, tiny, lora):
    config = twin("klein") / "inferry.toml"
    config.write_text(
        f"[models.art]\nsource = '.'\nloras = {{ ink = '{lora.name}' }}\n"
        "image_defaults = { size = '24x16' }"
    )
    with servers.serve(
        "-m", f"chat={tiny}", "--config", config, "--threads", 1, key="k"
    ) as running:
        yield running


def record(png):
    return json.loads(Image.open(io.BytesIO(png)).text["inferry"])


def test_python_staged_by_the_budget(twin, lora, tmp_path, monkeypatch):
    folder = shutil.copytree(twin("klein"), tmp_path / "klein")
    with inferry.Session(memory="950MB", limits={"stall_seconds": 60}) as session:
        model = session.images(folder, threads=1)
        job = model.submit(PROMPT, seed=5, n=2, **SMALL)
        *updates, ending = job
        assert [(each.stage, each.step, each.total) for each in updates] == [
            (stage, step, total)
            for stage, total in (("encode", 1), ("denoise", 4), ("decode", 2))
            for step in range(total + 1)
        ]
        assert all(each.memory_bytes > 2**27 for each in updates)
        assert isinstance(ending, inferry.Completed)
        assert model.load().staged
        assert model.load().image_defaults.steps == 4

        second = job.result()[1]
        expected = diffusion.draw(
            diffusion.load(folder), seed=6, size=(32, 16), steps=2, guidance=1
        )
        assert differences(second.image, expected).max() <= 2
        second.image.save(tmp_path / "saved.png")
        assert record((tmp_path / "saved.png").read_bytes()) == record(second.png)
        with monkeypatch.context() as home:
            for variable in ("HOME", "USERPROFILE"):
                home.setenv(variable, str(tmp_path))
            second.save("~/whole.png")
        assert (tmp_path / "whole.png").read_bytes() == second.png
        assert model.generate(PROMPT, seed=6, loras={lora: 2}, **SMALL)[0].png != second.png

        cancelled = model.submit(PROMPT, loras=lora, size="64x64", steps=1000)
        next(each for each in cancelled if each.stage == "denoise" and each.step)
        assert cancelled.state == "denoise"
        assert cancelled.cancel()
        assert isinstance([*cancelled][-1], inferry.Cancelled)
        with pytest.raises(inferry.JobCancelledError):
            cancelled.result()
        again = model.submit(PROMPT, seed=6, **SMALL)
        assert again.result()[0].png == second.png
        assert next(iter(again)).stage == "denoise"  # The prompt was cached.

        with pytest.raises(inferry.MemoryBudgetError, match="a picture of 2048x2048 needs"):
            model.generate(PROMPT, size="2048x2048")
        (folder / "vae/diffusion_pytorch_model.safetensors").unlink()
        with pytest.raises(inferry.CheckpointError, match=r"in the decode stage: .* have changed"):
            model.generate(PROMPT, **SMALL)
        assert session.status().budget.request_bytes == 0

        doomed = model.submit(PROMPT, size="64x64", steps=1000)
        next(iter(doomed))
        os.kill(session.status().workers[0].pid, signal.SIGKILL)
        with pytest.raises(inferry.WorkerError, match=r"in the denoise stage: .*SIGKILL"):
            doomed.result()


def test_both_response_formats(server):
    settings = {"seed": 3, "steps": 2, "loras": [{"name": "ink", "scale": 0.5}]}
    images = server.openai.images.with_raw_response
    replies = [
        images.generate(prompt="東京 at night", n=3, extra_body=settings),
        images.generate(
            prompt="東京 at night", response_format="b64_json", extra_body=settings | {"seed": 5}
        ),
    ]
    linked, (alone,) = (reply.parse().data for reply in replies)
    assert [each.seed for each in linked] == [3, 4, 5]
    fetched = httpx.get(linked[2].url, trust_env=False)  # With no key.
    assert fetched.headers["Content-Type"] == "image/png"
    assert fetched.content == base64.b64decode(alone.b64_json, validate=True)
    assert Image.open(io.BytesIO(fetched.content)).size == (24, 16)
    wanted = {
        "version": 1,
        "prompt": "東京 at night",
        "seed": 5,
        "steps": 2,
        "loras": [["ink", 0.5]],
    }
    assert wanted.items() <= record(fetched.content).items()
    assert "/" not in record(fetched.content)["model"]
    assert server.http.get(linked[2].url[:-5] + "g.png").status_code == 404
    assert linked[2].url[-20:] not in server.log
    for reply in replies:
        validate(json.loads(reply.text), "ImagesResponse")


def test_refusals_name_their_field(server, lora):
    for name, value in [
        ("prompt", " "),
        ("size", "large"),
        ("size", "0x16"),
        ("size", "30x30"),
        ("steps", 0),
        ("seed", -1),
        ("n", 0),
        ("guidance", 7.5),
        ("negative_prompt", "fog"),
        ("loras", [str(lora)]),
        ("output_format", "jpeg"),
        ("quality", "hd"),
        ("style", "vivid"),
        ("stream", True),
        ("model", "chat"),
    ]:
        response = server.post(ROUTE, **{"prompt": PROMPT, name: value})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    with pytest.raises(openai.BadRequestError, match="it can do image generation"):
        server.openai.chat.completions.create(model="art", messages=HELLO)


def test_a_chat_and_a_picture_leave_each_other_alone(server):
    def job(job_id):
        return next((each for each in server.get("/v1/jobs")["data"] if each["id"] == job_id), {})

    def advances(job_id, field):
        before = job(job_id)[field]
        return eventually(lambda: job(job_id)[field] > before + 1)

    def chat(job_id):
        return server.send("/v1/chat/completions", job_id, messages=HELLO, stream=True, **ENDLESS)

    picture = server.send(ROUTE, "picture", prompt=PROMPT, size="128x128", steps=1000)
    with picture, chat("first") as first:
        eventually(
            lambda: (
                (job("picture").get("state"), job("first").get("state")) == ("denoise", "decode")
            )
        )
        assert advances("picture", "step")
        lines = first.makefile("rb")
        assert all(next(line for line in lines if line.startswith(b"data: ")) for _ in range(5))
        assert advances("first", "completion_tokens")
        server.post("/v1/jobs/first/cancel").raise_for_status()
        assert advances("picture", "step")
        with chat("second"):
            eventually(lambda: job("second").get("state") == "decode")
            server.post("/v1/jobs/picture/cancel").raise_for_status()
            assert b" 409 " in picture.recv(100)
            assert advances("second", "completion_tokens")

    with server.send(ROUTE, "left", prompt=PROMPT, **LONG):
        eventually(lambda: job("left").get("state") == "denoise")
    assert server.post(ROUTE, prompt=PROMPT, **SMALL).status_code == 200  # Its client has left.


def test_urls_expire_and_keep_to_their_quota(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERRY_CACHE", str(tmp_path))

    async def check():
        gallery = Gallery(inferry.Limits(image_url_bytes=25, image_url_seconds=2))
        names = [(await gallery.keep([bytes([at]) * 10]))[0] for at in range(3)]
        assert [gallery.read(name) for name in names] == [None, b"\1" * 10, b"\2" * 10]
        with pytest.raises(inferry.LimitError, match="image_url_bytes"):
            await gallery.keep([bytes(13)] * 2)
        await asyncio.to_thread(eventually, lambda: not list(tmp_path.glob("*/*")))
        assert gallery.read(names[2]) is None

    asyncio.run(check())


def test_the_command(twin, lora, tmp_path):
    arguments = ["image", PROMPT, "-m", twin("klein"), "--size", "32x16", "--threads", 1, "-o"]
    done = servers.inferry(
        *arguments, tmp_path / "a.png", "-n", 2, "--seed", 8, "--lora", f"{lora}:0.5"
    )
    assert done.returncode == 0, done.stderr
    assert "Denoising: 8 of 8" in done.stderr
    found = record((tmp_path / "a-2.png").read_bytes())
    assert (found["seed"], found["loras"]) == (9, [[lora.name, 0.5]])
    refused = servers.inferry(*arguments, tmp_path / "absent" / "a.png")
    assert refused.returncode == 2
    assert "absent is no folder" in refused.stderr


def test_an_interruption_keeps_the_finished_pictures(twin, tmp_path):
    command = [*INFERRY, "image", "a barn", "-m", twin("sd"), "-o", tmp_path / "a.png", "-n", "64"]
    with subprocess.Popen(
        [*command, "--size", "256x256", "--steps", "1"],
        stderr=subprocess.PIPE,
        preexec_fn=hear_interrupts,
    ) as run:
        next(line for line in run.stderr if re.search(rb"Decoding: [2-9]", line))
        run.send_signal(signal.SIGINT)
        run.communicate()
    assert run.returncode == 130
    assert Image.open(tmp_path / "a-1.png").size == (256, 256)
