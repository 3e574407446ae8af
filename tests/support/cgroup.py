"""A cgroup with a memory limit, made below this process's own."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Self

from support.daemon import wait_until


class MemoryLimit:
    """Give `launcher` to a daemon. Raises OSError where this user may make no such cgroup."""

    def __init__(self, limit: int) -> None:
        lines = Path("/proc/self/cgroup").read_text().split()
        own = dict(line.split(":", 2)[1:] for line in lines)
        v1 = "memory" in own
        parent = "memory" + own["memory"] if v1 else "." + own.get("", "/")
        group = self._group = Path("/sys/fs/cgroup", parent, f"opd-test-{os.getpid()}")
        self._events = group / ("memory.oom_control" if v1 else "memory.events")
        self.launcher = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]
        group.mkdir()
        try:
            (group / ("memory.limit_in_bytes" if v1 else "memory.max")).write_text(str(limit))
        except OSError:
            group.rmdir()
            raise
        with suppress(OSError):
            (group / ("memory.swappiness" if v1 else "memory.swap.max")).write_text("0")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        wait_until(lambda: not (self._group / "cgroup.procs").read_text())
        self._group.rmdir()

    def kills(self) -> int:
        """How many processes the kernel has killed for lack of memory."""
        (count,) = re.findall(r"^oom_kill (\d+)", self._events.read_text(), re.M)
        return int(count)
