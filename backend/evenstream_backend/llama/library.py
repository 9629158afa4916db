"""Starts llama.cpp, routes its log, stops its passes, and turns its failures into exceptions."""

import ctypes
import functools
import logging
from collections import deque
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from evenstream.errors import StartupError
from evenstream_backend.engine.model import Aborted, DecodeFailed

logger = logging.getLogger("llama.cpp")

_GGML_LOG_LEVEL_ERROR = 4
_DECODE_ABORTED = 2

recent_errors: deque[str] = deque(maxlen=8)
"""llama.cpp reports a failure as a null pointer or a code, and gives the cause only in its log."""


class ContextRefused(StartupError):
    """llama.cpp would not make a context, most often for lack of memory."""


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _user_data: ctypes.c_void_p) -> None:
    line = text.decode(errors="replace").strip()
    if level == _GGML_LOG_LEVEL_ERROR:
        recent_errors.append(line)
    if line.strip("."):
        logger.debug("%s", line)


@functools.cache
def start() -> None:
    llama_cpp.llama_log_set(_log, ctypes.c_void_p())
    llama_cpp.llama_backend_init()


def has_gpu() -> bool:
    start()
    return bool(llama_cpp.llama_supports_gpu_offload())


def first_error() -> str:
    """The root cause of the call that just failed. Clear `recent_errors` before the call."""
    return recent_errors[0] if recent_errors else "llama.cpp gave no reason"


def create_context(model: llama_cpp.llama_model_p, params: llama_cpp.llama_context_params) -> llama_cpp.llama_context_p:
    recent_errors.clear()
    context: llama_cpp.llama_context_p | None = llama_cpp.llama_init_from_model(model, params)
    if not context:
        raise ContextRefused(f"llama.cpp cannot run this model with these settings: {first_error()}")
    return context


def decode(context: llama_cpp.llama_context_p, batch: llama_cpp.llama_batch) -> None:
    recent_errors.clear()
    code = llama_cpp.llama_decode(context, batch)
    if code == _DECODE_ABORTED:
        raise Aborted
    if code != 0:
        raise DecodeFailed(f"llama_decode returned {code}: {first_error()}")


def floats(pointer: Any, count: int) -> NDArray[np.float32]:
    """A view of llama.cpp's own output buffer, valid until the next decode."""
    if not pointer:
        raise DecodeFailed(f"llama.cpp gave no output: {first_error()}")
    return np.frombuffer(
        memoryview((ctypes.c_float * count).from_address(ctypes.addressof(pointer.contents))), np.float32
    )


class AbortFlag:
    """llama.cpp asks a callback, after every graph node, whether to stop. A Python one would take the GIL
    each time. libc's `strlen` does the job without it: on a string of one byte, it returns whether that is set."""

    def __init__(self, context: llama_cpp.llama_context_p) -> None:
        self._flag = ctypes.create_string_buffer(2)
        self._callback = ctypes.cast(ctypes.CDLL(None).strlen, llama_cpp.ggml_abort_callback)
        llama_cpp.llama_set_abort_callback(context, self._callback, ctypes.cast(self._flag, ctypes.c_void_p))

    def set(self, aborting: bool) -> None:
        self._flag[0] = bytes([aborting])
