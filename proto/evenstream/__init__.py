"""Evenstream's contract: the gRPC API, its errors and a client for it."""

import contextlib

from evenstream.channel import ClientTls
from evenstream.client import AsyncClient, Client
from evenstream.errors import EvenstreamError

with contextlib.suppress(ModuleNotFoundError):  # The client's own distribution has no _shared.
    import evenstream._shared.moved  # noqa: F401

__all__ = ["AsyncClient", "Client", "ClientTls", "EvenstreamError"]
