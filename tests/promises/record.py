"""Records the installed release: `python -m tests.promises.record`. See docs/compatibility.md."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import inferry
from tests.promises import scenarios
from tests.promises.command_surface import COMMAND, command_surface
from tests.promises.http_surface import http_surface
from tests.promises.python_surface import python_surface
from tests.promises.releases import RECORDINGS
from tests.promises.surface import write_surface
from tests.support import diffusion, eventually, noise
from tests.support.scripted import ScriptedServer
from tests.support.server import serve

INPUTS = Path(__file__).with_name("inputs")  # The files that people write by hand.
QUICK_ROWS = 4  # In rows.jsonl. The others are long, and a run is killed while it has them.


def run(*arguments):
    subprocess.run([*COMMAND, *map(str, arguments)], check=True)


def kill_midway(arguments, is_midway):
    process = subprocess.Popen([*COMMAND, *map(str, arguments)])
    try:
        eventually(is_midway, 120)
    finally:
        process.kill()
        process.wait()


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


def record_surface(folder):
    write_surface(folder / "python.json", python_surface())
    write_surface(folder / "commands.json", command_surface())
    with serve(command=COMMAND) as server:
        write_surface(folder / "http.json", http_surface(server))


def record_batch(arguments):
    output = arguments[arguments.index("-o") + 1]
    kill_midway(arguments, lambda: lines_in(output) >= QUICK_ROWS)
    assert lines_in(output) == QUICK_ROWS, "the long rows finished before the kill; record again"


def record_batches(folder):
    record_batch(scenarios.local_batch(folder))
    with scenarios.serve_twin(folder) as server:
        record_batch(scenarios.remote_batch(folder, server))


def record_server_state(folder):
    """A completed batch, a failed one and a running one, and what the server said of them."""
    rows = (folder / "rows.jsonl").read_bytes().splitlines(keepends=True)
    with scenarios.serve_twin(folder, "--state-dir", folder / "state") as server:

        def create_batch(name, lines):
            file = server.openai.files.create(file=(name, b"".join(lines)), purpose="batch")
            batch = server.openai.batches.create(
                input_file_id=file.id,
                endpoint="/v1/chat/completions",
                completion_window="24h",
                metadata={"name": name},
                output_expires_after={"anchor": "created_at", "seconds": scenarios.OUTPUT_LIFETIME},
            )
            return lambda: server.openai.batches.retrieve(batch.id)

        finished = create_batch("finished", rows[:QUICK_ROWS])
        eventually(lambda: finished().status == "completed", 120)
        doubled = create_batch("doubled", [rows[0], rows[0]])
        eventually(lambda: doubled().status == "failed")
        running = create_batch("running", rows)
        files = server.get("/v1/files")["data"]
        eventually(lambda: running().request_counts.completed == QUICK_ROWS - 1)
        batches = server.get("/v1/batches")["data"]
    assert lines_in(folder / "state" / "files" / batches[0]["id"]) == QUICK_ROWS, "record again"
    write_json(folder / "state-listing.json", {"files": files, "batches": batches})


def record_ocr(folder):
    first, *others = (noise(width, 10) for width in scenarios.PAGE_WIDTHS)
    first.save(folder / "scan.tif", save_all=True, append_images=others)

    def stall_at_the_third_page(handler):
        if handler.asked.image.width == scenarios.PAGE_WIDTHS[2]:
            handler.stall()
        else:
            scenarios.read_page(handler)

    with ScriptedServer(stall_at_the_third_page) as server:
        arguments = [*scenarios.remote_ocr(folder, server), "--concurrency", 1]
        run(*arguments, "--pages", 1)  # It writes outputs, which the killed run does not.
        kill_midway(arguments, lambda: len(server.asked) == 3)
    run(*scenarios.local_ocr(folder), "--pages", "1-2")
    run(*scenarios.profile_ocr(folder), "--pages", "1-2")


def record_picture(folder, scratch):
    model = diffusion.save(scratch / "klein", diffusion.klein)
    layers = {"transformer.transformer_blocks.0.attn.to_v": (128, 128)}
    lora = diffusion.save_lora(scratch / "ink.safetensors", layers)
    options = ["--size", "32x16", "--steps", 2, "--seed", 7, "--lora", f"{lora}:0.5"]
    options += ["--vae", model / "vae"]
    run("image", "a café in 東京", "-m", model, "-o", folder / "picture.png", *options)


def record_packed_weights(folder, cache):
    """Of each file, only its name, its length and the description at its end. No weights."""
    files = []
    for path in sorted(cache.rglob("*.packed")):
        data = path.read_bytes()
        trailer = data[data.rindex(b'{"source"') :]
        if b"twins/text" in trailer:
            name = path.relative_to(cache).as_posix()
            files.append({"name": name, "bytes": len(data), "trailer": trailer.decode("latin-1")})
    assert files, "no packed weights of the text twin were found"
    write_json(folder / "packed.json", files)


def main():
    recording = RECORDINGS / inferry.__version__
    if recording.exists():
        sys.exit(f"{recording} exists, and a release is recorded only once")
    with tempfile.TemporaryDirectory(prefix="inferry-recording-") as name:
        scratch = Path(name)
        os.environ.update(scenarios.hub_variables(scratch), INFERRY_CACHE=str(scratch / "cache"))
        scenarios.save_twins(scratch)
        folder = shutil.copytree(INPUTS, scratch / "files")
        record_surface(folder)
        record_batches(folder)
        record_server_state(folder)
        record_ocr(folder)
        record_packed_weights(folder, scratch / "cache")
        record_picture(folder, scratch)
        shutil.copytree(folder, recording)


if __name__ == "__main__":
    main()
