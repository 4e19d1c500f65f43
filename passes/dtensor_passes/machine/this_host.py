"""The memory of the host that this process runs on."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def memory_of_this_host() -> int:
    """In bytes. On Linux a container or a batch scheduler may allow less than there is."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"  # Version 2 names no controller.
        for folder in (own := Path(group.lstrip("/")), *own.parents):
            with contextlib.suppress(OSError, ValueError):  # It has no such file, or its limit is "max".
                limits.append(int((_GROUPS / controller / folder / name).read_text()))
    return min(limits)
