"""What each of the server's names may mean at a moment, and the calls that change it."""

import threading
import time
from contextlib import contextmanager

from vllm_lora.entrypoints.server.names.folders import STILL_SECONDS

GONE = "gone"
SETTLING_SECONDS = STILL_SECONDS + 0.2  # After it, a changed folder must be served.


class Name:
    """A name that has been loaded. It means a `Version`, None for the base model, or `GONE`."""

    is_folder = False

    def __init__(self, text, meaning=GONE):
        self.text, self._history, self._num_past = text, [meaning], 0

    @property
    def meaning(self):
        return self._history[-1]

    def watch(self):
        """Returns a function that lists all that the server may have meant by it since now."""
        start = self._num_past
        return lambda: self._history[start:]

    def expect(self, meaning):
        """From now until a change is confirmed, the server may use this meaning too."""
        self._history.append(meaning)

    def set(self, server, version):
        replaces = self.meaning != GONE
        with self._becoming(version):
            reply = server.load(self.text, version.folder, load_inplace=replaces)
            assert reply.status == 200, reply.text

    def remove(self, server):
        with self._becoming(GONE):
            reply = server.unload(self.text)
            assert reply.status == 200, reply.text

    @contextmanager
    def _becoming(self, meaning):
        self.expect(meaning)
        yield
        self._num_past = len(self._history) - 1


class FolderName(Name):
    """An entry of `--lora-dir`. It is a link, so that it changes at one moment."""

    is_folder = True

    def __init__(self, link):
        super().__init__(link.name)
        self._link, self._settled_at = link, 0

    def watch(self):
        """A version is certain only if a request finds it settled, and ends before the next."""
        length, is_settled = len(self._history), self._settled_at < time.monotonic()
        everything = super().watch()
        return lambda: everything()[-1 if is_settled and len(self._history) == length else 0 :]

    def set(self, server, version):
        hidden, is_new = self._link.with_name(f".{self.text}"), self.meaning == GONE
        hidden.symlink_to(version.folder)
        self._settled_at = float("inf")
        self.expect(version)
        hidden.replace(self._link)
        self._settled_at = time.monotonic() + SETTLING_SECONDS
        if is_new:  # With no earlier version, a request waits for this one.
            self._num_past = len(self._history) - 1

    def remove(self, server):
        self._settled_at = float("inf")
        with self._becoming(GONE):
            self._link.unlink()


class Slot:
    """Holds one name after another. Whoever changes it holds the lock."""

    def __init__(self, name):
        self.name, self.lock = name, threading.Lock()
