"""Folders of `--lora-dir` that are overwritten in place, and asked for when half written."""

import json
import shutil
import threading
import time

from tests.soak.names import SETTLING_SECONDS, Name
from tests.soak.versions import CONFIG, WEIGHTS
from vllm_lora.entrypoints.server.names.folders import STILL_SECONDS


class Upload:
    """A folder that only the holder of its lock asks for, so that it knows what is served."""

    def __init__(self, lora_dir, text, version):
        self.name, self.lock, self._folder = Name(text, version), threading.Lock(), lora_dir / text
        self._folder.mkdir(parents=True)
        self.finish(version)

    def wait_until_settled(self):
        time.sleep(max(self._finished_at + SETTLING_SECONDS - time.monotonic(), 0))

    def begin(self, rng, version, is_broken=False):
        """Write part of a version. Returns until when the last good one must be served."""
        began, weights = time.monotonic(), (version.folder / WEIGHTS).read_bytes()
        kind = rng.choice(["truncated", "preallocated", *([] if is_broken else ["config"])])
        if kind == "config":  # With the old weights it passes every check, so only time tells.
            config = json.loads((self._folder / CONFIG).read_text())
            (self._folder / CONFIG).write_text(json.dumps(config | {"lora_alpha": 99}))
            return began + STILL_SECONDS - 0.1
        shutil.copy(version.folder / CONFIG, self._folder)
        part = weights[: rng.randrange(len(weights) - 64)]
        (self._folder / WEIGHTS).write_bytes(
            part if kind == "truncated" else part.ljust(len(weights), b"\0")
        )
        return float("inf")

    def finish(self, version):
        for file in CONFIG, WEIGHTS:
            shutil.copy(version.folder / file, self._folder)
        self.name, self._finished_at = Name(self.name.text, version), time.monotonic()
