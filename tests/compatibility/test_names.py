"""Every name that a release could import still imports."""

import importlib
from pathlib import Path

import pytest

LINES = Path(__file__).with_name("released_names.txt").read_text().splitlines()
RELEASED = {module: names for module, *names in (line.split() for line in LINES if not line.startswith("#"))}


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_module_has_all_its_names(module):
    imported = importlib.import_module(module)
    assert [name for name in RELEASED[module] if not hasattr(imported, name)] == []
