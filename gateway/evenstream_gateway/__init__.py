"""The gateway: HTTP calls become RPCs, and hang-ups become cancels."""

import evenstream._shared.moved  # noqa: F401
