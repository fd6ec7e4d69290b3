"""Ollama's and LM Studio's stores, laid out as those programs write them."""

import hashlib
import json
import os

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
MANIFEST_LIST = "application/vnd.ollama.manifest.list.v2+json"


class OllamaStore:
    def __init__(self, root):
        self.root = root

    def blob(self, content):
        """Stores bytes, text or JSON, and gives the digest."""
        if not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        self.path_of(digest).parent.mkdir(parents=True, exist_ok=True)
        self.path_of(digest).write_bytes(content)
        return digest

    def path_of(self, digest):
        return self.root / "blobs" / digest.replace(":", "-")

    def manifest(self, *weights, **layers):
        contents = [*(("model", each) for each in weights), *layers.items()]
        listed = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": self.blob(content)}
            for kind, content in contents
        ]
        config = {"digest": self.blob({"model_format": "gguf"})}
        return {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": config,
            "layers": listed or None,
        }

    def add(self, name, *weights, **layers):
        return self.place(f"registry.ollama.ai/library/{name}", self.manifest(*weights, **layers))

    def place(self, name, manifest, folder="manifests"):
        """In the newer folder, a manifest is a link to a blob."""
        path = self.root / folder / name.replace(":", "/")
        path.parent.mkdir(parents=True, exist_ok=True)
        blob = self.path_of(self.blob(manifest))
        if folder == "manifests":
            blob.rename(path)
        else:
            path.symlink_to(os.path.relpath(blob, path.parent))
        return path


def add_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def state_of(folder):
    """Whatever a write would change."""
    stats = {path: path.lstat() for path in folder.rglob("*")}
    return {
        path: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()
    }
