"""The `evenstream` program: the only code that knows both gateway and backend."""

import evenstream._shared.moved  # noqa: F401
