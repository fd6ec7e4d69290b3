"""A native build of llama.cpp, and its files for our model."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from inferry.checkpoints.hub import open_checkpoint
from inferry.core import host
from inferry.core.options import locate

TYPES = {"q8": "Q8_0", "q4": "Q4_0"}


class Peer:
    def __init__(self, folder: Path, build: str, model: str) -> None:
        self._folder, self.programs = folder, folder / build / "bin"
        self._source = open_checkpoint(locate(model), download=True, vet=id, on_progress=id).folder
        self._stem = Path("build/benchmarks", Path(model).name)
        self.peak_bytes = 0  # Of its latest run.

    def file(self, quant: str) -> Path:
        """Made by the peer's own converter and quantizer, and kept in build/."""
        plain, path = (Path(f"{self._stem}-{name}.gguf") for name in ("f16", quant))
        plain.parent.mkdir(parents=True, exist_ok=True)
        if not plain.exists():
            converter = self._folder / "convert_hf_to_gguf.py"
            self._run(
                sys.executable, converter, self._source, "--outtype", "f16", "--outfile", plain
            )
        if not path.exists():
            self.run("llama-quantize", plain, path, TYPES[quant])
        return path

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
