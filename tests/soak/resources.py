"""What an idle server holds, and how far that may grow once it is warm."""

import signal
import time
from typing import NamedTuple

import psutil

from tests.support.brakes import wait_until

MIB = 2**20
# Python's table of interned strings doubles once, by 3.7 MiB, after some 60,000 new path names.
MAX_NEW_BYTES = 8 * MIB
MAX_NEW_OBJECTS = 10_000  # Far sharper than bytes: a full run has several times as many jobs.
TRIM_SECONDS = 6  # As documented, the server returns freed memory every five.
MAX_NEW_THREADS = 8  # Pools start their threads on demand, and a warm-up may not need them all.
MAX_ADAPTER_LABELS = 514  # As documented: 512 names, one for the others and one for the base.


class Reading(NamedTuple):
    resident_bytes: int
    objects: int
    threads: int
    handles: int
    series: int  # In /metrics, apart from those of single adapters.
    adapter_labels: int

    def __str__(self):
        return (
            f"{self.resident_bytes / MIB:.1f} MiB resident, {self.objects} objects, "
            f"{self.threads} threads, {self.handles} handles, {self.series} series, "
            f"{self.adapter_labels} adapter labels"
        )


def read(server, count_file):
    """Call it when every client has closed its connection."""
    process = psutil.Process(server.process.pid)
    labels = [sample.labels.get("lora_name") for sample in server.samples()]
    wait_until(lambda: _has_no_clients(process))
    memory = process.memory_info()
    # Without the libraries' pages, which the system may drop, and so hide a leak.
    own_bytes = memory.rss - getattr(memory, "shared", 0)
    count_file.write_text("")
    process.send_signal(signal.SIGUSR2)
    objects = int(wait_until(count_file.read_text))
    wait_until(lambda: str(count_file) not in [file.path for file in process.open_files()])
    held = own_bytes, objects, process.num_threads(), _lasting_handles(process)
    return Reading(*held, labels.count(None), len(set(labels) - {None}))


def read_after_a_trim(server, count_file):
    time.sleep(TRIM_SECONDS)
    return read(server, count_file)


def has_grown(warm, now):
    return now.resident_bytes > warm.resident_bytes + MAX_NEW_BYTES


def check_flat(warm, now):
    both = f"\nwarm: {warm}\nnow:  {now}"
    assert not has_grown(warm, now), f"memory grew{both}"
    assert now.objects <= warm.objects + MAX_NEW_OBJECTS, f"objects grew{both}"
    assert now.threads <= warm.threads + MAX_NEW_THREADS, f"threads grew{both}"
    assert now.handles <= warm.handles, f"handles grew{both}"
    assert now.series <= warm.series, f"metrics grew{both}"
    assert now.adapter_labels <= MAX_ADAPTER_LABELS, f"adapter labels grew{both}"


def _has_no_clients(process):
    return all(one.status == psutil.CONN_LISTEN for one in process.net_connections("tcp"))


def _lasting_handles(process):
    """Even an idle server opens files for a moment, to follow its keys and `--lora-dir`."""
    counts = []
    for _ in range(5):
        counts.append(process.num_fds())
        time.sleep(0.05)
    return min(counts)
