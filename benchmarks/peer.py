"""A native build of llama.cpp, and its files for our model."""

import contextlib
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

from benchmarks import twin, twin_tower
from inferry.backends.choice import open_model
from inferry.core.options import ModelOptions
from inferry.system import host

PURE = ("Q2_0", "Q1_0")  # Models that are trained so have no wider tensors.


class Peer:
    def __init__(self, folder: Path, build: str, model: str) -> None:
        self._folder = folder
        self._build = build
        self.programs = folder / build / "bin"
        self._model = model
        self._stem = Path("build/benchmarks", Path(model).name).resolve()
        self.peak_bytes = 0  # Of its latest run.

    def for_model(self, model: str) -> "Peer":
        return Peer(self._folder, self._build, model)

    def file(self, kind: str) -> Path:
        """Made by the peer's own converter and quantizer, and kept in build/."""
        path = Path(f"{self._stem}-{kind}.gguf")
        if path.exists():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "f16":
            self._convert(path, kind)
        else:
            flags = ["--pure"] if kind in PURE else []
            self.run("llama-quantize", *flags, self.file("f16"), path, kind)
        return path

    def perplexity(self, model: Path, text: Path) -> float:
        arguments = ("-m", model, "-f", text, "-c", 512, "-t", host.usable_cores(), "--no-escape")
        output = "".join(self.run("llama-perplexity", *arguments))
        return float(re.findall(r"PPL = ([\d.]+)", output)[0])

    def tower(self, kind: str) -> Path:
        path = Path(f"{self._stem}-mmproj-{kind}.gguf")
        if not path.exists() and self._model in twin.TWINS:
            twin_tower.write(path, kind, twin.TWINS[self._model].width)
        elif not path.exists():
            self._convert(path, kind, "--mmproj")
        return path

    def _convert(self, path: Path, kind: str, *flags: str) -> None:
        if self._model in twin.TWINS:
            twin.write(twin.TWINS[self._model], path, self._folder / "models")
            return
        converter = self._folder / "convert_hf_to_gguf.py"
        source = open_model(ModelOptions.of(self._model, {}), id)[0].folder
        self._run(sys.executable, converter, source, "--outtype", kind, "--outfile", path, *flags)

    @contextlib.contextmanager
    def serve(self, *arguments: object) -> Iterator[str]:
        """Gives llama-server's URL, once it has loaded."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [
            self.programs / "llama-server",
            *arguments,
            "--host",
            "127.0.0.1",
            "--port",
            port,
        ]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(list(map(str, command)), **quiet) as process:
            try:
                while process.poll() is None:
                    with contextlib.suppress(httpx.TransportError):
                        if httpx.get(f"http://127.0.0.1:{port}/health").is_success:
                            break
                    time.sleep(0.2)
                else:
                    sys.exit(f"llama-server failed: {command}")
                yield f"http://127.0.0.1:{port}"
            finally:
                process.kill()

    def run(self, program: str, *arguments: object) -> tuple[str, str]:
        """Its standard output and error."""
        return self._run(self.programs / program, *arguments)

    def _run(self, *command: object) -> tuple[str, str]:
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
            process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=errors)
            self.peak_bytes = 0
            while (status := process.poll()) is None:  # Its rusage would count our own peak too.
                time.sleep(0.25)
                self.peak_bytes = max(self.peak_bytes, host.process_memory(process.pid)[1])
            out.seek(0)
            errors.seek(0)
            if status:
                sys.exit(f"{command[0]} failed:\n{errors.read()[-2000:]}")
            return out.read(), errors.read()
