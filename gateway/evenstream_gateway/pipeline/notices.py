"""The reply headers that name what a request asked for and did not get."""

from collections.abc import Sequence
from urllib.parse import quote

UNENFORCED_HEADER = "x-evenstream-unenforced"
"""Schema keywords that the output is not held to."""
IGNORED_HEADER = "x-evenstream-ignored"
"""Fields that were accepted and had no effect."""
DROPPED_HEADER = "x-evenstream-dropped-messages"
HEADERS = (UNENFORCED_HEADER, IGNORED_HEADER, DROPPED_HEADER)

_MAX_LIST_CHARS = 1500  # nginx fails a reply whose headers pass 4 KB in all.


def notices(ignored: Sequence[str], unenforced: Sequence[str] = (), num_dropped: int = 0) -> dict[str, str]:
    values = _listed(unenforced), _listed(ignored), str(num_dropped or "")
    return {name: value for name, value in zip(HEADERS, values, strict=True) if value}


def _listed(paths: Sequence[str]) -> str:
    """The paths hold the caller's own words, so they are percent-encoded, and their length is bounded."""
    shown: list[str] = []
    num_chars = 0
    for path in paths:
        encoded = quote(path[:_MAX_LIST_CHARS], safe="[]$/=")
        num_chars += len(encoded) + len(", ")
        if num_chars > _MAX_LIST_CHARS:
            shown.append(f"+{len(paths) - len(shown)} more")
            break
        shown.append(encoded)
    return ", ".join(shown)
