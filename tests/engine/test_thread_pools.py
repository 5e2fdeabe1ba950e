import asyncio
import random
import threading
import time
from collections import Counter

import pytest

from tests.support.brakes import SECONDS
from vllm_lora.engine.thread_pools import SharedWork


@pytest.mark.parametrize("seed", range(4))
def test_a_key_runs_alone_and_no_result_is_older_than_its_call(seed):
    rng, shared = random.Random(seed), SharedWork(3, "test")
    versions, busy, runs = Counter(), {key: threading.Lock() for key in "abcd"}, []

    def work(key):
        assert busy[key].acquire(blocking=False)
        runs.append(seen := versions[key])
        time.sleep(0.002)
        busy[key].release()
        if seen % 5 == 0:
            raise KeyError(key, seen)
        return key, seen

    async def call(key):
        versions[key] += 1
        version = versions[key]
        try:
            answer = await shared.run(key, lambda: work(key))
        except KeyError as error:
            answer = error.args
        assert answer[0] == key and answer[1] >= version

    async def run():
        tasks = []
        for _ in range(200):
            tasks.append(asyncio.create_task(call(rng.choice("abcd"))))
            if rng.random() < 0.2:
                await asyncio.sleep(0.001)
                tasks.pop(rng.randrange(len(tasks))).cancel()
        await asyncio.wait_for(asyncio.gather(*tasks), SECONDS)

    asyncio.run(run())
    assert 4 <= len(runs) < 200


def test_retries_of_a_stuck_key_take_one_thread_and_are_skipped_once_given_up():
    shared, release, runs = SharedWork(2, "test"), threading.Event(), []

    def stuck():
        runs.append(None)
        release.wait(SECONDS)

    async def run():
        for _ in range(5):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(shared.run("stuck", stuck), 0.02)
        assert await asyncio.wait_for(shared.run("other", lambda: 1), 30) == 1
        release.set()
        await shared.run("stuck", lambda: None)

    asyncio.run(run())
    assert len(runs) == 1
