"""Messages between the engine and a rank, over a socket pair that no other process can reach."""

import pickle
import selectors
import socket
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

_LENGTH = struct.Struct("<Q")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # A program may have made that signal fatal.


class Channel:
    """One end of a socket pair. Unlike multiprocessing's connections, it reads a large message
    straight into its buffer, without the GIL. A closed one raises `OSError`."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # Whatever default time-out the program has set.
        self._end, self.fileno = end, end.fileno

    def send(self, message: Any) -> None:
        self.send_bytes(pickle.dumps(message))

    def receive(self) -> Any:
        return pickle.loads(self.receive_bytes().data)

    def send_bytes(self, content: bytes | memoryview) -> None:
        self._end.sendall(_LENGTH.pack(len(content)), _NO_SIGPIPE)
        self._end.sendall(content, _NO_SIGPIPE)

    def receive_bytes(self) -> np.ndarray:
        [length] = _LENGTH.unpack(self._read(_LENGTH.size).data)
        return self._read(length)

    def close(self) -> None:
        self._end.close()

    def _read(self, length: int) -> np.ndarray:
        content, filled = np.empty(length, np.uint8), 0
        while filled < length:
            if not (count := self._end.recv_into(content[filled:].data)):
                raise ConnectionError("the other process has closed the channel")
            filled += count
        return content


def wait(channels: Iterable[Channel], seconds: float) -> list[Channel]:
    """Wait up to `seconds` for channels that have a message or were closed, and return them."""
    with selectors.PollSelector() as selector:
        for channel in channels:
            selector.register(channel.fileno(), selectors.EVENT_READ, channel)
        return [key.data for key, _ in selector.select(seconds)]
