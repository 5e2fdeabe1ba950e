"""Send mixed traffic to a server for a long time. It stops at the first check that fails."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import torch
from transformers.utils.logging import disable_progress_bar

from tests.soak import latency, rounds
from tests.soak.resources import MAX_ADAPTER_LABELS
from tests.support import save_model

JOBS_IN_A_ROUND = 500
KILLING_SHARE = 0.2  # Of the time. It comes first, since only one long life can show a leak.


def main():
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # PEFT's products are tiny.
    disable_progress_bar()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Seed {arguments.seed}. A failure leaves the log and adapters in {folder}.", flush=True)
    model = save_model(folder / "model")
    with rounds.start(model, folder, arguments.seed) as soak:
        try:
            _run(soak, arguments.minutes * 60)
        finally:
            print(soak.summary(), flush=True)
    latency.report(model, folder)
    shutil.rmtree(folder)
    print("The soak passed.")


def _run(soak, seconds):
    """The warm-up lasts until the metrics have all the adapter labels that they may keep."""
    began, num_rounds, next_report = time.monotonic(), 0, 0
    is_warm = has_checked = False
    while time.monotonic() - began < seconds * KILLING_SHARE:
        soak.run_round(JOBS_IN_A_ROUND // 5)
        soak.kill_and_restart()
    while time.monotonic() - began < seconds or not has_checked:
        soak.run_round(JOBS_IN_A_ROUND)
        num_rounds, has_checked = num_rounds + 1, is_warm
        if not is_warm and soak.last.adapter_labels >= MAX_ADAPTER_LABELS:
            soak.end_warm_up()
            is_warm = True
        if (minutes := (time.monotonic() - began) / 60) >= next_report:
            print(f"{minutes:4.1f} min, round {num_rounds}: {soak.last}", flush=True)
            next_report = int(minutes) + 1
    assert not soak.missing(), f"too few of {soak.missing()}"


if __name__ == "__main__":
    main()
