"""A model hub on this machine. Like the real one, it sends large files from a second address."""

import contextlib
import hashlib
import json
import re
import struct
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

LARGE = (".gguf", ".safetensors", ".onnx")
INFO = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?")
FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
XET_CHUNK_BYTES = 2**14


class MockHub:
    def __init__(self):
        self.commits = {}  # By repository and hash: each file's bytes.
        self.refs = {}  # By repository and name: a hash.
        self.tasks = {}  # By repository: the task that its page names.
        self.requests = []  # Each one's path.
        self.sent = Counter()  # Bytes, by a file's name.
        self.downloaded = []  # The names of the files that were asked for with no range.
        self.tokens_at_storage = []
        self.online = True
        self.takes_ranges = True
        self.xet_files = {}  # By hash: the name and the bytes of each file that was offered by Xet.
        self.break_once_at = None  # Drops the next whole download after so many bytes.
        self.stall = None  # The name of a file that stops half way, until the hub closes.
        self.stalled = threading.Event()
        self.closed = threading.Event()

    def publish(self, repository, files, ref="main"):
        commit = hashlib.sha1(f"{repository} {len(self.commits)}".encode()).hexdigest()
        self.commits[repository, commit] = files
        self.refs[repository, ref] = commit
        return commit

    def resolve(self, repository, revision):
        for owner, commit in self.commits:
            if owner == repository and commit.startswith(revision):
                return commit
        return self.refs.get((repository, revision))


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append(path)
        found = INFO.fullmatch(path) or FILE.fullmatch(path)
        if not hub.online:
            return None
        if path.startswith("/xet/"):
            return self.answer_xet(path)
        if not found or not any(owner == found[1] for owner, _ in hub.commits):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.resolve(found[1], unquote(found[2] or "main"))
        if not commit:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[found[1], commit]
        if found.re is INFO:
            siblings = [{"rfilename": name} for name in files]
            info = {"id": found[1], "sha": commit, "siblings": siblings}
            info["pipeline_tag"] = hub.tasks.get(found[1])
            return self.reply(200, {}, json.dumps(info).encode())
        name = unquote(found[3])
        if name not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = files[name]
        etag = f'"{hashlib.sha256(data).hexdigest()}"'
        if self.server.is_storage:
            hub.tokens_at_storage.append(self.headers["Authorization"])
        elif name.endswith(LARGE):
            headers = {"X-Repo-Commit": commit, "X-Linked-Etag": etag, "X-Linked-Size": len(data)}
            digest = hashlib.sha256(b"xet" + data).hexdigest()
            hub.xet_files[digest] = name, data
            headers |= {"X-Xet-Hash": digest, "X-Xet-Refresh-Route": f"{hub.url}/xet/token"}
            return self.reply(302, headers | {"Location": hub.storage_url + path})
        return self.send_file(name, data, {"X-Repo-Commit": commit, "ETag": etag})

    do_HEAD = do_GET

    def answer_xet(self, path):
        """Xet sends a file as a list of runs of chunks. Here each file is one run, uncompressed."""
        hub, digest = self.server.hub, path.rpartition("/")[2]
        if digest == "token":
            token = {"casUrl": f"{hub.url}/xet", "accessToken": "xet", "exp": 2**32}
            headers = {"X-Xet-Cas-Url": token["casUrl"], "X-Xet-Access-Token": "xet"}
            headers["X-Xet-Token-Expiration"] = token["exp"]
            return self.reply(200, headers, json.dumps(token).encode())
        if digest not in hub.xet_files or "/v2/" in path:
            return self.reply(404, {})
        name, data = hub.xet_files[digest]
        chunks = [data[at : at + XET_CHUNK_BYTES] for at in range(0, len(data), XET_CHUNK_BYTES)]
        run = b"".join(struct.pack("<II", *[len(chunk) << 8] * 2) + chunk for chunk in chunks)
        if "/reconstructions/" not in path:
            del self.headers["Range"]
            return self.send_file(name, run, {})
        if int(re.match(r"bytes=(\d+)", self.headers["Range"] or "bytes=0")[1]) >= len(data):
            return self.reply(416, {})
        span = {"start": 0, "end": len(chunks)}
        source = {"range": span, "url": f"{hub.url}/xet/runs/{digest}"}
        source["url_range"] = {"start": 0, "end": len(run) - 1}
        plan = {
            "offset_into_first_range": 0,
            "terms": [{"hash": digest, "unpacked_length": len(data), "range": span}],
            "fetch_info": {digest: [source]},
        }
        return self.reply(200, {}, json.dumps(plan).encode())

    def send_file(self, name, data, headers):
        hub, status = self.server.hub, 200
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if wanted and hub.takes_ranges:
            start, stop = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
            if start >= len(data):
                return self.reply(416, {})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            status, data = 206, data[start:stop]
        headers["Content-Length"] = len(data)
        is_download = self.command == "GET" and not wanted
        stalls = is_download and name == hub.stall
        if is_download:
            hub.downloaded.append(name)
        if stalls:
            data = data[: len(data) // 2]
        elif is_download and hub.break_once_at and len(data) > hub.break_once_at:
            data, hub.break_once_at = data[: hub.break_once_at], None
        if self.command == "GET":
            hub.sent[name] += len(data)
        self.reply(status, headers, data)
        if stalls:
            hub.stalled.set()
            hub.closed.wait()
        return None

    def reply(self, status, headers, body=b""):
        with contextlib.suppress(OSError):
            self.send_response(status)
            for key, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)


@contextlib.contextmanager
def mock_hub():
    hub = MockHub()
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
    for server in servers:
        server.hub, server.is_storage = hub, server is servers[1]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    hub.url = f"http://127.0.0.1:{servers[0].server_port}"
    hub.storage_url = f"http://localhost:{servers[1].server_port}"
    try:
        yield hub
    finally:
        hub.closed.set()
        for server in servers:
            server.shutdown()
            server.server_close()
