"""What the operating system knows: a server's CPU time and memory, and the time that the host took away."""

import asyncio
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import psutil

WINDOW_S = 0.05
QUIET_S = 0.2
BUSY_CPU_S = 0.015  # CPU time is counted in ticks of 10 ms, and one stray tick is not work.


class ProcessTree:
    """A server's root processes with all their descendants."""

    def __init__(self, *pids: int) -> None:
        self._pids = pids

    def resident_mb(self) -> float:
        return _total(self._members(), lambda process: process.memory_info().rss) / 1e6

    def proportional_mb(self) -> float:
        """On Linux, a page that forks share counts once."""
        return _total(self._members(), _proportional_bytes) / 1e6

    def cpu_s(self) -> float:
        return _total(self._members(), _cpu_s)

    async def wait_until_idle(self, limit_s: float) -> float:
        """Seconds until the processes stopped computing, to the nearest window; about `limit_s` if they did not."""
        started_at = busy_at = perf_counter()
        members = self._members()
        used_s = _total(members, _cpu_s)
        while perf_counter() - busy_at < QUIET_S and busy_at - started_at < limit_s:
            await asyncio.sleep(WINDOW_S)
            earlier_s, used_s = used_s, _total(members, _cpu_s)
            if used_s - earlier_s > BUSY_CPU_S:
                busy_at = perf_counter()
        return busy_at - started_at

    def _members(self) -> list[psutil.Process]:
        members = []
        for pid in self._pids:
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(pid)
                members += [root, *root.children(recursive=True)]
        return members


def _proportional_bytes(process: psutil.Process) -> float:
    memory = process.memory_full_info()
    return getattr(memory, "pss", memory.rss)


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _total(processes: list[psutil.Process], measure: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += measure(process)
    return total


def stolen_s() -> float:
    """Seconds since boot for which the hypervisor kept the average core from this machine."""
    return float(getattr(psutil.cpu_times(), "steal", 0.0)) / (psutil.cpu_count() or 1)


def describe_machine() -> str:
    memory_gb = psutil.virtual_memory().total / 2**30
    return f"{_cpu_name()}, {psutil.cpu_count()} cores, {memory_gb:.0f} GB, {platform.system()}"


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
