"""Tries a caller's grammar in a throwaway process.

llguidance compiles in native code that recurses and cannot be interrupted. Only a process boundary
turns its stack overflow, or a minute of its time, into one refused request.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE
from typing import Literal

import llguidance

from evenstream.errors import BadRequest
from evenstream.limits import MAX_SCHEMA_BYTES
from evenstream_backend.cancellation import check_cancelled

_WORKER = Path(__file__).with_name("trial_worker.py")
_LIBRARY_FOLDER = Path(llguidance.__file__).parent.parent
_MAX_REASON_CHARS = 400
# The tools, the response format and the rules around them.
_MAX_GRAMMAR_CHARS = 4 * MAX_SCHEMA_BYTES

MAX_COMPILE_S = 2
COMPILER_NICENESS = 5
POLL_S = 0.05
"""How often a wait for another process looks for a hang-up."""


def try_grammar(source: str, *, field: str, syntax: Literal["lark", "gbnf"] = "lark") -> str:
    """Returns the grammar as Lark, which is then safe to compile in this process. A hang-up ends the trial."""
    check_size(source, field)
    arguments = [_WORKER, _LIBRARY_FOLDER, syntax, MAX_COMPILE_S, COMPILER_NICENESS]
    command = [sys.executable, "-I", "-S", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stdin:
        json.dump(source, stdin)
        stdin.seek(0)
        # In a group of its own, so that Ctrl-C on the server does not look like a crash of the compiler.
        with subprocess.Popen(command, stdin=stdin, stdout=PIPE, stderr=PIPE, process_group=0) as trial:
            try:
                output = _output(trial)
            finally:
                trial.kill()
    if trial.returncode < 0:
        raise too_large(field)
    result: dict[str, str] = json.loads(output)
    if result["error"]:
        raise refusal(field, result["error"])
    return result["lark"]


def _output(trial: "subprocess.Popen[bytes]") -> bytes:
    while True:
        check_cancelled()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return trial.communicate(timeout=POLL_S)[0]


def check_size(lark: str, field: str) -> None:
    if len(lark) > _MAX_GRAMMAR_CHARS:
        raise refusal(field, f"it has {len(lark)} characters; the limit is {_MAX_GRAMMAR_CHARS}")


def too_large(field: str) -> BadRequest:
    return refusal(field, f"it is too deep or too large to compile in {MAX_COMPILE_S} s; simplify it")


def refusal(field: str, error: str) -> BadRequest:
    # llguidance follows its reason with numbered lines of the grammar.
    reason = " ".join(re.split(r"\n *\d+ \| |<non-verbose/>", error)[0].split())
    return BadRequest(f"{field} cannot be compiled: {reason[:_MAX_REASON_CHARS]}", field=field)
