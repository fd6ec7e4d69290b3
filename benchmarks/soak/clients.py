"""The soak's clients: interactive ones, some of which leave or cancel, and one for batches."""

import contextlib
import http.client
import json
import random
import select
import threading
import time
from collections.abc import Iterator

from benchmarks.soak import cases
from benchmarks.soak.ledger import SENT, Ledger
from benchmarks.soak.routes import ROUTES, Json, Route, events_in
from tests.support import eventually
from tests.support.server import Server

BEHAVIOURS = {"whole": 42, "stream": 42, "leave": 7, "cancel": 4, "bad": 5}
BAD_BODIES = [b"{", b"[" * 999, b'{"model": 5}', b"\xff\xfe\x00", b'{"model": "\\ud800"}']
REPEATS = 5  # How often a case is asked, on average.
PATIENCE_SECONDS = 120  # A request that has not ended by then never will.
LONG_REPLY = 100  # Tokens, so that a job is still there to leave or cancel.
LONGEST_REPLY = 1000
ROWS = 32
BATCH_PAUSE_SECONDS = 0.5


class Client:
    """Sends requests one after another, on a connection that it keeps."""

    def __init__(self, port: int, ledger: Ledger, requests: int) -> None:
        self._port = port
        self._ledger = ledger
        self._cases = requests // REPEATS + 1
        self._connection = self._connect()

    def run(self, numbers: Iterator[int]) -> None:
        with contextlib.closing(self._connection):
            for number in numbers:
                try:
                    self._send(number)
                except Exception as error:
                    self._ledger.require(False, f"request {number} broke off: {error!r}")
                    self._connection.close()

    @contextlib.contextmanager
    def awaiting_reply(self, model: str, name: str, streams: bool, job_id: str) -> Iterator[None]:
        """Asks for a very long reply before the block, and checks its ending after the block."""
        case = cases.Case(model, "Go on and on.", LONGEST_REPLY)
        body = ROUTES[name].body(case) | {"stream": streams}
        with contextlib.closing(self._connection):
            self._post(ROUTES[name], job_id, json.dumps(body).encode())
            yield
            self._check_reply(name, case, job_id)

    def wait_for_first_bytes(self) -> None:
        select.select([self._connection.sock], [], [], PATIENCE_SECONDS)

    def _connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE_SECONDS)

    def _send(self, number: int) -> None:
        rng = random.Random(number)
        case = cases.numbered(rng.randrange(self._cases))
        name = rng.choice([each for each in ROUTES if ROUTES[each].can_ask(case)])
        route, job_id = ROUTES[name], f"soak-{number}"
        (behaviour,) = rng.choices(list(BEHAVIOURS), list(BEHAVIOURS.values()))
        if behaviour == "bad":
            self._post(route, job_id, rng.choice(BAD_BODIES))
            status, data = self._receive()
            self._ledger.require(status == 400, f"a bad body got {status} {data!r}")
            self._ledger.count("bad bodies refused")
            return

        gives_up = behaviour in ("leave", "cancel")
        if gives_up:
            case = case._replace(max_tokens=LONG_REPLY)
        streams = rng.random() < 0.5 if gives_up else behaviour == "stream"
        body = route.body(case) | {"stream": streams}
        if name == "chat" and rng.random() < 0.2:
            body["n"] = 2
        self._post(route, job_id, json.dumps(body).encode())
        if gives_up:
            time.sleep(rng.uniform(0, 0.1))
            self._ledger.count(f"clients that {behaviour}")
        if behaviour == "leave":
            self._connection.close()
            return
        if behaviour == "cancel":
            with contextlib.closing(self._connect()) as other:
                other.request("POST", f"/v1/jobs/{job_id}/cancel")
                other.getresponse().read()
        self._check_reply(name, case, job_id)

    def _post(self, route: Route, job_id: str, body: bytes) -> None:
        headers = {"X-Request-Id": job_id, "Content-Type": "application/json"}
        self._connection.request("POST", route.path, body, headers)
        self._ledger.count(SENT)

    def _receive(self) -> tuple[int, bytes]:
        response = self._connection.getresponse()
        return response.status, response.read()

    def _check_reply(self, name: str, case: cases.Case, job_id: str) -> None:
        status, data = self._receive()
        reply = ROUTES[name].read(events_in(data))
        ends_once = reply.endings + len(reply.errors) == 1
        self._ledger.require(ends_once, f"{job_id} did not end once: {status} {data[-500:]!r}")
        if reply.errors:
            self._ledger.failed(name, reply.errors)
        else:
            self._ledger.answered(name, case, job_id, reply.text)


class BatchClient:
    """Runs one small batch after another, and deletes their files."""

    def __init__(self, server: Server, ledger: Ledger, requests: int) -> None:
        self._server = server
        self._ledger = ledger
        self._cases = requests // REPEATS + 1
        self._rng = random.Random("batches")

    def run(self, finished: threading.Event) -> None:
        while not finished.wait(BATCH_PAUSE_SECONDS):
            try:
                self._run_batch()
            except Exception as error:
                self._ledger.require(False, f"a batch broke off: {error!r}")

    def _run_batch(self) -> None:
        chat = ROUTES["chat"]
        asked = {str(row): cases.numbered(self._rng.randrange(self._cases)) for row in range(ROWS)}
        rows = [
            {"custom_id": name, "method": "POST", "url": chat.path, "body": chat.body(case)}
            for name, case in asked.items()
        ]
        upload = {"file": ("rows.jsonl", "\n".join(map(json.dumps, rows)).encode())}
        file = self._insist("POST", "/v1/files", data={"purpose": "batch"}, files=upload)
        order = {"input_file_id": file["id"], "endpoint": chat.path, "completion_window": "24h"}
        batch = self._wait(self._insist("POST", "/v1/batches", json=order)["id"])
        self._ledger.require(batch["status"] == "completed", f"a batch ended as {batch}")

        outputs = list(filter(None, [batch.get("output_file_id"), batch.get("error_file_id")]))
        contents = [self._server.http.get(f"/v1/files/{each}/content").content for each in outputs]
        records = events_in(b"".join(contents))
        names = sorted(record["custom_id"] for record in records)
        self._ledger.require(names == sorted(asked), f"a batch gave the rows {names}")
        for record in records:
            if record["error"] or record["response"]["status_code"] != 200:
                self._ledger.failed("batch rows", record)
            else:
                text = chat.read([record["response"]["body"]]).text
                self._ledger.answered("batch rows", asked[record["custom_id"]], None, text)
        for file_id in (file["id"], *outputs):
            self._insist("DELETE", f"/v1/files/{file_id}")

    def _wait(self, batch_id: str) -> Json:
        def ended() -> Json | None:
            time.sleep(0.1)
            batch = self._insist("GET", f"/v1/batches/{batch_id}")
            return batch if batch["status"] in ("completed", "failed", "cancelled") else None

        return eventually(ended, PATIENCE_SECONDS)

    def _insist(self, method: str, path: str, **content: object) -> Json:
        """Asks again for as long as the disk is full."""

        def attempt() -> Json | None:
            response = self._server.http.request(method, path, **content)
            if response.status_code < 500:
                return response.raise_for_status().json()
            self._ledger.failed("files and batches", response.text)
            time.sleep(0.2)
            return None

        return eventually(attempt, PATIENCE_SECONDS)
