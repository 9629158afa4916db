import contextlib
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.gateway.conftest import rig  # noqa: F401
from tests.support.programs import require_program
from tests.support.watched_backend import WatchedBackend

PATIENCE_MS = 60_000


@pytest.fixture
def add_backend(rig):  # noqa: F811
    with contextlib.ExitStack() as stack:

        def add(**options):
            backend = WatchedBackend(**options)
            rig.do(backend.start)
            stack.callback(rig.do, backend.stop)
            return backend

        yield add


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright is open, its event loop keeps async tests from starting theirs."""
    path = require_program("chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """The test fails if a script throws, or if the page does anything that its security policy forbids.

    Requests to any other host are blocked, and fail it too.
    """
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        outside = re.compile(r"^https?://(?!127\.0\.0\.1:)")
        context.route(outside, lambda route: (faults.append(route.request.url), route.abort()))
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda line: faults.append(line.text) if "Content Security Policy" in line.text else None)
        yield page
    assert faults == []
