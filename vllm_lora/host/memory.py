"""How much host memory this process can still take, and giving back what it has freed."""

import ctypes
import resource
import sys
from pathlib import Path

import psutil

from vllm_lora.host.cgroups import cgroup_folders, read

# For each cgroup version: the limit, the use, and the reclaimable part of the use.
_CGROUP_V2 = "memory.max", "memory.current", "inactive_file"
_CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


def available_host_bytes(root: Path = Path("/")) -> int:
    """The machine's free memory, or less under a `ulimit` or a limit of this process's cgroups."""
    room, used = [psutil.virtual_memory().available], psutil.Process().memory_info()
    for kind, field in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room.append(cap - getattr(used, field, 0))
    for folder, is_v1 in cgroup_folders("memory", root):
        limit_file, use_file, reclaimable_key = _CGROUP_V1 if is_v1 else _CGROUP_V2
        if (limit := read(folder / limit_file)).isdecimal():
            stats = dict(row.split()[:2] for row in read(folder / "memory.stat").splitlines())
            use = int(read(folder / use_file) or 0) - int(stats.get(reclaimable_key, 0))
            room.append(int(limit) - use)
    return max(min(room), 0)


def return_freed_memory() -> None:
    """Hand freed memory back to the system. glibc keeps any that lies between live blocks."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
