"""How much memory this process may still take."""

from __future__ import annotations

import contextlib
from pathlib import Path


def free_bytes() -> int | None:
    """Return what Linux can give without swapping, within a container's limit, or else None."""
    try:
        free = bytes_in("/proc/meminfo", "MemAvailable")
    except OSError:
        return None
    group = Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError, ValueError):  # there is no limit
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]))
    return free


def bytes_in(file: str, key: str) -> int:
    """Read a line such as `VmSize: 12 kB` from a file of /proc."""
    return 1024 * int(Path(file).read_text().partition(f"{key}:")[2].split()[0])
