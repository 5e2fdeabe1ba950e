"""A rank's process. It never imports the user's script, so that needs no `__main__` guard."""

import os
import shutil
import socket
import sys
import threading
import time

from vllm_lora.host.imports import quick_imports

_WATCH_SECONDS = 0.5


def _end_with(parent: int, folder: str) -> None:
    """Exit once the engine's process has gone, even during start-up or an all-reduce."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _main(parent: str, folder: str, *descriptors: str) -> None:
    watcher = threading.Thread(target=_end_with, args=(int(parent), folder), daemon=True)
    watcher.start()
    with quick_imports():
        from vllm_lora.parallel.channel import Channel
        from vllm_lora.parallel.rank import serve

    messages, shards = (Channel(socket.socket(fileno=int(number))) for number in descriptors)
    for channel in messages, shards:
        os.set_inheritable(channel.fileno(), False)  # A compiler must not keep it open.
    serve(messages, shards)
    # The engine ends it. If it left at once, the others' lost connections could hide its error.
    watcher.join(10 * _WATCH_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
