"""How one request's time and memory grow with its prompt, beside what attention requires."""

from contextlib import ExitStack
from statistics import median

from benchmarks.arena import Arena
from benchmarks.limit import cache_bytes, limit_tokens_per_second
from benchmarks.report import print_table
from benchmarks.workloads import OUTPUT_TOKENS, Job, long_job, warm_up_job

LENGTHS = 1024, 2048, 4096


def run(arena: Arena) -> bool:
    def job(length: int) -> Job:
        return long_job(arena.config.vocab_size, arena.rng, requests=1, prompt_tokens=length)

    times: dict[int, list[float]] = {length: [] for length in LENGTHS}
    peaks: dict[int, int] = {}
    with ExitStack() as stack:
        # A process for each length, so that none inherits another's memory.
        engines = {length: stack.enter_context(arena.start_engine()) for length in LENGTHS}
        for length, engine in engines.items():
            engine.call("generate", warm_up_job(job(length)))
            engine.forget_peak()
        for _ in range(arena.rounds):
            for length, engine in engines.items():
                times[length].append(engine.call("generate", job(length))[1])
                # Later rounds would add the blocks that the prefix cache keeps.
                peaks.setdefault(length, engine.peak_resident_bytes)

    limits = {
        length: OUTPUT_TOKENS / limit_tokens_per_second(arena.machine, arena.config, job(length))
        for length in LENGTHS
    }
    first = LENGTHS[0]
    rows = [
        [
            f"{length:,}",
            f"{median(times[length]):.2f}",
            f"{median(times[length]) / median(times[first]):.2f}x",
            f"{limits[length]:.2f}",
            f"{limits[length] / limits[first]:.2f}x",
            f"{peaks[length] / 1e6:.0f}",
            f"{(peaks[length] - peaks[first]) / 1e6:.0f}",
            f"{cache_bytes(arena.config, length - first) / 1e6:.0f}",
        ]
        for length in LENGTHS
    ]
    print(f"{arena.describe()}\n")
    time_columns = ["Seconds", "Growth", "Seconds at the limit", "Its growth"]
    print_table(["Prompt tokens", *time_columns, "Peak, MB", "Added, MB", "Added KV, MB"], rows)
    return True
