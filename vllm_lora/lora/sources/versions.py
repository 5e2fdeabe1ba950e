"""The version that each Hub id and remote address stands for, until `load_inplace`."""

import threading
from collections import OrderedDict

from vllm_lora.lora.peft_format.files import AdapterFiles
from vllm_lora.storage.download_cache import short_digest

_MAX_PATHS = 2**16  # One that is forgotten takes the latest version.


class DownloadedVersions:
    """A thread-safe LRU map from a path to its downloaded files, which may since have gone."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: OrderedDict[str, AdapterFiles] = OrderedDict()  # By digest: paths can be long.

    def get(self, path: str) -> AdapterFiles | None:
        key = short_digest(path)
        with self._lock:
            if key in self._files:
                self._files.move_to_end(key)
            return self._files.get(key)

    def record(self, path: str, files: AdapterFiles, replaces: bool) -> AdapterFiles:
        """Give a path its version, unless it has one that is to stay. Returns the one it has."""
        key = short_digest(path)
        with self._lock:
            if replaces or key not in self._files:
                self._files[key] = files
            self._files.move_to_end(key)
            if len(self._files) > _MAX_PATHS:
                self._files.popitem(last=False)
            return self._files[key]
