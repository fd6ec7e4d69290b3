"""A long prompt's first token: computed cold, and read from the disk by a new worker."""

import os
import tempfile
from pathlib import Path

import inferry
from benchmarks import common
from inferry.backends import prompt_store
from tests.support import PROSE


def forget_file_pages() -> bool:
    """Has the system drop the cache's files from memory, as a reboot would, where it can."""
    if not hasattr(os, "posix_fadvise"):
        return False
    for path in prompt_store.root_folder().glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return True


def after_restart(name: str, tokens: list[int], *, disk_cache: bool = True) -> inferry.Generation:
    """The first token of a new session, whose model has been loaded already."""
    with inferry.Session() as session:
        model = session.text(name, disk_cache=disk_cache)
        model.generate(tokens[:1], max_tokens=1)
        return model.generate(tokens, max_tokens=1, temperature=0, logprobs=20)


def main() -> None:
    arguments = common.parser(__doc__)
    arguments.add_argument("--tokens", type=int, default=6000)
    arguments.add_argument("--folder", type=Path, default=Path("build"), help="For the cache.")
    options = arguments.parse_args()
    common.describe_machine()
    seconds: dict[str, list[float]] = {}

    def measure(case: str, *, disk_cache: bool = True) -> inferry.Generation:
        reply = after_restart(options.model, tokens, disk_cache=disk_cache)
        seconds.setdefault(case, []).append(reply.timings.first_token)
        return reply

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        os.environ["INFERRY_CACHE"] = str(Path(folder).absolute())
        with inferry.Session() as session:
            text = PROSE[: 8 * options.tokens]
            tokens = session.text(options.model).tokenize(text).tokens[: options.tokens]
        for _ in range(options.runs):
            prompt_store.remove(prompt_store.stored_prompts())
            cold = measure("cold, with the cache off", disk_cache=False)
            measure("cold, and writing")
            warm = measure("restarted, with the files in memory")
            if forget_file_pages():
                warm = measure("restarted, with the files only on disk")
            assert warm.logprobs == cold.logprobs
        size = sum(prompts.size for prompts in prompt_store.stored_prompts())

    print(f"{warm.usage.cached_tokens} of {len(tokens)} tokens cached, in {size / 1e6:.0f} MB")
    baseline = seconds["cold, with the cache off"]
    for case, times in seconds.items():
        ratios = [first / second for first, second in zip(baseline, times, strict=True)]
        print(f"{case}: {common.spread(times)} s, {common.spread(ratios, 1)} times as soon")


if __name__ == "__main__":
    main()
