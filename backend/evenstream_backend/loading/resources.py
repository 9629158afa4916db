"""The CPUs and memory that this process really has. In a container they are less than the machine's."""

import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_LOAD = Path("/proc/loadavg")
_NUM_LOOKS, _LOOK_PAUSE_S = 3, 0.0005


def usable_cores(cgroups: Path = _CGROUPS, own: Path = _OWN_CGROUPS) -> int:
    """Physical cores within the affinity mask and the quota. Two threads on one core only wait for each other."""
    logical = psutil.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    # A small virtual machine's "threads" seldom share a core in fact. The thread tuner corrects this if they do.
    cores = min(allowed, max(psutil.cpu_count(logical=False) or logical, 2))
    for folder in _folders(cgroups, own, "cpu"):
        numbers = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(numbers) == 2:
            cores = min(cores, math.floor(numbers[0] / numbers[1]))
    return max(cores, 1)


def spare_cores(num_own_threads: int, load: Path = _LOAD) -> int:
    """The machine's CPUs less the other threads that are ready to run, which only Linux tells. A few looks tell a
    crowd from the gateway and a caller, who are busy for a moment just when a request comes."""
    num_cpus = most_spare = os.cpu_count() or 1
    for look in range(_NUM_LOOKS if load.exists() else 0):
        time.sleep(_LOOK_PAUSE_S if look else 0)
        num_running = int(_read(load).split()[3].partition("/")[0])
        spare = num_cpus - max(num_running - num_own_threads, 0)
        most_spare = max(most_spare, spare) if look else spare
        if 2 * most_spare >= num_cpus:
            break
    return most_spare


def free_memory_bytes(cgroups: Path = _CGROUPS, own: Path = _OWN_CGROUPS) -> int:
    """What can still be allocated. File pages count as free, so mapped weights are not subtracted."""
    free: int = psutil.virtual_memory().available
    own_bytes = psutil.Process().memory_info()
    for folder in _folders(cgroups, own, "memory"):
        for limit in _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes"):
            free = min(free, limit - max(_anonymous_bytes(folder), own_bytes.rss - getattr(own_bytes, "shared", 0)))
    return max(free, 0)


def _folders(cgroups: Path, own: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, under version 2 and version 1. Any of them may set a limit."""
    for line in _read(own).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, relative = cgroups / controller if controllers else cgroups, Path(path.lstrip("/"))
            yield from (root / part for part in (relative, *relative.parents))


def _anonymous_bytes(folder: Path) -> int:
    stats = dict(line.split()[:2] for line in _read(folder / "memory.stat").splitlines())
    return int(stats.get("anon") or stats.get("total_rss") or 0)


def _numbers(path: Path) -> list[int]:
    """Empty if the file is missing or says that there is no limit."""
    words = _read(path).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
