"""How the scheduler shares steps, blocks and adapter room between tenants."""

import random
from collections import Counter

import pytest

from tests.support.simulation import STEP_SECONDS, A, B, C, D, Simulation
from vllm_lora.core.tenants import HOLD_SECONDS

CHEAP, ROWS, FULL_STEP = 4, 32, 64
WHOLE_STEPS = {"chunks_prefill": False, "mixes_prefill_and_decode": False, "shares_blocks": False}


def machine(seed=0, **limits):
    sizes = {"max_num_seqs": ROWS, "max_num_batched_tokens": FULL_STEP, "num_blocks": 9999}
    return Simulation(seed, **sizes | {"cheap_tokens": CHEAP} | limits)


def tokens_by_tenant(simulation, num_steps=1):
    counts = Counter()
    for _ in range(num_steps):
        known = dict(simulation.live)
        for item in simulation.step().sequences:
            counts[known[item.sequence_id].request.tenant] += item.stop - item.start
    return counts


def steps_to_finish(simulation, sequence):
    began = simulation.now
    simulation.run_until(lambda: sequence in simulation.finished, 500)
    return round((simulation.now - began) / STEP_SECONDS)


FLOODS = {
    "samples": lambda add: add([1] * 3, 60, n=ROWS),
    "more samples than rows": lambda add: add([1] * 3, 60, n=8 * ROWS),
    "requests": lambda add: [add([number] * 3, 60) for number in range(200)],
    "long prompts": lambda add: [add([number] * 150, 1) for number in range(30)],
    "beams": lambda add: [add([number] * 3, 60, beams=ROWS) for number in range(2)],
    "urgent requests": lambda add: [add([number] * 3, 60, priority=-9) for number in range(200)],
}


def flooded(flood, **limits):
    simulation = machine(**limits)
    FLOODS[flood](lambda *given, **fields: simulation.add(*given, **fields, tenant="flood"))
    tokens_by_tenant(simulation, 6)
    return simulation


@pytest.mark.parametrize("flood", FLOODS)
def test_beside_a_flood_a_light_tenant_is_in_every_step_and_the_steps_are_short(flood):
    simulation = flooded(flood)
    assert tokens_by_tenant(simulation)["flood"] >= ROWS
    light = simulation.add([7] * 20, 8, tenant="light")
    steps = [tokens_by_tenant(simulation) for _ in range(8)]
    assert [counts["light"] for counts in steps] == [20, *[1] * 7]
    assert all(0 < counts["flood"] <= CHEAP + 1 for counts in steps)
    assert light in simulation.finished


def test_the_flood_is_held_between_a_light_tenants_requests_and_then_gets_the_whole_machine():
    simulation = flooded("samples")
    steps_to_finish(simulation, simulation.add([7], 2, tenant="light"))
    assert tokens_by_tenant(simulation)["flood"] == CHEAP + 1
    simulation.now += HOLD_SECONDS
    assert tokens_by_tenant(simulation)["flood"] == ROWS


def test_a_lone_tenant_is_never_held_back_nor_one_that_follows_another():
    simulation = machine()
    for number, tenant in enumerate("aabab"):
        first = simulation.add([number] * 4 * FULL_STEP, 2, tenant=tenant)
        assert steps_to_finish(simulation, first) == 5


def test_tenants_that_are_all_behind_share_full_steps_equally():
    simulation = machine()
    for tenant, n in ("a", ROWS), ("b", 4 * ROWS), ("c", 2 * ROWS):
        simulation.add([1], 99, n=n, tenant=tenant)
    tokens_by_tenant(simulation, 6)
    simulation.now += HOLD_SECONDS
    counts = tokens_by_tenant(simulation, 30)
    assert counts.total() == 30 * ROWS and min(counts.values()) >= 9 * ROWS


def test_many_light_tenants_leave_a_busy_one_unhindered():
    simulation = machine()
    for tenant, n in enumerate([1] * 8 + [2, 3, 12]):
        simulation.add([1], 99, n=n, tenant=tenant)
    tokens_by_tenant(simulation, 3)
    assert tokens_by_tenant(simulation, 20)[10] == 20 * 12


def test_a_tenant_that_is_held_back_slows_evenly_and_still_starts_new_requests():
    simulation = machine()
    streams = [simulation.add([number], 99, tenant="busy") for number in range(15)]
    simulation.add([7], 99, tenant="light")
    tokens_by_tenant(simulation, 12)
    before = [stream.num_generated for stream in streams]
    tokens_by_tenant(simulation, 12)
    assert {s.num_generated - count for s, count in zip(streams, before, strict=True)} == {4}
    assert steps_to_finish(simulation, simulation.add([8] * 10, 1, tenant="busy")) <= 6


def test_priority_counts_between_tenants_only_if_it_is_global():
    simulation = machine(max_num_seqs=1)
    first = simulation.add([1], 2, tenant="a")
    own = simulation.add([2], 2, tenant="b", priority=-5)
    allowed = simulation.add([3], 2, tenant="c", priority=-1, global_priority=True)
    simulation.run_until(lambda: not simulation.live, 9)
    assert simulation.finished == [allowed, first, own]


