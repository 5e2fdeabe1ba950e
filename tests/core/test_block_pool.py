"""The pool against a plain model of it, under random operations."""

import random
from collections import Counter

import pytest

from vllm_lora.core.block_pool import BlockPool


@pytest.mark.parametrize("seed", range(20))
def test_no_block_is_lost_or_found_with_other_content(seed):
    rng, pool = random.Random(seed), BlockPool(8)
    holds, content, num_hits = [], {}, 0
    for _ in range(500):
        action, key = rng.random(), bytes([rng.randrange(10)])
        if action < 0.3 and pool.num_free:
            block = pool.allocate()
            assert block not in holds
            holds.append(block)
            content[block] = key
            if rng.random() < 0.7:
                pool.publish(block, key)
        elif action < 0.5 and (block := pool.find(key)) is not None:
            assert content[block] == key
            pool.hold(block)
            holds.append(block)
            num_hits += 1
        elif action < 0.99 and holds:
            pool.release(holds.pop(rng.randrange(len(holds))))
        elif action >= 0.99:
            pool.forget_keys()
            assert pool.find(key) is None
        pool.audit(Counter(holds))
        assert pool.num_free == 8 - len(set(holds))
    assert num_hits


def test_empty_blocks_go_first_and_then_the_oldest_cached():
    pool = BlockPool(3)
    old, new, empty = (pool.allocate() for _ in range(3))
    pool.publish(old, b"old")
    pool.publish(new, b"new")
    for block in (old, new, empty):
        pool.release(block)
    assert [pool.allocate(), pool.allocate()] == [empty, old]
    assert (pool.find(b"old"), pool.find(b"new")) == (None, new)
