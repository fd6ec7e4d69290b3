"""One memory budget for workers, their caches, and the requests and results in flight."""

import bisect
import threading
from collections.abc import Callable

from inferry.core.cache_layout import CacheLayout
from inferry.core.checks import format_size
from inferry.core.errors import InvalidRequestError, MemoryBudgetError, OverloadedError
from inferry.core.options import ModelOptions
from inferry.core.status import BudgetStatus
from inferry.service.wire import Grant, Needs

WORKER_OVERHEAD = 200 * 2**20  # The interpreter, the tokenizer, logits and a few activations.
USUAL_IMAGE_PIXELS = 16_000_000  # A request pays for any more itself,
BYTES_PER_PIXEL = 12  # since an image is copied as it is turned and converted.
# Where there is room, a cache holds at least this much, for concurrent streams and prefix reuse.
USUAL_CACHE_TOKENS = 16384
ROOM_FOR_AN_EMBEDDER = 512 * 2**20  # One of 150 million weights, with its worker.
ROOM_FOR_A_SMALL_EMBEDDER = 160 * 2**20  # MiniLM's size.
SHORTEST_CONTEXT = 512  # That the budget may impose by itself.
ADVICE = "raise the budget with --memory"


class Budget:
    """The count of the memory that workers and requests have been promised."""

    def __init__(self, total: int, reclaim: Callable[[int], None]) -> None:
        """`reclaim` frees about that many bytes of idle workers, if there are any."""
        self.total = total
        self._reclaim = reclaim
        self._headroom = min(total // 8, 2**29)  # Workers leave this much to requests.
        self._workers = self._requests = 0
        self._lock = threading.Lock()

    def status(self) -> BudgetStatus:
        return BudgetStatus(
            total_bytes=self.total, worker_bytes=self._workers, request_bytes=self._requests
        )

    @property
    def room_for_workers(self) -> int:
        return self.total - self._workers - max(self._headroom, self._requests)

    def change_workers(self, size: int) -> None:
        with self._lock:
            self._workers += size

    def change_requests(self, size: int, held: int, what: str, background: bool = False) -> None:
        """`held` is what the same request has already.

        One in the background leaves half of the headroom free, unless it is the only request.
        """
        short = self._workers + self._requests + size - self.total
        if size > 0 and short > 0 and held + size < self.total:
            self._reclaim(short)
        with self._lock:
            room = self.total - self._workers
            if size > 0 and held + size > room:
                raise MemoryBudgetError(
                    f"{what} needs {format_size(held + size)}, and the memory budget of "
                    f"{format_size(self.total)} leaves {format_size(room)}; "
                    f"ask for less, or {ADVICE}"
                )
            spared = self._headroom // 2 if background and self._requests > held else 0
            if size > 0 and self._requests + size > room - spared:
                raise OverloadedError(
                    f"other requests fill the memory budget of {format_size(self.total)}, "
                    f"and leave no room for {what}",
                    retry_after=1,
                )
            self._requests += size

    def plan(self, name: str, needs: Needs, options: ModelOptions, threads: int) -> Grant:
        """A worker's share. It may be more than is free now, but not more than can be freed.

        The context depends only on the budget, never on which other models happen to be loaded.
        """
        fixed = needs.weight_bytes + needs.working_bytes + (needs.overhead_bytes or WORKER_OVERHEAD)
        context = pages = cache_bytes = 0
        if needs.cache:
            context = self._context(name, needs.cache, needs.max_context, options, fixed)
            pages = self._cache_pages(needs.cache, context, options, fixed)
            cache_bytes = pages * needs.cache.page_bytes
        size = fixed + cache_bytes
        spares = needs.spared_bytes > 0 and size > self.room_for_workers
        if spares:
            size -= needs.spared_bytes
        grant = Grant(context, pages, threads, size, spares)
        if size > self.total - self._headroom:
            raise self._too_large(name, needs, grant)
        return grant

    def _context(
        self, name: str, cache: CacheLayout, max_context: int, options: ModelOptions, fixed: int
    ) -> int:
        if options.context and options.context > max_context:
            raise InvalidRequestError(
                f"context is {options.context}, and {name} has only {max_context} positions",
                param="context",
            )
        if options.context:
            return options.context
        longest = min(max_context, options.cache_tokens or max_context)
        pages = _room_for_cache(self.total - self._headroom - fixed) // cache.page_bytes
        affordable = bisect.bisect_right(range(1, longest + 1), pages, key=cache.pages_to_run)
        return min(longest, max(SHORTEST_CONTEXT, affordable))

    def _cache_pages(
        self, cache: CacheLayout, context: int, options: ModelOptions, fixed: int
    ) -> int:
        if options.cache_tokens:
            for_reuse = cache.pages_to_keep(options.cache_tokens)
        else:
            free = self.room_for_workers - fixed
            # Pages beyond one context only save time, so they always leave a small embedder room.
            room = min(_room_for_cache(free), free - ROOM_FOR_A_SMALL_EMBEDDER)
            affordable = room // cache.page_bytes
            for_reuse = min(cache.pages_to_keep(USUAL_CACHE_TOKENS), affordable)
        return max(cache.pages_to_run(context), for_reuse)

    def _too_large(self, name: str, needs: Needs, grant: Grant) -> MemoryBudgetError:
        parts = f"{format_size(needs.weight_bytes)} of weights"
        remedy = ADVICE
        if needs.cache:
            cache_size = format_size(grant.cache_pages * needs.cache.page_bytes)
            parts += f", and a cache of {cache_size} for a context of {grant.context} tokens"
            remedy = f"use --quant q4 or a shorter --context, or {ADVICE}"
        if grant.spares:
            parts += ", of which only a stage's are loaded at once"
            remedy = f"use --quant q4, or {ADVICE}"
        return MemoryBudgetError(
            f"{name} needs {format_size(grant.size)} ({parts}), and the memory budget of "
            f"{format_size(self.total)} leaves {format_size(self.total - self._headroom)} "
            f"for models; {remedy}"
        )


def _room_for_cache(free: int) -> int:
    """A cache whose size nobody chose leaves some memory, so that an embedder evicts no model."""
    return free - min(ROOM_FOR_AN_EMBEDDER, free // 4)


class Reservation:
    """One request's part of the budget: its body, its job and its reply. Any thread may use it."""

    def __init__(self, budget: Budget, *, background: bool = False) -> None:
        self._background = background
        self._budget = budget
        self.size = 0
        self._released = False
        self._lock = threading.Lock()

    def grow(self, size: int, what: str) -> None:
        self._budget.change_requests(size, self.size, what, self._background)
        with self._lock:
            self.size += size
        if self._released:  # A thread has outlived its request.
            self.release()

    def release(self) -> None:
        with self._lock:
            size = self.size
            self.size = 0
            self._released = True
        self._budget.change_requests(-size, 0, "")
