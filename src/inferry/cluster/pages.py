"""OCR on a cluster. Pages are rendered and parsed here, and replicas are sent their pictures."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import Any

from PIL import Image

from inferry.api.ocr import ocr_client, ocr_profile, ocr_source
from inferry.api.session import Session, supervisor_of
from inferry.batch.client import Client
from inferry.batch.local import WORTH_ANOTHER_TRY
from inferry.batch.profile import Settings
from inferry.batch.records import ItemError
from inferry.batch.transport import Attempt, AttemptError, Piece
from inferry.checkpoints import hub
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.cluster.connection import Cluster
from inferry.cluster.messages import PageCall, Plan, TokenizeCall
from inferry.cluster.pool import Pool
from inferry.core.chat import ImageInput
from inferry.core.errors import Failure, InferryError, WorkerError
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.documents.ocr import PAGES_AT_ONCE, Ocr
from inferry.documents.pages import PageMaker
from inferry.documents.records import Page
from inferry.documents.renderer import Source
from inferry.media.images import image_input
from inferry.service.catalog import CatalogConfig, on_disk
from inferry.system.concurrency import run_blocking

MOST_PAGES = 4096  # In flight on the whole cluster.
SENDS_PAST_A_CRASH = 2  # A node's worker may go just before it. The client's next try is warmer.
RECOUNT_SECONDS = 1


def cluster_ocr(
    cluster: Cluster,
    session: Session,
    model: str | None,
    *,
    profile: str | None,
    settings: Mapping[str, Any],
    pages_at_once: int | None,
    memory: str | None,
    **options: Any,
) -> Ocr:
    """As `Session.ocr`, with `pages_at_once` for each replica. The session loads nothing."""
    source, chosen = ocr_source(model, profile)
    here, supervisor = session.text(source, **options), supervisor_of(session)
    located = supervisor.slot(here.name).options
    pool = Pool(cluster, Plan(CatalogConfig({here.name: located}), supervisor.limits, memory))
    client = ocr_client(
        _Model(pool, here._identity()),
        chosen or ocr_profile(lambda text: _tokenize(text, located, pool)),
        settings,
    )
    # Only a replica can tell a stall from a long page, and it has the profile's own settings.
    client.profile = client.profile.with_settings({"timeout": 1e9, "concurrency": MOST_PAGES})
    each = pages_at_once or PAGES_AT_ONCE
    return _ClusterOcr(client, lambda: each * max(1, pool.size), supervisor.limits)


def _tokenize(text: str, options: ModelOptions, pool: Pool) -> list[int]:
    """Where the model's files are here, Ray need not start for it."""
    with contextlib.suppress(InferryError):
        if (found := on_disk(options)) and hub.is_whole(found, lambda _: []):
            return list(Tokenizer(found).encode(text, add_special_tokens=False).ids)

    async def ask() -> list[int]:
        async with pool.open():
            tokens: list[int] | Failure = await pool.call(TokenizeCall(text), list[int] | Failure)
        if isinstance(tokens, Failure):
            raise tokens.exception()
        return tokens

    return run_blocking(ask())


class _Model:
    def __init__(self, pool: Pool, identity: str) -> None:
        self._pool, self._identity = pool, identity

    def transport(self, settings: Settings) -> "ClusterTransport":
        return ClusterTransport(self._pool, self._identity, settings)


class ClusterTransport:
    def __init__(self, pool: Pool, identity: str, settings: Settings) -> None:
        self._pool, self.identity, self._settings = pool, identity, settings

    def connect(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._pool.open()

    def prepare(self, picture: Image.Image) -> ImageInput:
        return image_input(picture, self._settings.detail)

    async def stream(self, attempt: Attempt) -> AsyncGenerator[Piece, None]:
        call = PageCall(attempt.image, attempt._replace(image=None), self._settings)
        for _ in range(1 + SENDS_PAST_A_CRASH):
            result = await self._pool.call(call, list[Piece] | Failure)
            if not (isinstance(result, Failure) and result.code == WorkerError.code):
                break
        if isinstance(result, Failure):
            cause = result.exception()
            retry = isinstance(cause, WORTH_ANOTHER_TRY) or result.code == "timeout"
            error = ItemError(result.code, result.message, cause=cause)
            raise AttemptError(error, retry=retry, after=result.retry_after)
        for piece in result:
            yield piece


class _Gate:
    """Lets in as many as `room` says, which follows the replicas as they come and go."""

    def __init__(self, room: Callable[[], int]) -> None:
        self._room, self._inside = room, 0
        self._first, self._left = asyncio.Lock(), asyncio.Event()

    async def __aenter__(self) -> None:
        async with self._first:
            while self._inside >= self._room():
                self._left.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(RECOUNT_SECONDS):
                        await self._left.wait()
            self._inside += 1

    async def __aexit__(self, *_: object) -> None:
        self._inside -= 1
        self._left.set()


class _GatedMaker(PageMaker):
    """A page is not rendered until a replica has room for it."""

    gate: _Gate

    async def make(
        self, source: Source, number: int, known: Page | None = None
    ) -> tuple[Page, Image.Image | None]:
        async with self.gate:
            return await super().make(source, number, known)


class _ClusterOcr(Ocr):
    def __init__(self, client: Client, room: Callable[[], int], limits: Limits) -> None:
        super().__init__(client, pages_at_once=MOST_PAGES, limits=limits)
        self._room = room

    @contextlib.asynccontextmanager
    async def _page_maker(self) -> AsyncIterator[PageMaker]:
        async with super()._page_maker() as plain:
            maker = _GatedMaker(*plain)
            maker.gate = _Gate(self._room)
            yield maker
