"""What keeps the benchmark's figures fair. Nothing here is timed, and no peer is needed."""

from types import SimpleNamespace

import pytest

from benchmarks.limit import Machine, decode_bytes, limit_tokens_per_second
from benchmarks.results import LLAMA_CPP, OURS, Result, print_results
from benchmarks.rounds import TOLERANCE, largest_error, speeds_by_workload
from benchmarks.throughput import sitting_out
from benchmarks.workloads import NUM_ADAPTERS, UNIFORM_RANK, Job, mixed_ranks, warm_up_job
from tests.support import run_python

# Values: 120 in the layer, 40 in the head, 58 in each rank, and 4 in a token's keys and values.
# Attending to a token takes 8 multiply-adds.
CONFIG = SimpleNamespace(
    hidden_size=4,
    intermediate_size=6,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=2,
    num_hidden_layers=1,
    vocab_size=10,
)


def test_the_limit_follows_lengths_and_ranks():
    job, ranks = Job([[0] * 4, [0] * 2], [1, None], output_tokens=2), [7, 3]
    prefill = 2 * (4 * (120 + 3 * 58) + 2 * 120 + 8 * (4 * 4 + 2 * 2) / 2 + 2 * 40)
    step = 2 * (2 * (120 + 40) + 3 * 58 + 8 * (5 + 3))
    step_bytes = 2 * (120 + 40 + 3 * 58 + 4 * (5 + 3))
    for bandwidth, seconds in ((1e9, (prefill + step) / 100), (1, prefill / 100 + step_bytes)):
        limit = limit_tokens_per_second(Machine(100, bandwidth), CONFIG, job, ranks)
        assert limit == pytest.approx(4 / seconds)


def test_a_shared_adapter_is_read_once():
    assert decode_bytes(CONFIG, [0, 0, None], context=0) == 2 * (120 + 40 + 16 * 58)


def test_mixed_ranks_hold_the_bytes_of_the_uniform_batch():
    ranks, adapters = mixed_ranks(), list(range(NUM_ADAPTERS))
    assert (min(ranks), max(ranks)) == (4, 128)
    uniform = decode_bytes(CONFIG, adapters, 0, [UNIFORM_RANK] * NUM_ADAPTERS)
    assert decode_bytes(CONFIG, adapters, 0, ranks) == uniform


def test_a_warm_up_shares_no_prefix_with_the_job_that_is_timed():
    job = Job([list(range(128))], [0], 64)
    assert warm_up_job(job).prompts[0][0] != job.prompts[0][0]


@pytest.mark.parametrize(
    ("same_token", "likeliest", "is_accurate"),
    [(-1, -1, True), (-1.1, -1, False), (-1, -0.9, False)],
)
def test_the_accuracy_check_fails_a_wrong_score_or_token(same_token, likeliest, is_accurate):
    ours = SimpleNamespace(call=lambda *_: ([([5, 6], [-2, -1])], 0))
    peft = SimpleNamespace(call=lambda *_: (([-2, same_token], [-2, likeliest]), 0))
    assert (largest_error(ours, peft, Job([[0]], [0], 2)) <= TOLERANCE) == is_accurate


def steady(speed):
    def call(_, job):
        return [[0] * job.output_tokens], job.output_tokens / speed

    return SimpleNamespace(call=call)


@pytest.mark.parametrize("our_speed", [1, 1000])
def test_only_a_peer_that_another_peer_clearly_beats_sits_out(our_speed):
    speeds = {OURS: our_speed, LLAMA_CPP: 10, "best": 100, "close": 76, "slow": 74}
    jobs = dict.fromkeys(["base", "distinct"], [Job([[0]], [None], 8)] * 3)
    found = speeds_by_workload(jobs, {n: steady(s) for n, s in speeds.items()}, sitting_out)
    rounds = {workload: [len(found[workload][name]) for name in speeds] for workload in jobs}
    assert rounds == {"base": [3, 3, 3, 3, 1], "distinct": [3, 1, 3, 3, 1]}


def test_the_table_shows_medians_and_marks_who_sat_out(capsys):
    speeds = {OURS: [90, 400, 100], LLAMA_CPP: [25], "other": [50, 40, 60]}
    print_results({"distinct": Result(speeds, {OURS: 0.001}, 200, 0.8, "A machine")})
    assert "| 100 | 25† | 50 | 2.00x | 4.00x | 80% | 200 | 50% |" in capsys.readouterr().out


@pytest.mark.slow
def test_every_benchmark_still_imports():
    program = (
        "import benchmarks, importlib, pkgutil\n"
        "for module in pkgutil.iter_modules(benchmarks.__path__):\n"
        "    importlib.import_module(f'benchmarks.{module.name}')\n"
        "benchmarks.__main__.main()"
    )
    assert "--workloads" in run_python("-c", program, "--help")
