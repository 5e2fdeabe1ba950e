"""The cgroups that limit this process, as a container's do."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """The folder of each of this process's cgroups and their parents, and whether it is of v1."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own, mount = Path(group.lstrip("/")), controller if controllers else ""
            for level in (own, *own.parents):
                yield root / "sys/fs/cgroup" / mount / level, bool(controllers)


def read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
