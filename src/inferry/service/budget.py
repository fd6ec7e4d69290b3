"""One memory budget for workers, their caches, and the requests and results in flight."""

import threading
from collections.abc import Callable

from inferry.core.checks import format_size
from inferry.core.errors import InvalidRequestError, MemoryBudgetError, OverloadedError
from inferry.core.options import ModelOptions
from inferry.core.status import BudgetStatus
from inferry.service.wire import Grant, Needs

WORKER_OVERHEAD = 200 * 2**20  # The interpreter, the tokenizer, activations and logits.
USUAL_IMAGE_PIXELS = 16_000_000  # A request pays for any more itself,
BYTES_PER_PIXEL = 12  # since an image is copied as it is turned and converted.
# Where there is room, a cache holds at least this much, for concurrent streams and prefix reuse.
USUAL_CACHE_TOKENS = 16384
SHORTEST_CONTEXT = 512  # That the budget may impose by itself.
ADVICE = "raise the budget with --memory"


class Budget:
    def __init__(self, total: int, reclaim: Callable[[int], None]) -> None:
        """`reclaim` frees about that many bytes of idle workers, if there are any."""
        self.total, self._reclaim = total, reclaim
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
        fixed = needs.weight_bytes + needs.working_bytes + WORKER_OVERHEAD
        context, blocks = self._cache(name, needs, options, fixed) if needs.block_size else (0, 0)
        size = fixed + blocks * needs.block_bytes
        if spares := bool(needs.spared_bytes) and size > self.room_for_workers:
            size -= needs.spared_bytes
        if size > self.total - self._headroom:
            cache = f", and a cache of {blocks * needs.block_size} tokens" if blocks else ""
            cache += ", of which only a stage's are loaded at once" * spares
            lighter = "use --quant q4 or a shorter --context, or " * bool(blocks)
            lighter += "use --quant q4, or " * spares
            raise MemoryBudgetError(
                f"{name} needs {format_size(size)} ({format_size(needs.weight_bytes)} of weights"
                f"{cache}), and the memory budget of {format_size(self.total)} leaves "
                f"{format_size(self.total - self._headroom)} for models; "
                f"{lighter}{ADVICE}"
            )
        return Grant(context, blocks, threads, size, spares)

    def _cache(self, name: str, needs: Needs, options: ModelOptions, fixed: int) -> tuple[int, int]:
        """The context, and the blocks."""

        def tokens_in(room: int) -> int:
            return (room - fixed) // needs.block_bytes * needs.block_size

        if options.context and options.context > needs.max_context:
            raise InvalidRequestError(
                f"context is {options.context}, and {name} has only {needs.max_context} positions",
                param="context",
            )
        longest = min(needs.max_context, options.cache_tokens or needs.max_context)
        affordable = max(SHORTEST_CONTEXT, tokens_in(self.total - self._headroom))
        context = options.context or min(longest, affordable)
        tokens = options.cache_tokens or min(USUAL_CACHE_TOKENS, tokens_in(self.room_for_workers))
        return context, -(-max(context, tokens) // needs.block_size)


class Reservation:
    """One request's part of the budget: its body, its job and its reply. Any thread may use it."""

    def __init__(self, budget: Budget, *, background: bool = False) -> None:
        self._background = background
        self._budget, self.size, self._released = budget, 0, False
        self._lock = threading.Lock()

    def grow(self, size: int, what: str) -> None:
        self._budget.change_requests(size, self.size, what, self._background)
        with self._lock:
            self.size += size
        if self._released:  # A thread has outlived its request.
            self.release()

    def release(self) -> None:
        with self._lock:
            size, self.size, self._released = self.size, 0, True
        self._budget.change_requests(-size, 0, "")
