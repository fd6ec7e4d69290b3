"""A real server process on a port of its own."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import openai

from tests.support import eventually

INFERRY = (sys.executable, "-m", "inferry")


class Server:
    def __init__(self, process, log_path, key):
        self.process, self._log_path, self.key = process, log_path, key
        ready = eventually(lambda: self._address() or process.poll() is not None, 120)
        assert process.poll() is None, self.log
        self.port = int(ready[1])
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)

    def _address(self):
        return re.search(r"at http://127\.0\.0\.1:(\d+)/v1", self.log)

    @property
    def log(self):
        return self._log_path.read_text()

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def complete(self, **body):
        return self.post("/v1/completions", **{"prompt": "Hello", "max_tokens": 4} | body)

    def events(self, path, **body):
        """A stream's data, parsed but for the closing [DONE]."""
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            data = [line[6:] for line in response.iter_lines() if line.startswith("data: ")]
        return [each if each == "[DONE]" else json.loads(each) for each in data]

    def send(self, path, job_id, **body):
        """Sends a request on a bare socket, which the caller reads or closes."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
        head += f"Authorization: Bearer {self.key}\r\nX-Request-Id: {job_id}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port), 60)
        connection.sendall(head.encode() + data)
        return connection

    def job_state(self, job_id):
        jobs = self.get("/v1/jobs")["data"]
        return next((job["state"] for job in jobs if job["id"] == job_id), None)

    def worker(self):
        return next(iter(self.get("/v1/system")["workers"]), None)


@contextlib.contextmanager
def serve(*arguments, key=None, command=INFERRY, **options):
    flags = ["--port", "0", *map(str, arguments), *(["--api-key", key] if key else [])]
    with tempfile.TemporaryDirectory() as folder, (path := Path(folder, "log")).open("w") as log:
        flags = ["--state-dir", Path(folder, "state"), *flags]  # The caller's own comes later.
        process = subprocess.Popen([*command, "serve", *flags], stderr=log, **options)
        try:
            server = Server(process, path, key)
            with server.http, server.openai:
                yield server
            assert "Traceback" not in server.log, server.log
        finally:
            process.kill()
            process.wait()


def inferry(*arguments, command=INFERRY, stdin=b"", **options):
    done = subprocess.run(
        [*command, *map(str, arguments)], input=stdin, capture_output=True, check=False, **options
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done
