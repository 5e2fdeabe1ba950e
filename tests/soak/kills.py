"""Names that are being loaded, replaced and unloaded when the server is killed."""

import http.client
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from tests.soak.names import GONE


@contextmanager
def changing(server, names, versions, rng):
    """Change each name without a pause. The block must kill the server."""

    def change(name, rng):
        with suppress(ConnectionError, http.client.HTTPException):
            while True:
                if name.meaning != GONE and rng.random() < 0.3:
                    name.remove(server)
                else:
                    name.set(server, versions.write(rng))

    with ThreadPoolExecutor(len(names)) as clients:
        jobs = [clients.submit(change, name, random.Random(rng.random())) for name in names]
        time.sleep(rng.uniform(0.05, 0.6))
        yield
    for job in jobs:
        job.result()
