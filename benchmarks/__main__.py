"""Time each workload with the contenders interleaved, check accuracy, and print Markdown."""

import argparse
import io
import json
import os
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.chart import draw
from benchmarks.results import OURS, Result, print_results
from benchmarks.rounds import TOLERANCE

ONE_TABLE = "base", "identical", "distinct", "single", "long", "beams"
# Modules with a `run`, which takes the arena and prints its own tables.
OWN_TABLES = (
    *("features", "families", "mid-size", "mixed-rank", "lengths", "scaling"),
    *("many", "serve", "start", "scheduler"),
)


def main() -> int:
    # Imported here because each contender's process imports this module again.
    from benchmarks.arena import Arena
    from benchmarks.peers.lineup import PEERS, default_peers, installed
    from benchmarks.throughput import GROUPS, compare

    everything = [*ONE_TABLE, *OWN_TABLES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    option = parser.add_argument
    option("--workloads", nargs="*", choices=everything, default=everything)
    option("--rounds", type=int, default=3)
    option("--peers", nargs="*", choices=PEERS, default=default_peers(), help="(%(default)s)")
    option("--results", type=Path, help="A JSON file to keep results in. Other workloads' stay.")
    option("--chart", type=Path, help="An SVG file to draw the throughput in.")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    saved = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    peers, failed = [PEERS[key] for key in installed(args.peers)], []

    def record(workload: str, found: dict[str, Any], accurate: bool) -> None:
        saved[workload] = found | {"accurate": accurate}
        failed.extend([] if accurate else [workload])
        if args.results:
            args.results.write_text(json.dumps(saved, indent=1) + "\n")

    if peers:
        print(f"Peers: {'; '.join(dict.fromkeys(peer.version() for peer in peers))}\n")
    with Arena(args.rounds, peers) as arena:
        for group in GROUPS:
            if chosen := [workload for workload in group if workload in args.workloads]:
                for workload, result in compare(arena, chosen).items():
                    record(workload, {"result": result._asdict()}, result.errors[OURS] <= TOLERANCE)
        results = {w: Result(**saved[w]["result"]) for w in ONE_TABLE if w in saved}
        if results:
            print_results(results)
            if args.chart:
                args.chart.write_text(draw(results))
        for workload in OWN_TABLES:
            if workload in args.workloads:
                print(f"## {workload}\n")
                run = import_module(f"benchmarks.{workload.replace('-', '_')}").run
                with redirect_stdout(_Echo()) as report:
                    accurate = run(arena)
                record(workload, {"report": report.getvalue()}, accurate)
    if failed:
        print(f"FAILED the accuracy check: {', '.join(failed)}")
    return int(bool(failed))


class _Echo(io.StringIO):
    """Keeps what is printed, and still shows it."""

    def write(self, text: str) -> int:
        print(text, end="", file=sys.__stdout__, flush=True)
        return super().write(text)


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    sys.exit(main())
