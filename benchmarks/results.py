"""What a throughput workload found, and the tables that show it."""

from statistics import median
from typing import NamedTuple

from benchmarks.report import print_table

OURS, LLAMA_CPP = "vllm-lora", "llama.cpp f16"


class Result(NamedTuple):
    speeds: dict[str, list[float]]  # Each contender's output tokens per second, by round.
    errors: dict[str, float]  # Each one's largest in a log-probability, from PEFT in float32.
    limit: float
    share_of_base: float | None  # Of our own speed, if base was timed in the same rounds.
    setting: str  # The machine and the versions.

    def medians(self) -> dict[str, float]:
        return {name: median(rounds) for name, rounds in self.speeds.items()}

    def over_best_peer(self) -> float | None:
        peers = self.medians()
        ours = peers.pop(OURS)
        return ours / max(peers.values()) if peers else None

    def sat_out(self, name: str) -> bool:
        return len(self.speeds[name]) < len(self.speeds[OURS])


def contender_names(results: dict[str, Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results.values() for name in result.speeds))


def print_results(results: dict[str, Result]) -> None:
    names = contender_names(results)
    for setting in dict.fromkeys(result.setting for result in results.values()):
        print(f"{', '.join(w for w in results if results[w].setting == setting)}: {setting}\n")
    ratios = ["Over best peer", f"Over {LLAMA_CPP}", "Of our base", "Limit", "Of limit"]
    print_table(
        ["Output tokens/s", *names, *ratios],
        [[workload, *_cells(result, names)] for workload, result in results.items()],
    )
    if any(result.sat_out(name) for result in results.values() for name in result.speeds):
        print("† One round only, in which another peer clearly beat it.\n")
    print_table(
        ["Largest error", *names],
        [[w, *(_cell(results[w].errors.get(name), "{:.4f}") for name in names)] for w in results],
    )


def figure(speed: float) -> str:
    return f"{speed:.1f}" if speed < 20 else f"{speed:.0f}"


def _cells(result: Result, names: list[str]) -> list[str]:
    speeds = result.medians()
    return [
        *(figure(speeds[n]) + "†" * result.sat_out(n) if n in speeds else "" for n in names),
        _cell(result.over_best_peer(), "{:.2f}x"),
        f"{speeds[OURS] / speeds[LLAMA_CPP]:.2f}x" if LLAMA_CPP in speeds else "",
        _cell(result.share_of_base, "{:.0%}"),
        figure(result.limit),
        f"{speeds[OURS] / result.limit:.0%}",
    ]


def _cell(value: float | None, template: str) -> str:
    return "" if value is None else template.format(value)
