"""The `evenstream` program."""

import importlib
import importlib.metadata
import io
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from evenstream.errors import StartupError
from evenstream_cli.logs import report_failure
from evenstream_cli.subjects import GroupedHelp

COMMANDS = {
    "serve": ("evenstream_cli.serve.command", "serve"),
    "backend": ("evenstream_cli.backend", "backend"),
    "gateway": ("evenstream_cli.gateway", "gateway"),
    "chat": ("evenstream_cli.chat.command", "chat"),
    "status": ("evenstream_cli.status.command", "status"),
    "cancel": ("evenstream_cli.status.command", "cancel"),
    "reload": ("evenstream_cli.reload", "reload"),
    "keys": ("evenstream_cli.keys", "app"),
    "usage": ("evenstream_cli.usage", "usage"),
    "batch": ("evenstream_cli.batch", "batch"),
    "health": ("evenstream_cli.health", "health"),
    "models": ("evenstream_cli.models", "app"),
    "bench": ("evenstream_cli.bench.command", "bench"),
}
_SERVERS = ("serve", "backend", "gateway")
_USAGE_EXIT_CODE = 2


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model's name or words may lie outside the locale's characters.
    arguments = sys.argv[1:] or ["--help"]
    # Only the command that runs is imported, so that a server holds no other command's libraries in memory.
    names = arguments[:1] if arguments[0] in COMMANDS else COMMANDS
    try:
        app = build_app(names)
        sys.exit(app(arguments, prog_name="evenstream", standalone_mode=False))
    except StartupError as error:
        report_failure(str(error))
        sys.exit(1)
    except typer.TyperException as error:
        if message := error.format_message():
            print(message if "\n" in message else f"evenstream: {message}", file=sys.stderr)
        sys.exit(_USAGE_EXIT_CODE)
    except (typer.Abort, KeyboardInterrupt):
        sys.exit(1)


def build_app(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})(_program)
    for name in names:
        module, attribute = COMMANDS[name]
        command = getattr(importlib.import_module(module), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, cls=GroupedHelp if name in _SERVERS else None)(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"evenstream {importlib.metadata.version('evenstream')}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """An LLM server for people who share one model among many callers.

    \b
    Example:
      evenstream serve --model HuggingFaceTB/SmolLM2-1.7B-Instruct
      evenstream chat "Name a river."
    """
