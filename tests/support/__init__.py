import base64
import io
import random
import signal
import time
from pydoc_data.topics import topics

import psutil
from PIL import Image

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DOCLING = "ibm-granite/granite-docling-258M"
PROSE = "\n".join(topics[name] for name in sorted(topics))
HELLO = [{"role": "user", "content": "Hello there"}]
ENDLESS = {"max_tokens": 60000, "ignore_eos": True}


def eventually(condition, seconds=30):
    """The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def hear_interrupts():
    """For a child's `preexec_fn`: a shell's background job, and so its children, ignore Ctrl-C."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def tool(name, properties, **more):
    parameters = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def data_uri(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(data, **more):
    return {"type": "image_url", "image_url": {"url": data_uri(data), **more}}


def download(name):
    from inferry.backends.choice import open_model  # Only after the cache has been chosen.
    from inferry.core.options import ModelOptions

    return open_model(ModelOptions(source=name), id)[0].folder


def noise(width, height, seed=0):
    return Image.frombytes(
        "RGB", (width, height), random.Random(seed).randbytes(3 * width * height)
    )


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
