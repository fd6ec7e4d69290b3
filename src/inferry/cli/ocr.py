"""`inferry ocr`: PDFs and scans to Markdown and JSON."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from inferry.cli import options, terminal
from inferry.cli.model_flags import GivenOptions, with_model_flags
from inferry.core import checks
from inferry.core.limits import Limits

if TYPE_CHECKING:
    from inferry.documents.conversion import Outcome


@with_model_flags
def ocr(
    paths: Annotated[list[Path], Argument(metavar="PATH", help="PDFs, images and folders.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where the outputs go.")],
    model: Annotated[
        str | None,
        Option("--model", "-m", metavar="MODEL", help="A vision model (granite-docling)."),
    ] = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    ray: options.Ray = False,
    ray_address: options.RayAddress = None,
    replicas: options.Replicas = None,
    ray_wait: options.RayWait = None,
    profile: Annotated[
        str | None, Option(metavar="NAME|FILE", help="doctags, plain, surya, two-pass or a file.")
    ] = None,
    pages: Annotated[str | None, Option(metavar="RANGES", help="Such as 1-3,7,10-.")] = None,
    text_layer: Annotated[
        str,
        Option(metavar="WHEN", help="Use a PDF's own text: auto, never or only."),
    ] = "auto",
    password: Annotated[
        str | None,
        Option(envvar="INFERRY_PDF_PASSWORD", metavar="TEXT", help="Opens encrypted PDFs."),
    ] = None,
    keep_headers: Annotated[
        bool, Option("--keep-headers", help="Keep running headers and footers in the Markdown.")
    ] = False,
    pictures: Annotated[
        bool, Option("--pictures", help="Save the pages' pictures, and link them.")
    ] = False,
    boxes: Annotated[bool, Option("--boxes", help="Also draw the boxes on each page.")] = False,
    max_tokens: Annotated[
        int | None, Option(metavar="N", help="The longest reply for a page.")
    ] = None,
    concurrency: Annotated[
        int | None, Option(metavar="N", help="Pages in flight; with Ray, for each replica (4).")
    ] = None,
    timings: Annotated[bool, Option("--timings", help="Show where the time went.")] = False,
    limit: options.Limit = None,
    *,
    model_options: GivenOptions,
    memory: options.Memory = None,
    as_json: options.Json = False,
) -> None:
    """Read PDFs and scans into DIR/NAME.md and DIR/NAME.json.

    The same command resumes an interrupted run. Doubtful pages are flagged, and listed at the end.
    """
    from inferry.batch import Client, Trace
    from inferry.documents.ocr import Ocr
    from inferry.documents.options import ReadOptions
    from inferry.documents.ranges import PageRanges

    PageRanges(pages)  # It refuses wrong ranges before anything loads.
    reading = ReadOptions.of(text_layer, password)
    if concurrency is not None:
        checks.integer("concurrency", concurrency, 1, 4096)
    limits = Limits().with_flags(limit or [])
    # Here --no-upscale is a setting of each request, so that it also reaches a server.
    upscale = model_options.pop("upscale", True)
    settings = {"max_tokens": max_tokens, "detail": None if upscale else "original"}
    with contextlib.ExitStack() as stack:
        cluster = options.open_cluster(stack, ray, ray_address, replicas, ray_wait, url)
        trace = stack.enter_context(Trace()) if timings else None
        display = stack.enter_context(contextlib.closing(terminal.ProgressDisplay()))
        if url is None:
            session = stack.enter_context(
                terminal.open_session(display, memory=memory, limits=limits)
            )
            make_reader: Callable[..., Ocr] = session.ocr
            if cluster:
                from inferry.cluster.pages import cluster_ocr

                make_reader = partial(cluster_ocr, cluster, session, memory=memory)
            reader = make_reader(
                model,
                profile=profile,
                settings=settings,
                pages_at_once=concurrency,
                **model_options,
            )
        else:
            options.refuse_given(model_options | {"memory": memory}, "a local model, not for --url")
            terminal.show_warnings()
            client = Client(url, model, profile=profile or "doctags", api_key=api_key, **settings)
            reader = Ocr(client, pages_at_once=concurrency, limits=limits)
        outcomes = reader.convert(
            paths,
            output,
            pages=pages,
            boxes=boxes,
            on_progress=display,
            text_layer=reading.text_layer,
            password=reading.password,
            pictures=pictures,
            keep_headers=keep_headers,
        )
    if trace:
        terminal.note(trace.summary())
    if as_json:
        terminal.print_json(outcomes)
    else:
        _summarize(outcomes)
    if any(map(_has_error, outcomes)):
        raise Exit(1)


def _has_error(outcome: "Outcome") -> bool:
    return bool(outcome.error) or any("error" in page.flags for page in outcome.flagged)


def _summarize(outcomes: "list[Outcome]") -> None:
    done = [each for each in outcomes if not each.error]
    for each in outcomes:
        if each.error:
            terminal.note(f"inferry: {each.error}")
    for each in done:
        print(f"{each.source} -> {each.markdown}")
        for page in each.flagged:
            cause = f" ({page.error})" if page.error else ""
            print(f"  page {page.page} is flagged: {', '.join(page.flags)}{cause}")
    print(
        f"files: {len(done)} read, {len(outcomes) - len(done)} failed; "
        f"pages: {sum(each.pages for each in done)} read, of which "
        f"{sum(each.resumed for each in done)} resumed "
        f"and {sum(len(each.flagged) for each in done)} flagged"
    )
