"""The child processes that render templates, as their parent sees them."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

MAX_CHILDREN = 4
_PATIENCE_SECONDS = 60  # For a child that gets no CPU time, and so never reaches its limit.
_INHERITED = "PYTHON", "LD_", "DYLD_", "LC_", "LANG", "TZ", "HOME", "PATH"  # No key or token.
_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Child:
    """One child process. It ends with this object, and with this process."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        variables = {k: v for k, v in os.environ.items() if k.startswith(_INHERITED)}
        variables |= _QUIET | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        module = f"{__package__}.child"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Out of reach of the terminal's signals.
            )
        self.end = weakref.finalize(self, _end, self.process, self._socket)

    def ask(self, job: bytes, seconds: float, max_characters: int) -> dict[str, Any]:
        """The answer to a job: its `text`, an `error`, or the limit that it `exceeded`."""
        self._socket.settimeout(_PATIENCE_SECONDS)
        try:
            with suppress(ConnectionError), self._socket.makefile("rb") as stream:
                self._socket.sendall(pickle.dumps((job, seconds, max_characters)))
                if (line := stream.readline(8 * max_characters)).endswith(b"\n"):
                    return json.loads(line)
            status = self.process.wait(_PATIENCE_SECONDS)
        except (TimeoutError, subprocess.TimeoutExpired):
            status = -signal.SIGPROF
        if status >= 0:
            raise RuntimeError(f"The process that renders chat templates ended with {status}.")
        # The other signals come from an overflowed stack, or from the system when memory is short.
        return {"exceeded": "time" if status == -signal.SIGPROF else "memory", "is_last": True}


def _end(process: "subprocess.Popen[bytes]", connection: socket.socket) -> None:
    connection.close()
    process.kill()
    process.wait()


class Children:
    """Children that are started when first needed, and kept. At most `MAX_CHILDREN` threads may
    use it at once. With `keeps_spare`, a job finds a started child while others are busy."""

    def __init__(self, keeps_spare: bool) -> None:
        self._keeps_spare, self._lock = keeps_spare, threading.Lock()
        self._idle: list[Child] = []  # The last to work is at the end, and the newest at the start.
        self._num_busy = 0

    def ask(self, job: bytes, seconds: float, max_characters: int) -> dict[str, Any]:
        with self._lock:
            # In a fork, too, the parent's children count as ended.
            self._idle = [child for child in self._idle if child.process.poll() is None]
            child = self._idle.pop() if self._idle else Child()
            if self._keeps_spare and not self._idle and self._num_busy + 1 < MAX_CHILDREN:
                self._idle.append(Child())
            self._num_busy += 1
        answer: dict[str, Any] = {"is_last": True}
        try:
            answer = child.ask(job, seconds, max_characters)
            return answer
        finally:
            if answer["is_last"]:
                child.end()
            with self._lock:
                self._num_busy -= 1
                self._idle += [] if answer["is_last"] else [child]
