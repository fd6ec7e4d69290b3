"""The models and commands that a release is recorded with, and that later resume its work.

Stored files hold hashes of a model's source. So the twins go by hub names, in a hub cache of their
own, and those hashes are the same in any folder on any machine.
"""

from tests.promises.command_surface import COMMAND
from tests.support import twins
from tests.support.server import serve

ANSWER = "A promise is kept"  # What the text twin says to every prompt.
REVISION = "0" * 40
# A page with every field that a block can have.
DOCTAGS = (
    "<doctag><section_header_level_2><loc_0><loc_0><loc_500><loc_100>Width {width}"
    "</section_header_level_2><ordered_list><list_item><loc_0><loc_100><loc_250><loc_200>Größe"
    "</list_item></ordered_list><code><loc_0><loc_200><loc_250><loc_300><_Python_>x = 1</code>"
    "<otsl><loc_0><loc_300><loc_500><loc_500><ched>Both<lcel><nl><fcel>a<fcel>b<nl></otsl></doctag>"
)
PAGE_WIDTHS = (20, 21, 22, 23)
OUTPUT_LIFETIME = 2**31  # Seconds: the most that a batch may ask for, so that no recording expires.


def hub_variables(home):
    return {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": "1"}


def save_twins(home):
    twins.save_scripted(snapshot_folder(home, "text"), [ANSWER])
    twins.save_vision(snapshot_folder(home, "vision"))


def snapshot_folder(home, name):
    repository = home / "hub" / f"models--twins--{name}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(REVISION)
    return repository / "snapshots" / REVISION


def serve_twin(folder, *arguments):
    return serve("--config", folder / "batch.toml", *arguments, command=COMMAND)


def local_batch(folder):
    rows, output = folder / "rows.jsonl", folder / "batch-local.jsonl"
    return ["batch", rows, "-o", output, "--config", folder / "batch.toml"]


def remote_batch(folder, server):
    rows, output = folder / "rows.jsonl", folder / "batch-remote.jsonl"
    return ["batch", rows, "-o", output, "--url", server.url, "-m", "chat"]


def remote_ocr(folder, server):
    return ["ocr", folder / "scan.tif", "-o", folder / "ocr-remote", "--url", server.url]


def local_ocr(folder):
    """With the profile that the command chooses for the model."""
    options = ["-m", "twins/vision", "--max-tokens", 5, "--no-upscale"]
    return ["ocr", folder / "scan.tif", "-o", folder / "ocr-local", *options]


def profile_ocr(folder):
    options = ["--profile", folder / "profile.toml", "--quant", "f16"]
    return ["ocr", folder / "scan.tif", "-o", folder / "ocr-profile", *options]


def read_page(handler):
    """A scripted server's answer, which names the page by its width."""
    handler.say(DOCTAGS.format(width=handler.asked.image.width))
