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
    """The ranks' processes. If one fails, all end, and later calls raise `EngineDeadError`."""

    def __init__(self) -> None:
        self.shard_channels: list[Channel] = []
        self.is_waiting = False  # If so, no message is half sent or half read.
        self._channels: list[Channel] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._unanswered: dict[Channel, int] = {}
        self._folder, self._owner = "", os.getpid()
        self._cause_of_end: str | None = None

    @property
    def is_open(self) -> bool:
        """Whether the channels may be used: not after `end`, nor in a forked child."""
        return os.getpid() == self._owner and not self._cause_of_end

    def start(self, count: int, num_threads: int) -> str:
        """Launch the processes, and return the path of their rendezvous file."""
        self._folder = tempfile.mkdtemp(prefix="vllm-lora-ranks-")
        for _ in range(count):
            messages, their_messages = socket.socketpair()
            shards, their_shards = socket.socketpair()
            self._channels.append(Channel(messages))
            self.shard_channels.append(Channel(shards))
            with their_messages, their_shards:
                ends = their_messages.fileno(), their_shards.fileno()
                self._processes.append(launch(self._folder, ends, num_threads))
        return os.path.join(self._folder, "rendezvous")

    def send(self, messages: Sequence[bytes]) -> None:
        """Send each rank its own message."""
        self.check_health()
        for index, (channel, message) in enumerate(zip(self._channels, messages, strict=True)):
            try:
                channel.send_bytes(message)
            except OSError:
                self._lose(index)
            self._unanswered[channel] = index

    def collect(self) -> list[Any]:
        """Wait for the replies due, by rank. A rank's exception is the error's `__cause__`."""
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
                answers[index] = answer = self._channels[index].receive()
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
        """Kill the ranks. They have nothing to save, and one may be stuck in an all-reduce."""
        if not self.is_open:
            return
        self._cause_of_end, self._unanswered = cause, {}
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        for channel in *self._channels, *self.shard_channels:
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
        others = [channel for channel in self._channels if channel is not self._channels[index]]
        for channel in wait(others, _CAUSE_SECONDS):
            try:
                channel.receive()
            except OSError:
                self._lose(self._channels.index(channel))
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
