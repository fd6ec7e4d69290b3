"""`inferry perplexity`: a model's quality on a text."""

from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from inferry.cli import options, terminal
from inferry.cli.model_flags import GivenOptions, with_model_flags
from inferry.core import checks
from inferry.core.options import DEFAULT_MODEL
from inferry.system.files import read_text


@with_model_flags
def perplexity(
    file: Annotated[Path, Argument(metavar="FILE", help="A text file.")],
    model: options.Model = DEFAULT_MODEL,
    window: Annotated[
        int, Option("--window", "--context", metavar="N", help="Tokens in a window.")
    ] = 512,
    *,
    model_options: GivenOptions,
    memory: options.Memory = None,
    as_json: options.Json = False,
) -> None:
    """Measure perplexity on a text.

    As llama-perplexity does, it scores the second half of each whole window.
    """
    checks.integer("window", window, 4, 2**24)
    text = read_text(file)
    with terminal.open_session(memory=memory) as session:
        handle = session.text(model, cache_tokens=window, **model_options)
        info = handle.load()
        terminal.note(f"{model}: {info.summary()}")
        result = handle.perplexity(text, window)
    if as_json:
        about = {"model": model, "quantization": info.quantization, "window": window}
        terminal.print_json(about | msgspec.structs.asdict(result))
    else:
        print(
            f"perplexity {result.perplexity:.4f} "
            f"({result.scored_tokens} tokens scored, in {result.windows} windows of {window})"
        )
