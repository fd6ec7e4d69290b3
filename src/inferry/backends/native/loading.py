"""From a layout to its packed bytes, by way of the disk cache."""

from collections.abc import Callable, Iterator
from functools import partial

from inferry import _native
from inferry.backends.native import machine, packed_cache, panels
from inferry.backends.native.compiler import PackedWeights
from inferry.backends.native.panels import Bytes
from inferry.backends.native.weights import Layout
from inferry.checkpoints.tensors import Tensors
from inferry.core.events import Progress


def load_packed(
    layout: Layout,
    tensors: Tensors,
    quant: str,
    pool: _native.Pool,
    disk_quota: int,
    on_progress: Callable[[Progress], None],
) -> PackedWeights:
    """A layout's weights: mapped from the disk cache, and packed first if they are not there."""

    def pack() -> Iterator[Bytes]:
        pack_rows = partial(panels.pack, instruction_set=machine.fastest(), pool=pool)
        done = 0
        for piece in layout.pack(tensors, pack_rows):
            yield piece
            done += len(piece)
            on_progress(Progress(f"Packing weights as {quant}", done, layout.size))

    identity = [tensors.fingerprint(), list(layout.offsets)]
    data = packed_cache.load(
        tensors.source, quant, layout.size, identity, pack, disk_quota, layout.sparse, on_progress
    )
    return PackedWeights(layout, data)
