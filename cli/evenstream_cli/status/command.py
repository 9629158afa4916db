"""`evenstream status` and `evenstream cancel`."""

import contextlib
import time
from collections import defaultdict
from typing import Annotated

import httpx
import typer
from rich.console import Console
from rich.live import Live

from evenstream.errors import StartupError
from evenstream_cli.remote import DEFAULT_URL, ApiKey, Roots, Url, open_client
from evenstream_cli.status.gateway import Backend, cancel_request, fetch_backends
from evenstream_cli.status.history import History
from evenstream_cli.status.view import draw
from evenstream_cli.terminal import harmless

POLL_S = 0.5


def status(
    once: Annotated[bool, typer.Option("--once", help="Print one view and exit, as when not on a terminal.")] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    ca: Roots = None,
) -> None:
    """Watch a running server's slots, queue and speed. Ctrl-C leaves."""
    console = Console()
    with open_client(url, api_key, ca) as client:
        watch = _Watch(client)
        watch.sample()
        if once or not console.is_interactive:
            time.sleep(POLL_S)  # A rate takes two samples.
            watch.sample()
            console.print(draw(watch.backends, watch.histories, with_timeline=False))
        else:
            _show_live(watch, console)


def cancel(
    request_id: Annotated[str, typer.Argument(metavar="ID", help="As `evenstream status` or x-request-id gives it.")],
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    ca: Roots = None,
) -> None:
    """End a running or waiting request."""
    with open_client(url, api_key, ca) as client:
        cancel_request(client, request_id)
    print(f"Cancelled {harmless(request_id)}.")


class _Watch:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client
        self.backends: list[Backend] = []
        self.histories: dict[str, History] = defaultdict(History)

    def sample(self) -> None:
        self._record(fetch_backends(self._client))

    def sample_or_mark_down(self) -> None:
        try:
            self.sample()
        except StartupError as error:
            self._record([Backend(one.address, one.model, problem=str(error)) for one in self.backends])

    def _record(self, backends: list[Backend]) -> None:
        self.backends = backends
        for backend in backends:
            self.histories[backend.address].record(backend.status)


def _show_live(watch: _Watch, console: Console) -> None:
    with contextlib.suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
        while True:
            live.update(draw(watch.backends, watch.histories, with_timeline=True), refresh=True)
            time.sleep(POLL_S)
            watch.sample_or_mark_down()
