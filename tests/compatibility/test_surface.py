"""What the release stored still opens, and what it showed is still shown."""

from pathlib import Path

import pytest

from tests.compatibility.surface import serving_stored_files, surface

LINES = Path(__file__).with_name("released_surface.txt").read_text().splitlines()
RELEASED = {f"{kind} {owner} {name}" for kind, owner, *names in map(str.split, LINES) for name in names}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving_stored_files(tmp_path_factory.mktemp("stored")) as server:
        yield server


def test_no_released_field_flag_route_schema_metric_log_field_or_span_attribute_is_gone(served):
    assert sorted(RELEASED - surface(served)) == []


def test_the_config_and_the_model_cache_open_unchanged(served):
    status = served.http.get("/status").json()["backends"][0]["status"]
    assert (status["model"]["name"], status["limits"]["parallel"]) == ("kept", 3)
    assert status["model"]["fingerprint"] == "0123456789abcdef"


@pytest.mark.parametrize(("key", "status"), [("first-key", 200), ("second#key", 200), ("second", 401)])
def test_the_key_file_opens_unchanged(served, key, status):
    assert served.http.get("/v1/models", headers={"authorization": f"Bearer {key}"}).status_code == status
