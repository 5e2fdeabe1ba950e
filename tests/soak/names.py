"""What each of the server's names may mean at a moment, and the calls that change it."""

import threading
from contextlib import contextmanager

GONE = "gone"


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
        self._link = link

    def set(self, server, version):
        hidden = self._link.with_name(f".{self.text}")
        hidden.symlink_to(version.folder)
        with self._becoming(version):
            hidden.replace(self._link)

    def remove(self, server):
        with self._becoming(GONE):
            self._link.unlink()


class Slot:
    """Holds one name after another. Whoever changes it holds the lock."""

    def __init__(self, name):
        self.name, self.lock = name, threading.Lock()
