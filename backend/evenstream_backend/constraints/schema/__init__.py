"""Checks a caller's JSON Schema, and rewrites it into what llguidance enforces."""

from dataclasses import dataclass
from functools import lru_cache

from evenstream_backend.constraints.schema.document import Document, Schema, fault
from evenstream_backend.constraints.schema.keywords import check_placement
from evenstream_backend.constraints.schema.plain import MAX_PLAIN_CHARS, is_plain
from evenstream_backend.constraints.schema.rewriter import Rewriter

__all__ = ["MAX_PLAIN_CHARS", "EnforceableSchema", "Schema", "enforceable_schema", "is_plain"]

_MAX_CACHED_CHARS = 8_192


@dataclass(frozen=True)
class EnforceableSchema:
    schema: Schema
    """Every reference in it points into its own `$defs`. It is shared through a cache, so never change it."""
    unenforced: tuple[str, ...] = ()
    """The paths of the keywords that were dropped."""


def enforceable_schema(text: str, *, field: str, strict: bool) -> EnforceableSchema:
    """Raises `BadRequest` for a mistake and, when `strict`, for a keyword that cannot be enforced."""
    result = (_cached_rewrite if len(text) <= _MAX_CACHED_CHARS else _rewrite)(text, field, strict)
    if strict and result.unenforced:
        problem = "cannot be enforced. Remove it, or set strict to false to have it reported and skipped."
        raise fault(result.unenforced[0], problem, code="unsupported_keyword")
    return result


def _rewrite(text: str, field: str, strict: bool) -> EnforceableSchema:
    document = Document(text, field)
    check_placement(document.root, field)
    rewriter = Rewriter(document, strict=strict)
    return EnforceableSchema(rewriter.rewrite(), tuple(dict.fromkeys(rewriter.unenforced)))


# An agent sends the same tools with every turn.
_cached_rewrite = lru_cache(maxsize=256)(_rewrite)
