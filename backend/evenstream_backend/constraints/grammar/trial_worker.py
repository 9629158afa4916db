"""The process that `trial` starts. It imports nothing of ours, so that it starts quickly."""

import contextlib
import json
import os
import re
import resource
import sys
import threading

_MAX_MEMORY_BYTES = 2**30
# Well below any thread's stack in the server, so what passes here has room to spare there.
_STACK_BYTES = 2**20


def main(library_folder: str, syntax: str, max_cpu_s: str, niceness: str = "0") -> None:
    os.nice(int(niceness))
    sys.path.append(library_folder)
    limits = {resource.RLIMIT_CPU: int(max_cpu_s), resource.RLIMIT_AS: _MAX_MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # macOS has no limit on address space.
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_report, args=(json.load(sys.stdin), syntax)).start()


def _report(source: str, syntax: str) -> None:
    from llguidance import LLMatcher

    try:
        lark = _from_gbnf(source) if syntax == "gbnf" else source
        error = LLMatcher.validate_grammar(lark)
    except BaseException as failure:  # The converter raises bare exceptions, and a Rust panic is not even one.
        lark, error = "", str(failure) or "it is too large"
    json.dump({"lark": lark, "error": error}, sys.stdout)


def _from_gbnf(source: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    lark = gbnf_to_lark(source)
    if re.findall(r"(?m)^([a-z_][a-z0-9_]*):", lark) != ["start"] or re.search(r"\bstart\b(?!:)", lark):
        return lark
    # Lark's terminals are greedy, but GBNF's rules are not. Without recursion, one terminal can be the whole grammar.
    return re.sub(r"(?m)^start:", "start: WHOLE_GRAMMAR\nWHOLE_GRAMMAR:", lark)


if __name__ == "__main__":
    main(*sys.argv[1:])
