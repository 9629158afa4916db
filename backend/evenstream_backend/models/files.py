"""Opens a user's files, and turns what the disk has to say into one line."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from evenstream.errors import StartupError

_LFS_POINTER = b"version https://git-lfs"
_OUT_OF_SPACE = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise StartupError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` in its folder.")
            file.seek(0)
            yield file
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from error


@contextmanager
def writing_under(cache_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "Free some space, or set" if error.errno in _OUT_OF_SPACE else "Set"
        raise StartupError(
            f"The model cache {cache_dir} cannot be written: {error.strerror or error}. "
            f"{fix} EVENSTREAM_CACHE_DIR to another folder."
        ) from error


def check_room(folder: Path, num_bytes: int, work: str) -> None:
    if num_bytes > (free_bytes := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"{work} needs {num_bytes / 1e6:,.0f} MB and {free_bytes / 1e6:,.0f} are free")


def cut_short(path: Path) -> StartupError:
    return StartupError(f"{path} is cut short or damaged at {path.stat().st_size:,} bytes. Download or copy it again.")
