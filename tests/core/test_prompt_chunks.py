"""Prompts are cut by time while a stream runs."""

import pytest

from tests.support.simulation import Simulation

LIMITS = {"num_blocks": 999, "max_num_batched_tokens": 256, "max_num_seqs": 64}


def prompt_steps(simulation, is_streamed=True, num_running=1):
    """The seconds of each step that a long prompt takes, beside requests that are decoding."""
    for first in range(num_running):
        simulation.add([first + 2] * 20, 999, is_streamed=is_streamed)
    for _ in range(60):
        simulation.step()
    long, seconds = simulation.add([1] * 600, 1), []
    while long not in simulation.finished:
        step = simulation.step()
        assert len(step.sequences) == num_running + 1
        seconds.append(simulation.seconds_of(step))
    return seconds


def test_a_step_beside_a_stream_takes_about_the_time_allowed():
    seconds = prompt_steps(Simulation(stream_step_seconds=0.06, **LIMITS))
    assert max(seconds) == pytest.approx(0.06, abs=0.0011) == seconds[-2]


@pytest.mark.parametrize(("allowed", "is_streamed"), [(None, True), (0.06, False)])
def test_steps_are_full_if_nobody_waits_for_tokens(allowed, is_streamed):
    seconds = prompt_steps(Simulation(stream_step_seconds=allowed, **LIMITS), is_streamed)
    assert seconds[:2] == [pytest.approx(0.266)] * 2


def test_a_slow_model_still_gives_prompts_most_of_the_time():
    seconds = prompt_steps(Simulation(stream_step_seconds=0.001, **LIMITS))
    assert seconds[-2] == pytest.approx(2.5 * 0.011, abs=0.0015)


def test_many_streams_cannot_keep_prompts_out():
    simulation = Simulation(stream_step_seconds=0.001, **LIMITS | {"num_blocks": 9999})
    simulation.seconds_of = lambda step: 0.01 + sum(s.stop - s.start - 1 for s in step.sequences)
    assert len(prompt_steps(simulation, num_running=30)) == 20


def test_one_stalled_step_is_forgotten():
    simulation = Simulation(stream_step_seconds=0.06, **LIMITS)
    usual, stalls = simulation.seconds_of, iter([0] * 63 + [5])
    record = simulation.scheduler.prompt_chunks.record
    simulation.scheduler.prompt_chunks.record = lambda s, _: record(s, usual(s) + next(stalls, 0))
    assert min(prompt_steps(simulation)[2:-1]) > 0.055


@pytest.mark.parametrize(
    "prompts",
    [
        [{"priority": -1}],
        [{"tenant": "other"}],
        [{}, {"tenant": "other"}],
        [{"tenant": number} for number in range(5)],
    ],
    ids=str,
)
@pytest.mark.parametrize("has_neighbour", [False, True])
def test_a_stream_is_in_every_step_whichever_prompts_come_first(prompts, has_neighbour):
    simulation = Simulation(stream_step_seconds=0.04, **LIMITS | {"max_num_batched_tokens": 512})
    stream = simulation.add([2] * 20, 999, is_streamed=True)
    if has_neighbour:
        simulation.add([3] * 20, 999, is_streamed=True, tenant="neighbour")
    for _ in range(6):
        simulation.step()
    long = [simulation.add([n + 4] * 400, 1, **fields) for n, fields in enumerate(prompts)]
    while not all(sequence in simulation.finished for sequence in long):
        step = simulation.step()
        assert stream.sequence_id in [item.sequence_id for item in step.sequences]
        assert simulation.seconds_of(step) < 0.05


def test_prompts_that_wait_for_time_take_no_row():
    """A token of each in every step would read every adapter for next to nothing."""
    simulation = Simulation(stream_step_seconds=0.04, **LIMITS)
    simulation.add([2] * 20, 999, is_streamed=True)
    for _ in range(6):
        simulation.step()
    long = [simulation.add([n + 3] * 200, 1, tenant=n) for n in range(12)]
    while not all(sequence in simulation.finished for sequence in long):
        assert len(simulation.step().sequences) <= 4


def test_a_floods_streams_do_not_cut_a_light_tenants_prompt():
    simulation = Simulation(stream_step_seconds=0.001, cheap_tokens=6, **LIMITS)
    for first in range(10):
        simulation.add([first + 2] * 20, 999, is_streamed=True, tenant="flood")
    for _ in range(20):
        simulation.step()
    light = simulation.add([1] * 100, 1, tenant="light")
    simulation.step()
    assert light in simulation.finished
