"""Typed messages between a process and its child: MessagePack frames on a socket pair."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

HEADER_BYTES = 4  # A frame begins with the length of the rest, in little-endian order.


class Channel:
    """One end of a socket pair that carries messages. Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        frame = bytearray(HEADER_BYTES)
        msgspec.msgpack.Encoder().encode_into(message, frame, HEADER_BYTES)
        frame[:HEADER_BYTES] = (len(frame) - HEADER_BYTES).to_bytes(HEADER_BYTES, "little")
        with self._sending:
            self._connection.sendall(frame)

    def receive(self, kind: Any) -> Iterator[Any]:
        """Every message, until the other side has gone."""
        decoder = msgspec.msgpack.Decoder(kind)
        try:
            with self._connection.makefile("rb") as stream:
                while True:
                    header = stream.read(HEADER_BYTES)
                    if len(header) < HEADER_BYTES:
                        return
                    size = int.from_bytes(header, "little")
                    frame = stream.read(size)
                    if len(frame) < size:
                        return
                    yield decoder.decode(frame)
                    del frame  # It may be large, and the next may be long in coming.
        except OSError:
            return

    def listen(self, kind: Any, deliver: Callable[[Any], object]) -> None:
        """For a child process: receives in a thread, and ends the process when the parent goes."""

        def receive_all() -> None:
            try:
                for message in self.receive(kind):
                    deliver(message)
                    del message
            finally:
                os._exit(0)  # The main thread may be deep in native code.

        threading.Thread(target=receive_all, daemon=True).start()

    def close(self) -> None:
        self._connection.close()
