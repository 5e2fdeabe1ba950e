"""The distinct workload with ranks from 4 to 128, beside one rank with the same adapter bytes."""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from benchmarks.arena import Arena, start_peft
from benchmarks.contenders import Contender
from benchmarks.limit import limit_tokens_per_second
from benchmarks.results import OURS, Result, print_results
from benchmarks.rounds import TOLERANCE, largest_error, speeds_by_workload
from benchmarks.throughput import sitting_out
from benchmarks.workloads import (
    NUM_ADAPTERS,
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    UNIFORM_RANK,
    Job,
    mixed_ranks,
    write_adapters,
)

_CHECKED = 4  # PEFT loads only so many of the adapters, since it takes long over each.


def run(arena: Arena) -> bool:
    mixed = mixed_ranks()
    ranks = mixed + [UNIFORM_RANK] * NUM_ADAPTERS
    uniform, varied = f"rank {UNIFORM_RANK}", f"ranks {min(mixed)} to {max(mixed)}"

    def job(first: int) -> Job:
        adapters = list(range(first, first + NUM_ADAPTERS))
        return arena.fresh_job("distinct")._replace(adapters=adapters)

    jobs = {
        name: [job(first) for _ in range(arena.rounds)]
        for name, first in ((uniform, NUM_ADAPTERS), (varied, 0))
    }
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folders = write_adapters(arena.config, Path(scratch), ranks=ranks)
        ours = stack.enter_context(arena.start_engine(folders, max_cpu_lora_bytes=4 * 2**30))
        contenders: dict[str, Contender] = {OURS: ours}
        for peer in arena.peers:
            started = peer.start(arena, PROMPT_TOKENS + OUTPUT_TOKENS, folders[:NUM_ADAPTERS])
            contenders[peer.name] = stack.enter_context(started)
        speeds = speeds_by_workload(jobs, contenders, sitting_out, only_ours=[uniform])
        with closing(start_peft(folders[:_CHECKED], "float32")) as reference:
            checked = arena.small_job(list(range(_CHECKED)))
            errors = {
                name: largest_error(contender, reference, checked, greedy=name == OURS)
                for name, contender in contenders.items()
            }

    def result(name: str, errors: dict[str, float]) -> Result:
        limit = limit_tokens_per_second(arena.machine, arena.config, jobs[name][0], ranks)
        return Result(speeds[name], errors, limit, None, arena.describe())

    print_results({uniform: result(uniform, {}), varied: result(varied, errors)})
    share = median(speeds[varied][OURS]) / median(speeds[uniform][OURS])
    print(f"Mixed ranks keep {share:.0%} of the speed. Errors are at ranks {mixed[:_CHECKED]}.\n")
    return errors[OURS] <= TOLERANCE
