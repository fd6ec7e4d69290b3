"""An allowed image host that never answers."""

import contextlib
import json
import os

from inferry import Limits
from tests.support import HELLO, eventually, noise, saved
from tests.support.scripted import ScriptedServer
from tests.support.server import serve

CHAT = "/v1/chat/completions"
STUCK = min(32, os.cpu_count() + 4) + Limits().fetches_per_host  # More than asyncio has threads.


def linking(host):
    part = {"type": "image_url", "image_url": {"url": f"http://{host.address}/a.png"}}
    return {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}


def test_a_silent_host_holds_up_only_the_requests_that_link_to_it(seeing):
    asked = []

    def say_nothing(handler):
        asked.append(handler.path)
        handler.stall()

    picture = {"/a.png": lambda handler: handler.reply(200, saved(noise(8, 8)))}
    with contextlib.ExitStack() as stack:
        silent = stack.enter_context(ScriptedServer(files={"/a.png": say_nothing}))
        healthy = stack.enter_context(ScriptedServer(files=picture))
        allowed = [f"--allow-image-host={host.address}" for host in (silent, healthy)]
        server = stack.enter_context(serve("-m", seeing, *allowed, "--limit=client_seconds=3600"))
        for number in range(STUCK):
            stack.enter_context(server.send(CHAT, f"stuck-{number}", **linking(silent)))
        eventually(lambda: len(asked) == Limits().fetches_per_host)

        chat = {"messages": HELLO, "max_tokens": 1}
        assert server.post(CHAT, **chat).status_code == 200
        large = json.dumps(chat).ljust(2**17)  # A thread reads a body of this size.
        assert server.http.post(CHAT, content=large).status_code == 200
        assert server.post(CHAT, **linking(healthy)).status_code == 200
        assert len(asked) == Limits().fetches_per_host
