"""What a supervisor and a worker say to each other: MessagePack frames on a socket pair."""

import socket
import threading
from collections.abc import Iterator
from typing import Any

import msgspec

from inferry.core.errors import Failure
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.reports import Bulletin
from inferry.core.results import ModelInfo


class Open(msgspec.Struct, frozen=True, tag=True):
    options: ModelOptions
    limits: Limits


class Needs(msgspec.Struct, frozen=True, tag=True):
    """The answer to `Open`. The worker has taken no memory to speak of yet."""

    weight_bytes: int
    block_bytes: int
    block_size: int
    max_context: int


class Grant(msgspec.Struct, frozen=True, tag=True):
    """Lets the worker load. It answers with its `ModelInfo`."""

    context: int
    blocks: int
    threads: int
    size: int  # Its share of the budget.


class Submit(msgspec.Struct, frozen=True, tag=True):
    key: int
    request: msgspec.Raw


class Cancel(msgspec.Struct, frozen=True, tag=True):
    key: int


class UseThreads(msgspec.Struct, frozen=True, tag=True):
    threads: int


class Trim(msgspec.Struct, frozen=True, tag=True):
    pass


class LoadFailed(msgspec.Struct, frozen=True, tag=True):
    failure: Failure


Command = Open | Grant | Submit | Cancel | UseThreads | Trim
Notice = Progress | Needs | ModelInfo | LoadFailed | Bulletin


class Channel:
    """Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, message: Command | Notice) -> None:
        frame = bytearray(4)
        msgspec.msgpack.Encoder().encode_into(message, frame, 4)
        frame[:4] = (len(frame) - 4).to_bytes(4, "little")
        with self._sending:
            self._connection.sendall(frame)

    def receive(self, kind: Any) -> Iterator[Any]:
        """Every message, until the other side has gone."""
        decoder = msgspec.msgpack.Decoder(kind)
        try:
            with self._connection.makefile("rb") as stream:
                while len(header := stream.read(4)) == 4:
                    size = int.from_bytes(header, "little")
                    if len(frame := stream.read(size)) < size:
                        return
                    yield decoder.decode(frame)
                    del frame  # It may be large, and the next may be long in coming.
        except OSError:
            return

    def close(self) -> None:
        self._connection.close()
