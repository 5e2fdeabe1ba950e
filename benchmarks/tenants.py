"""A light tenant's latency through the server, alone and beside another key's flood."""

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.http_client import Client, Reply, Served
from benchmarks.report import print_table, processor
from benchmarks.workloads import MODEL, RANK, SETTINGS, Job, write_adapters

KEYS = 'keys = [{key = "light", models = "*"}, {key = "flood", models = "*"}]'
PROMPT_TOKENS, OUTPUT_TOKENS, MEAN_PAUSE_SECONDS = 32, 8, 0.05
_TOKEN_IDS = range(2, 300)
_WORDS = [f"{number:03} " * 16 for number in range(256)]
_HEAD_START_SECONDS = 3


class Flood(NamedTuple):
    """Clients that each send their next request as soon as the last is answered."""

    num_clients: int
    prompt_tokens: int
    fields: dict[str, Any]
    is_refused: bool = False


FLOODS = {
    "n=2048": Flood(1, 8, {"n": 2048, "temperature": 1}),
    "n=256, streamed": Flood(1, 8, {"n": 256, "temperature": 1, "stream": True}),
    "300 streams": Flood(300, 32, {"stream": True}),
    "prompts": Flood(16, 250, {"max_tokens": 1}),
    "echo and logprobs": Flood(4, 180, {"echo": True, "logprobs": 20, "stream": True}),
    "long lists": Flood(4, 8, {"logit_bias": dict.fromkeys(range(300), 1), "bad_words": _WORDS}),
    "8 MB prompts": Flood(4, 0, {"prompt": "7" * 8_000_000}, is_refused=True),
    "8 MB of token ids": Flood(4, 0, {"prompt": [7] * 2_600_000}, is_refused=True),
    "refused, with no pause": Flood(16, 8, {"n": 9999}, is_refused=True),
}


def report(port: int, floods: Sequence[str], num_requests: int) -> None:
    """Print the light key's times. The server has `KEYS`, and `adapter0` and `adapter1`."""
    _light(port, 5)
    alone = _percentiles(_light(port, num_requests))
    rows = [["none", *(f"{ms:.1f}" for ms in alone), "", ""]]
    for name in floods:
        with _flooding(port, FLOODS[name]):
            # The flood has had the machine to itself, so this one waits for a full step.
            [first] = _light(port, 1)
            times = _percentiles(_light(port, num_requests))
        row = *(f"{ms:.1f}" for ms in times), f"{times[1] / alone[1]:.2f}"
        rows.append([name, *row, f"{1000 * (first.times[0] - first.sent):.0f}"])
    header = ["Flood", "First token, ms", "p99", "Between tokens, ms", "p99"]
    print_table([*header, "First token's p99 over alone", "After a pause, ms"], rows)


def _light(port: int, num_requests: int) -> list[Reply]:
    client, rng, replies = Client(port, key="light"), random.Random(), []
    for _ in range(num_requests):
        replies += client.replies(
            Job([rng.choices(_TOKEN_IDS, k=PROMPT_TOKENS)], [0], OUTPUT_TOKENS)
        )
        time.sleep(rng.expovariate(1 / MEAN_PAUSE_SECONDS))
    return replies


def _percentiles(replies: list[Reply]) -> list[float]:
    """The median and p99 of the time to the first token, and of that between tokens, in ms."""
    firsts = [reply.times[0] - reply.sent for reply in replies]
    gaps = [after - before for reply in replies for before, after in pairwise(reply.times)]
    cuts = (statistics.quantiles(times, n=100, method="inclusive") for times in (firsts, gaps))
    return [1000 * cut[index] for cut in cuts for index in (49, 98)]


@contextmanager
def _flooding(port: int, flood: Flood) -> Iterator[None]:
    """Flood from another process, so that its clients never hold up the one that is timed."""
    context = multiprocessing.get_context("spawn")
    has_begun = context.Event()
    process = context.Process(target=_flood, args=(port, flood, has_begun.set))
    process.start()
    try:
        has_begun.wait(60)
        time.sleep(_HEAD_START_SECONDS)
        yield
        if not process.is_alive():
            raise RuntimeError("The flood was refused.")
    finally:
        process.kill()
        process.join()


def _flood(port: int, flood: Flood, begin: Callable[[], None]) -> None:
    client = Client(port, key="flood")
    # Encoding a large body again and again would take the server's core.
    fixed = (
        None if flood.prompt_tokens else json.dumps(client.body([], 1, 64) | flood.fields).encode()
    )

    async def ask_for_ever() -> None:
        while True:
            body = client.body(random.choices(_TOKEN_IDS, k=flood.prompt_tokens), 1, 64)
            with suppress(*[RuntimeError] * flood.is_refused):
                await client.tell(client.route, fixed or body | flood.fields)

    async def run() -> None:
        await asyncio.gather(*(ask_for_ever() for _ in range(flood.num_clients)))

    begin()
    with suppress(KeyboardInterrupt):
        asyncio.run(run())


def main() -> None:
    from transformers import AutoConfig

    parser = argparse.ArgumentParser(prog="python -m benchmarks.tenants", description=__doc__)
    parser.add_argument("--floods", nargs="+", choices=FLOODS, default=list(FLOODS))
    parser.add_argument("--requests", type=int, default=200)
    args = parser.parse_args()
    print(f"{processor()}\n")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        (root / "keys.toml").write_text(KEYS)
        folders = write_adapters(AutoConfig.from_pretrained(MODEL), root, ranks=[RANK] * 2)
        settings = SETTINGS | {"api_keys_file": root / "keys.toml"}
        with closing(Served(folders, settings, root / "log")) as server:
            report(server.port, args.floods, args.requests)


if __name__ == "__main__":
    main()
