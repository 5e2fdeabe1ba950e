"""The scheduler, under random traffic and in particular cases."""

import random

import pytest

from tests.support.simulation import ADAPTERS, A, B, C, D, Simulation
from vllm_lora.prompt_lookup import PromptLookup


def random_traffic(simulation, rng):
    """Two token values make shared prefixes common. No sequence passes 24 tokens."""
    capacity = simulation.capacity
    widest = min(capacity.max_num_seqs, capacity.num_blocks // -(-23 // capacity.block_size), 5)
    tenants = rng.choice([[None], "ab", "aaaabcd"])
    for _ in range(120):
        if rng.random() < 0.4:
            simulation.add(
                rng.choice([[0] * 8, []]) + rng.choices([0, 1], k=rng.randint(1, 6)),
                max_tokens=rng.randint(1, 10),
                adapter=rng.choice([None, *ADAPTERS]),
                lora_scale=rng.choice([1.0, 1.0, 0.5]),
                cache_salt=rng.choice([None, None, "salt"]),
                priority=rng.choice([0, 0, 0, -1, 1]),
                tenant=rng.choice(tenants),
                is_streamed=True,
                global_priority=len(tenants) > 1 and rng.random() < 0.3,
                **rng.choice(
                    [{}, {}, {"n": 2}, {"n": 5}, {"beams": widest}, {"beams": min(widest, 2)}]
                ),
            )
        if simulation.live and rng.random() < 0.05:
            request = rng.choice(list(simulation.live.values())).request
            for sequence in [s for s in simulation.live.values() if s.request is request]:
                simulation.end(sequence)
        simulation.step()
    simulation.run_until(lambda: not simulation.live, 5000)
    assert simulation.finished
    assert not simulation.scheduler.running + simulation.scheduler.waiting
    assert simulation.scheduler.kv.pool.num_free == simulation.capacity.num_blocks
    return len(tenants) > 1


@pytest.mark.parametrize("seed", range(200))
def test_random_traffic_ends_with_no_leak_and_no_foreign_block(seed, monkeypatch):
    monkeypatch.setattr("vllm_lora.core.tenants._MAX_CONTENDERS", [1, 64][seed % 2])
    monkeypatch.setattr("vllm_lora.core.prompt_chunks._MIN_TOKENS", 2)
    monkeypatch.setattr("vllm_lora.core.prompt_chunks._TIMES_A_DECODE", 1)
    rng = random.Random(seed)
    block_size = rng.choice([1, 2, 4, 7])
    simulation = Simulation(
        seed,
        prefix_caching=rng.random() < 0.8,
        stream_step_seconds=[None, 0.001][seed // 2 % 2],
        block_size=block_size,
        num_blocks=-(-23 // block_size) * rng.choice([1, 2, 3, 4, 10]),
        max_num_seqs=rng.choice([1, 3, 16]),
        max_num_batched_tokens=rng.choice([1, 5, 64]),
        cheap_tokens=rng.choice([1, 3, 512]),
        max_adapters=rng.choice([None, 1, 2]),
        adapter_bytes=rng.choice([None, 4, 6]),
        prompt_lookup=rng.choice([None, PromptLookup(4, 1, 3)]),
    )
    random_traffic(simulation, rng)


@pytest.mark.parametrize("seed", range(10))
def test_a_worker_with_one_block_per_sequence_and_whole_steps(seed):
    simulation = Simulation(
        seed,
        block_size=24,
        num_blocks=3,
        max_num_seqs=3,
        max_num_batched_tokens=24,
        chunks_prefill=False,
        mixes_prefill_and_decode=False,
        shares_blocks=False,
    )
    has_tenants = random_traffic(simulation, random.Random(seed))
    assert has_tenants or simulation.scheduler.num_preemptions == 0


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "lacking",
    [
        ["shares_blocks"],
        ["chunks_prefill"],
        # With no prefix cache, so that the simulation can tell a prefill by its start.
        ["chunks_prefill", "mixes_prefill_and_decode", "prefix_caching"],
    ],
)
def test_a_paged_worker_that_lacks_features(seed, lacking):
    limits = {"num_blocks": 19, "max_num_seqs": 64} | dict.fromkeys(lacking, False)
    random_traffic(Simulation(seed, **limits), random.Random(seed))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(
    ("limits", "prompt_length"),
    [({"max_adapters": 2}, 3), ({"adapter_bytes": 4}, 3), ({"num_blocks": 10}, 35)],
    ids=["adapter count", "adapter bytes", "blocks"],
)
def test_an_endless_stream_does_not_starve_a_waiting_request(seed, limits, prompt_length):
    rng, simulation = random.Random(seed), Simulation(seed, **limits)

    def arrive():
        for _ in range(2):
            simulation.add([rng.randrange(99)] * 3, rng.randint(4, 8), rng.choice([None, A, B]))

    for _ in range(3):
        arrive()
        simulation.step()
    waiter = simulation.add([1] * prompt_length, 2, D)
    simulation.run_until(lambda: waiter in simulation.finished, 60, arrive)


def test_an_endless_stream_does_not_starve_a_search_that_needs_the_whole_batch():
    simulation = Simulation(max_num_seqs=4)
    simulation.add([1], 6)
    simulation.step()
    first = simulation.add([1, 2], 5, beams=4)
    simulation.run_until(lambda: first in simulation.finished, 12, lambda: simulation.add([0], 3))


def test_beams_keep_their_room_in_the_batch_while_their_prompt_is_chunked():
    simulation = Simulation(max_num_seqs=4, max_num_batched_tokens=8)
    first, later = simulation.add([1] * 9, 5, beams=4), simulation.add([0], 2)
    simulation.run_until(lambda: first in simulation.finished, 7)
    assert later.num_generated == 0


def test_preempted_beams_wait_until_all_of_them_fit():
    simulation = Simulation(num_blocks=9, prefix_caching=False)
    older = simulation.add([1] * 24, 9)
    simulation.add([0] * 3, 9, beams=3)
    simulation.run_until(lambda: older in simulation.finished, 9 + 1)
    assert simulation.scheduler.num_preemptions == 1


def test_a_resumed_beam_never_writes_in_a_cached_block_of_a_dropped_sibling():
    simulation = Simulation()
    first = simulation.add([1], 9, beams=2)
    first.token_ids, first.beams[1].token_ids = [1, 0, 0, 0, 0], [1, 0, 1, 1, 1]
    simulation.step()
    simulation.scheduler.kv.branch(first.beams, [(1, 0)])  # On a score from before.
    simulation.step()
    simulation.add([1, 0, 0, 0, 0], 1)
    assert simulation.step().sequences[-1].start == 4


def test_base_rows_and_companions_pass_a_request_that_waits_for_room():
    simulation = Simulation(seed=2, max_adapters=1)
    first, _, base, companion = (simulation.add([1, 2], 5, adapter) for adapter in (A, B, None, A))
    assert [s.sequence_id for s in simulation.step().sequences] == [
        sequence.sequence_id for sequence in (first, base, companion)
    ]
    late = simulation.add([1, 2], 5, A)
    simulation.run_until(lambda: not simulation.live, 50)
    assert simulation.finished[-1] is late


def test_the_newest_request_is_preempted():
    simulation = Simulation(num_blocks=3)
    sequences = [simulation.add([index] * 4, 4) for index in range(3)]
    simulation.step()
    simulation.step()
    assert simulation.scheduler.running == sequences[:1]
    simulation.run_until(lambda: not simulation.live, 50)
    assert simulation.finished == sequences


def test_the_least_recently_used_adapter_is_evicted():
    simulation = Simulation(max_adapters=2)
    for adapter in (A, B, A, C):
        simulation.add([1], 1, adapter)
        simulation.run_until(lambda: not simulation.live, 50)
    assert set(simulation.resident) == {"a", "c"}
