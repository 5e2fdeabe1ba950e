"""Writing the files of a cache, such as that of compiled kernels."""

import uuid
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file, and any missing folders. Readers see all of it or none, and a write that fails
    leaves nothing to fill the disk further."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
