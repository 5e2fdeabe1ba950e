"""The distinct workload with ranks from 4 to 128, beside one rank with the same adapter bytes."""

import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.arena import Arena, start_peft
from benchmarks.limit import limit_tokens_per_second
from benchmarks.report import print_table
from benchmarks.rounds import TOLERANCE, largest_error, speeds_by_workload
from benchmarks.workloads import NUM_ADAPTERS, UNIFORM_RANK, Job, mixed_ranks, write_adapters

_CHECKED = 4  # PEFT loads only so many of the adapters, since it takes long over each.


def run(arena: Arena) -> bool:
    mixed = mixed_ranks()
    ranks = mixed + [UNIFORM_RANK] * NUM_ADAPTERS
    uniform, varied = f"{UNIFORM_RANK}", f"{min(mixed)} to {max(mixed)}"

    def job(first: int) -> Job:
        adapters = list(range(first, first + NUM_ADAPTERS))
        return arena.fresh_job("distinct")._replace(adapters=adapters)

    jobs = {
        name: [job(first) for _ in range(arena.rounds)]
        for name, first in ((uniform, NUM_ADAPTERS), (varied, 0))
    }
    with tempfile.TemporaryDirectory() as scratch:
        folders = write_adapters(arena.config, Path(scratch), ranks=ranks)
        with arena.start_engine(folders, max_cpu_lora_bytes=4 * 2**30) as ours:
            found = speeds_by_workload(jobs, {"mixed-rank": ours}, lambda *_: ())
            with closing(start_peft(folders[:_CHECKED], "float32")) as reference:
                error = largest_error(ours, reference, arena.small_job(list(range(_CHECKED))))

    speeds = {name: median(found[name]["mixed-rank"]) for name in jobs}
    rows = []
    for name, speed in speeds.items():
        limit = limit_tokens_per_second(arena.machine, arena.config, jobs[name][0], ranks)
        share = speed / speeds[uniform]
        rows.append([name, f"{speed:.0f}", f"{share:.0%}", f"{limit:.0f}", f"{speed / limit:.0%}"])
    print(f"{arena.describe()}\n")
    print_table(["Ranks", "Tokens/s", "Of uniform", "Limit", "Of limit"], rows)
    print(f"Largest error, at ranks {mixed[:_CHECKED]}: {error:.4f}\n")
    return error <= TOLERANCE
