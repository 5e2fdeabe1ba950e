"""Start the ranks' processes, exchange messages with them, and end them."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from vllm_lora.exceptions import EngineDeadError
from vllm_lora.parallel.channel import Channel, wait
from vllm_lora.parallel.messages import Failure

_EXIT_SECONDS = 5
# A rank's lost connection may be reported a moment before the death that caused it shows.
_CAUSE_SECONDS = 0.2


class RankProcesses:
    """Once any rank fails, all are ended, and every later exchange raises `EngineDeadError`."""

    def __init__(self) -> None:
        self.shard_channels: list[Channel] = []
        self.is_waiting = False  # If so, no message is half sent or half read.
        self._orders: list[Channel] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._unanswered: dict[Channel, int] = {}
        self._folder, self._owner = "", os.getpid()
        self._cause_of_end: str | None = None

    @property
    def is_open(self) -> bool:
        """If not, the channels must be left alone: a forked copy shares them with its parent."""
        return os.getpid() == self._owner and not self._cause_of_end

    def start(self, count: int, num_threads: int) -> str:
        """Returns the file in which the ranks can meet."""
        self._folder = tempfile.mkdtemp(prefix="vllm-lora-ranks-")
        for _ in range(count):
            (messages, their_orders), (shards, their_shards) = (
                socket.socketpair(),
                socket.socketpair(),
            )
            self._orders.append(Channel(messages))
            self.shard_channels.append(Channel(shards))
            with their_orders, their_shards:
                ends = their_orders.fileno(), their_shards.fileno()
                self._processes.append(launch(self._folder, ends, num_threads))
        return os.path.join(self._folder, "meeting")

    def send(self, messages: Sequence[bytes]) -> None:
        """One for each rank."""
        self.check_health()
        for index, (channel, message) in enumerate(zip(self._orders, messages, strict=True)):
            try:
                channel.send_bytes(message)
            except OSError:
                self._lose(index)
            self._unanswered[channel] = index

    def collect(self) -> list[Any]:
        """The answers that are due, by rank. A rank's exception is the error's `__cause__`."""
        answers = {}
        while self._unanswered:
            self.is_waiting = True
            ready = wait(self._unanswered, 1)
            self.is_waiting = False
            if not ready:  # The rank that died may be one that had answered.
                self.check_health()
                continue
            index = self._unanswered.pop(ready[0])
            try:
                answers[index] = answer = self._orders[index].receive()
            except OSError:
                self._lose(index)
            if isinstance(answer, Failure):
                self._fail(index, answer)
        return [answers[index] for index in sorted(answers)]

    def check_health(self) -> None:
        if os.getpid() != self._owner:
            raise EngineDeadError("An engine with several ranks cannot be used after a fork.")
        if self._cause_of_end:
            raise EngineDeadError(self._cause_of_end)
        for index, process in enumerate(self._processes):
            if process.poll() is not None:
                self._lose(index)

    def end(self, cause: str) -> None:
        """Ranks hold nothing that needs saving, and one may be stuck in a sum: they are killed."""
        if not self.is_open:
            return
        self._cause_of_end, self._unanswered = cause, {}
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        for channel in *self._orders, *self.shard_channels:
            channel.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _lose(self, index: int) -> NoReturn:
        with suppress(subprocess.TimeoutExpired):
            self._processes[index].wait(_EXIT_SECONDS)
        code = self._processes[index].poll() or 0
        how = f"of signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"with code {code}"
        hint = " It may have run out of memory." if code == -signal.SIGKILL else ""
        self.end(f"Rank {index} has died {how}.{hint} Start a new engine.")
        raise EngineDeadError(self._cause_of_end)

    def _fail(self, index: int, failure: Failure) -> NoReturn:
        others = [channel for channel in self._orders if channel is not self._orders[index]]
        for channel in wait(others, _CAUSE_SECONDS):
            try:
                channel.receive()
            except OSError:
                self._lose(self._orders.index(channel))
        error = failure.error
        error.add_note(f"In rank {index}:\n{failure.trace}")
        self.end(f"Rank {index} has failed ({type(error).__name__}: {error}). Start a new engine.")
        raise EngineDeadError(self._cause_of_end) from error


def launch(
    folder: str, descriptors: tuple[int, int], num_threads: int
) -> "subprocess.Popen[bytes]":
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path if isinstance(path, str))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __package__, *map(str, (os.getpid(), folder, *descriptors))],
        env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": str(num_threads)},
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,  # A terminal's Ctrl-C is for the engine alone.
    )
