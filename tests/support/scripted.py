"""A local OpenAI-compatible server that says, and does, what a test tells it to."""

import base64
import contextlib
import io
import json
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from PIL import Image


class Asked(NamedTuple):
    """A request that the server has received."""

    body: dict
    prompt: str
    image: Image.Image
    at: float


class Handler(BaseHTTPRequestHandler):
    """One exchange. A script answers it with `reply`, `fail`, `say` or `stall`."""

    def log_message(self, *_):
        pass

    def reply(self, status, data=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Type": "application/json"} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data if isinstance(data, bytes) else json.dumps(data).encode())

    def fail(self, status, **headers):
        self.reply(
            status, {"error": {"message": f"scripted {status}", "code": "scripted"}}, **headers
        )

    def say(self, text, finish="stop", probability=0.9, pause=0):
        """Streams three characters a token. `text` may be an endless series of tokens."""
        self.reply(200, Content_Type="text/event-stream")
        tokens = text
        if isinstance(text, str):
            tokens = [text[at : at + 3] for at in range(0, len(text), 3)]
        for token in tokens:
            time.sleep(pause)
            entry = {
                "token": token,
                "bytes": list(token.encode()),
                "logprob": math.log(probability),
            }
            logprobs = {"content": [entry]} if self.asked.body["logprobs"] else None
            self.event({"delta": {"content": token}, "logprobs": logprobs})
        if finish:
            self.event({"delta": {}, "finish_reason": finish})
            self.wfile.write(b"data: [DONE]\n\n")

    def event(self, choice):
        self.wfile.write(
            b"data: %s\n\n" % json.dumps({"choices": [choice | {"index": 0}]}).encode()
        )

    def stall(self):
        """Says nothing until the client leaves."""
        self.connection.recv(1)

    def do_GET(self):
        if self.path in self.server.files:
            self.server.files[self.path](self)
        else:
            self.reply(200, {"data": [{"id": "scripted", "owned_by": self.server.maker}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        image, text = body["messages"][0]["content"]
        data = base64.b64decode(image["image_url"]["url"].partition(",")[2])
        self.asked = Asked(body, text["text"], Image.open(io.BytesIO(data)), time.monotonic())
        self.server.asked.append(self.asked)
        with contextlib.suppress(ConnectionError):
            self.server.script(self)


class ScriptedServer(ThreadingHTTPServer):
    """A server on loopback that calls `script` with the handler of each chat request.

    `maker` is the owner in its list of models, and `files` maps a GET's path to a script.
    """

    request_queue_size = 256

    def __init__(self, script=None, maker="scripted", files=()):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script = script
        self.maker = maker
        self.files = dict(files)
        self.asked = []
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def in_turn(*steps):
    """A script that answers each request with the next of these."""
    remaining = iter(steps)
    return lambda handler: next(remaining)(handler)
