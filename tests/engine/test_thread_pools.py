import asyncio
import random
import threading
import time
from collections import Counter

import pytest

from tests.support.brakes import SECONDS, wait_until
from vllm_lora.engine.thread_pools import FairThreads, SharedWork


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


def test_a_tenant_that_fills_the_threads_leaves_the_spare_ones_to_others():
    pool, release, begun = FairThreads(2, 1, "test"), threading.Event(), []
    floods = [
        pool.submit("flood", lambda: begun.append(0) or release.wait(SECONDS)) for _ in range(9)
    ]
    for tenant in "ab":
        assert pool.submit(tenant, lambda: 1).result(SECONDS) == 1
    wait_until(lambda: len(begun) == 2)
    assert [job.cancel() for job in floods[:7]] == [False] * 2 + [True] * 5
    release.set()
    assert floods[-1].result(SECONDS) and floods[-2].result(SECONDS) and len(begun) == 4
    with pytest.raises(ZeroDivisionError):
        pool.submit("flood", lambda: 1 / 0).result(SECONDS)
