"""Prints what a server sent without letting it drive the terminal."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from evenstream_cli.chat.conversation import Part

# Every escape sequence begins with a C0 or C1 control, so this holds however a sequence is split among parts.
_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\n\t"}
_HARMLESS = _CONTROLS | {ord("\r"): ""}


def harmless(text: str) -> str:
    return text.translate(_HARMLESS)


def show_reply(parts: Iterable["Part"]) -> None:
    """Reasoning is dim and goes to standard error, so that a pipe gets the answer alone."""
    last: Part | None = None
    try:
        for part in parts:
            if last and last.is_reasoning and not part.is_reasoning:
                typer.echo("\n", err=True)
            last = part
            typer.secho(harmless(part.text), nl=False, err=part.is_reasoning, dim=part.is_reasoning or None)
    finally:
        if last:
            typer.echo(err=last.is_reasoning)


def show_note(text: str) -> None:
    typer.secho(harmless(text), err=True, dim=True)
