"""Tries a caller's grammar in a throwaway process.

llguidance compiles in native code that recurses and cannot be interrupted. Only a process boundary
turns its stack overflow, or a minute of its time, into one refused request.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import llguidance

from evenstream.errors import BadRequest, Overloaded

_WORKER = Path(__file__).with_name("trial_worker.py")
_LIBRARY_FOLDER = Path(llguidance.__file__).parent.parent
_MAX_CPU_S = 2
# Only a starved machine gets here, since the limit on CPU time comes first.
_MAX_WAIT_S = 30
_MAX_REASON_CHARS = 400


def try_grammar(source: str, *, field: str, syntax: Literal["lark", "gbnf"] = "lark") -> str:
    """Returns the grammar as Lark, which is then safe to compile in this process."""
    command = [sys.executable, "-I", "-S", str(_WORKER), str(_LIBRARY_FOLDER), syntax, str(_MAX_CPU_S)]
    try:
        # In a session of its own, so that Ctrl-C on the server does not look like a crash of the compiler.
        trial = subprocess.run(
            command,
            input=json.dumps(source),
            capture_output=True,
            text=True,
            timeout=_MAX_WAIT_S,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise Overloaded(f"The server is too busy to compile {field}.", retry_after_s=_MAX_WAIT_S) from None
    if trial.returncode < 0:
        raise refusal(field, f"it is too deep or too large to compile in {_MAX_CPU_S} s; simplify it")
    trial.check_returncode()
    result: dict[str, str] = json.loads(trial.stdout)
    if result["error"]:
        raise refusal(field, result["error"])
    return result["lark"]


def refusal(field: str, error: str) -> BadRequest:
    # llguidance follows its reason with numbered lines of the grammar.
    reason = " ".join(re.split(r"\n *\d+ \| |<non-verbose/>", error)[0].split())
    return BadRequest(f"{field} cannot be compiled: {reason[:_MAX_REASON_CHARS]}", field=field)