def test_a_global_priority_is_not_held_back():
    simulation = machine()
    simulation.add([1], 99, n=20, tenant="urgent", priority=-1, global_priority=True)
    simulation.add([7], 99, tenant="light")
    tokens_by_tenant(simulation, 20)
    assert tokens_by_tenant(simulation) == {"urgent": 20, "light": 1}


def test_a_flood_that_holds_every_block_makes_way():
    simulation = flooded("requests", num_blocks=24)
    assert simulation.scheduler.kv.pool.num_free < 5
    assert steps_to_finish(simulation, simulation.add([7] * 20, 8, tenant="light")) == 9


def test_a_flood_that_holds_every_adapter_slot_makes_way():
    simulation = machine(max_adapters=3)
    for adapter in [A, B, C] * 20:
        simulation.add([1], 60, adapter, tenant="flood")
    tokens_by_tenant(simulation, 12)
    assert steps_to_finish(simulation, simulation.add([7], 8, D, tenant="light")) <= 14


@pytest.mark.parametrize(("longest_prefill", "expected"), [(None, range(6, 8)), (3, range(20, 40))])
def test_a_worker_with_whole_steps_frees_a_slot_if_it_can_compute_it_again(
    longest_prefill, expected
):
    limits = {"block_size": 32, "num_blocks": 4, "max_num_seqs": 4, "max_num_batched_tokens": 128}
    simulation = machine(**limits, **WHOLE_STEPS, max_prefill_tokens=longest_prefill)
    simulation.add([1] * 3, 25, n=40, tenant="flood")
    tokens_by_tenant(simulation, 3)
    assert steps_to_finish(simulation, simulation.add([7], 5, tenant="light")) in expected


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(
    ("limits", "prompt_length"),
    [({}, 200), ({"max_adapters": 2}, 3), ({"adapter_bytes": 4}, 3), ({"num_blocks": 10}, 35)],
    ids=["tokens", "adapter count", "adapter bytes", "blocks"],
)
def test_an_endless_stream_of_light_tenants_starves_nobody(seed, limits, prompt_length):
    rng, simulation = random.Random(seed), machine(seed, **limits)

    def arrive():
        adapter, tenant = rng.choice([None, A, B]), rng.randrange(12)
        simulation.add([rng.randrange(99)] * 3, rng.randint(4, 8), adapter, tenant=tenant)

    for _ in range(9):
        arrive()
        simulation.step()
    heavy = [simulation.add([n] * prompt_length, 2, D, tenant="heavy") for n in range(2)]
    simulation.run_until(lambda: set(heavy) <= set(simulation.finished), 150, arrive)


def test_idle_tenants_are_forgotten():
    simulation = machine()
    for tenant in range(100):
        simulation.add([1] * 30, 1, tenant=tenant)
        simulation.step()
    assert len(simulation.scheduler._tenants.queues) <= HOLD_SECONDS / STEP_SECONDS + 1


@pytest.mark.parametrize("beams", [0, 2])
def test_with_whole_steps_an_endless_stream_of_prompts_freezes_nobody(beams):
    limits = {"block_size": 32, "num_blocks": 8, "max_num_seqs": 8, "max_num_batched_tokens": 256}
    simulation = machine(**limits, **WHOLE_STEPS)
    light = simulation.add([7], 8, beams=beams, tenant="light")
    simulation.run_until(
        lambda: light in simulation.finished,
        (3 if beams else 2) * 8,
        lambda: simulation.add([1] * 3, 1, tenant="flood"),
    )


@pytest.mark.parametrize(
    ("limits", "prompt_length"),
    [({"max_adapters": 1}, 3), ({"num_blocks": 14}, 25)],
    ids=["adapter room", "blocks"],
)
def test_a_wait_for_room_ends_with_the_running_sequences_not_the_floods_backlog(
    limits, prompt_length
):
    simulation = machine(**limits | {"max_num_seqs": 64})
    for number in range(600):
        simulation.add([1] * prompt_length, 3 if number % 20 else 30, A, tenant="flood")
    tokens_by_tenant(simulation, 6)
    light = simulation.add([7] * 33, 8, B, tenant="light")
    assert steps_to_finish(simulation, light) < 2 * 30  # The backlog takes over 400.


def test_with_far_more_busy_tenants_than_rows_few_are_planned_and_each_gets_its_turns():
    simulation = machine()
    for tenant in [*range(400)] * 4:
        simulation.add([1], 4, tenant=tenant)
    assert tokens_by_tenant(simulation, 2).total() == 2 * ROWS
    assert len(simulation.scheduler._tenants.plan()) <= ROWS + 64
    counts = tokens_by_tenant(simulation, 110)
    assert counts.total() == 110 * ROWS and len(counts) == 400 and min(counts.values()) >= 4
    simulation.run_until(lambda: not simulation.live, 100)
