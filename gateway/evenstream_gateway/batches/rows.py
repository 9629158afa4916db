"""What files and batches share as rows of the store: ids, owners and pages."""

import secrets
import time
from typing import Any

import sqlalchemy as sa

from evenstream.errors import NotFound

Row = sa.Row[*tuple[Any, ...]]

KEEP_S = 30 * 86_400
"""A file's life, and that of a batch's record once it has ended."""


def new_id(prefix: str) -> str:
    """Ids sort by age."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(6)}"


def now() -> int:
    return int(time.time())


def one(connection: sa.Connection, owned: sa.Select[*tuple[Any, ...]], noun: str, row_id: str) -> Row:
    """Another key's row does not exist."""
    # PostgreSQL would fail on a NUL.
    row = connection.execute(owned.where(owned.selected_columns.id == row_id)).first() if row_id.isprintable() else None
    if row is None:
        message = f"There is no {noun} {row_id[:100]!r}. It may have expired, or belong to another key."
        raise NotFound(message, code=f"{noun}_not_found")
    return row


def page(
    connection: sa.Connection, owned: sa.Select[*tuple[Any, ...]], after: str | None, limit: int, *, newest_first: bool
) -> list[Row]:
    ids = owned.selected_columns.id
    if after:
        owned = owned.where(ids < after if newest_first else ids > after)
    return list(connection.execute(owned.order_by(ids.desc() if newest_first else ids).limit(limit)))
