"""The page's files and the cancel route, over HTTP."""

import re

import pytest

from evenstream.errors import Internal
from evenstream_gateway.admin.page import FILES
from tests.gateway.rig import eventually
from tests.support.watched_backend import slot


def test_the_files_need_no_key_but_all_else_does(rig):
    rig.start(api_key=["one"])
    for path, file in FILES.items():
        response = rig.http.get(path, headers={"origin": rig.url})
        assert (response.status_code, response.content) == (200, file.content)
        assert "default-src 'none'" in response.headers["content-security-policy"]
    for method, path in [("GET", "/status"), ("POST", "/cancel"), ("POST", "/"), ("GET", "/page/files.py")]:
        assert rig.http.request(method, path).status_code == 401
    assert rig.http.get("/page/%2e%2e/status").status_code == 401


def test_the_files_refer_only_to_each_other():
    texts = "".join(file.content.decode() for file in FILES.values())
    named = re.findall(r'(?:src="|href="|from ")(?!#)([^"]+)"', texts)
    assert {f"/page/{name.removeprefix('page/').removeprefix('./')}" for name in named} == FILES.keys() - {"/"}


def test_polls_stay_out_of_the_log(rig, caplog):
    rig.start()
    for path in "/status", "/page/main.js", "/v1/models":
        rig.http.get(path)
    eventually(lambda: "/v1/models" in caplog.text)
    assert "/status" not in caplog.text
    assert "/page/" not in caplog.text


def test_cancel_asks_every_backend_with_the_callers_key(rig, add_backend):
    backends = add_backend(), add_backend(slots=[slot("writing", "job/7")])
    rig.start(*backends, api_key=["one", "two"])
    response = rig.post("/cancel", {"request_id": "job/7"}, {"authorization": "Bearer two"})
    assert response.json() == {"request_id": "job/7", "num_cancelled": 1}
    assert [backend.cancels for backend in backends] == [[("job/7", "Bearer two")]] * 2


def test_an_unknown_id_is_not_found_even_with_a_backend_down(rig, add_backend):
    down = add_backend()
    rig.start(add_backend(), down)
    rig.do(down.stop)
    eventually(lambda: not rig.http.get("/status").json()["backends"][1]["ready"])
    eventually(lambda: rig.post("/cancel", {"request_id": "gone"}).status_code == 404)
    error = rig.post("/cancel", {"request_id": "gone"}).json()["error"]
    assert (error["code"], error["param"]) == ("request_not_found", "request_id")
    assert "balancer" in error["message"]


def test_a_backend_that_fails_matters_only_if_no_other_has_the_request(rig, add_backend):
    rig.start(add_backend(cancel_error=Internal("It broke.")), add_backend(waiting=["here"]))
    assert rig.post("/cancel", {"request_id": "here"}).status_code == 200
    assert rig.post("/cancel", {"request_id": "elsewhere"}).json()["error"]["message"] == "It broke."


@pytest.mark.parametrize("body", [{}, {"request_id": ""}, {"request_id": 7}, {"request_id": "x" * 129}])
def test_a_bad_id_is_named(rig, body):
    response = rig.start().post("/cancel", body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "request_id")


def test_status_is_asked_for_with_the_callers_own_key_and_rights(rig):
    rig.start(api_key=["boss", "guest"])
    for key in "boss", "guest":
        rig.http.get("/status", headers={"x-api-key": key})
    asked = [(call.metadata["authorization"], call.request.own_only) for call in rig.backend.status_calls[-2:]]
    assert asked == [("Bearer boss", False), ("Bearer guest", True)]


def test_a_gateway_alone_has_nothing_to_reload(rig):
    assert rig.start().http.post("/reload").json()["error"]["code"] == "no_config"


def test_a_foreign_page_cannot_cancel(rig, add_backend):
    rig.start(add_backend(waiting=["here"]))
    assert rig.post("/cancel", {"request_id": "here"}, {"origin": "https://other.example"}).status_code == 403
    assert rig.backend.cancels == []
