"""Limits on what a client may send and hold."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenstream.errors import BadRequest, StartupError
from evenstream.limits import MAX_JSON_DEPTH
from evenstream_gateway import server
from evenstream_gateway.http import body as bodies
from evenstream_gateway.http.body import MAX_JSON_VALUES, JsonGauge
from evenstream_gateway.http.validation import MAX_STRUCT_VALUES
from evenstream_gateway.settings import GatewaySettings
from tests.gateway.rig import CHAT, HELLO, eventually, read_to_end, read_until, request_bytes
from tests.support.fake_backend import HOLD, accepted, finished


def error_in(reply):
    head, _, body = reply.partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)["error"]["code"]


def test_a_declared_size_is_refused_before_the_body_is_sent(rig):
    connection = rig.start().connect(b"POST /tokenize HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n")
    assert error_in(read_until(connection, b"}}")) == (413, "request_too_large")


def test_a_client_that_sends_its_whole_body_first_still_reads_the_refusal(rig):
    connection = rig.start(max_body_mb=1).connect(request_bytes({"a": "x" * 20_000_000}))
    assert error_in(read_to_end(connection)) == (413, "request_too_large")


def test_a_chunked_body_is_held_to_the_same_limit(rig):
    rig.start(max_body_mb=1)
    for num_pieces, status in (10, 200), (11, 413):
        pieces = [json.dumps(HELLO).encode(), *[b" " * 100_000] * num_pieces]
        assert rig.http.post(CHAT, content=iter(pieces)).status_code == status


def test_one_keys_uploads_wait_their_turn_and_leave_room_for_others(rig):
    large = {"messages": [{"role": "user", "content": "x" * 400_000}]}
    rig.start(api_key=["greedy", "other"], max_uploads_mb=1).backend.scripts = [[accepted(), HOLD]]
    first = rig.connect(request_bytes(large, headers="X-Api-Key: greedy\r\n"))
    rig.held_call()
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(rig.post, CHAT, large | {"user": "second"}, {"x-api-key": "greedy"})
        assert rig.chat({"x-api-key": "greedy"}, user="small").status_code == 200
        assert rig.post(CHAT, large | {"user": "other"}, {"x-api-key": "other"}).status_code == 200
        assert not wait([second], timeout=0.3).done

        first.close()

        assert second.result().status_code == 200
    assert [call.request.user for call in rig.backend.calls] == ["", "small", "other", "second"]


def test_a_key_has_one_large_body_parsed_at_a_time_and_a_hang_up_drops_those_that_wait(rig, monkeypatch, caplog):
    parse, parsed, go_on = bodies.parse_object, [], threading.Event()

    def slow_parse(data):
        parsed.append((value := parse(data))["user"])
        assert value["user"] != "first" or go_on.wait(30)
        return value

    def send(user):
        return rig.connect(request_bytes(large | {"user": user}, headers="X-Api-Key: greedy\r\n"))

    large = {"messages": [{"role": "user", "content": "x" * 40_000}]}
    monkeypatch.setattr(bodies, "parse_object", slow_parse)
    caplog.set_level("INFO")
    rig.start(api_key=["greedy", "other"])
    with send("first"):
        eventually(lambda: parsed)
        with send("second"):
            assert rig.post(CHAT, large | {"user": "other"}, {"x-api-key": "other"}).status_code == 200
        eventually(lambda: "outcome=hung_up" in caplog.text)
        go_on.set()
        assert rig.post(CHAT, large | {"user": "third"}, {"x-api-key": "greedy"}).status_code == 200
    assert parsed == ["first", "other", "third"]


def test_an_upload_that_finds_no_room_in_time_is_told_why(rig):
    rig.start(max_uploads_mb=1, body_timeout_s=3).backend.scripts = [[accepted(), HOLD]]
    pieces = [json.dumps(HELLO).encode(), b" " * 400_000]
    with rig.http.stream(
        "POST", CHAT, json=HELLO | {"stream": True, "messages": [{"role": "user", "content": "x" * 400_000}]}
    ):
        refused = rig.http.post(CHAT, content=iter(pieces))
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "too_many_uploads")
    assert rig.http.post(CHAT, content=iter(pieces)).status_code == 200


def test_a_body_over_grpcs_default_limit_gets_through_and_its_commas_are_text(rig):
    text = '[{",\\' * 1_000_000
    assert rig.start().chat(messages=[{"role": "user", "content": text}]).status_code == 200
    assert rig.backend.calls[0].request.messages[0].content == text


def test_nesting_the_number_of_values_and_compression_are_refused_by_name(rig):
    rig.start()
    for response, status, name in [
        (rig.http.post(CHAT, content=b"[" * 100_000), 400, "nesting"),
        (rig.chat(extra=[0] * MAX_JSON_VALUES), 413, "JSON values"),
        (rig.chat(chat_template_kwargs={"rows": [[0] * MAX_STRUCT_VALUES]}), 400, "chat_template_kwargs has over"),
        (rig.chat({"content-encoding": "gzip"}), 415, "Content-Encoding"),
    ]:
        assert response.status_code == status
        assert name in response.json()["error"]["message"]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(text=st.text('\\"[]{},a'), piece_size=st.integers(1, 9), excess=st.integers(0, 1))
def test_nesting_is_measured_exactly_however_the_body_is_cut(text, piece_size, excess):
    depth = MAX_JSON_DEPTH - 1 + excess
    body = f"[{json.dumps(text)},{'[' * depth}{json.dumps(text)}{']' * depth}]".encode()
    gauge, was_refused = JsonGauge(), False
    try:
        for start in range(0, len(body), piece_size):
            gauge.feed(body[start : start + piece_size])
    except BadRequest:
        was_refused = True
    assert was_refused == bool(excess)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"POST /tokenize HTTP/1.1\r\nHost", (408, "request_timeout")),
        (request_bytes(HELLO)[:-1], (408, "request_timeout")),
        (b"GET / HTTP/1.1\r\nx: " + b"y" * 65_530, (431, "headers_too_large")),
        (b"hello\r\n\r\n", (400, "invalid_http")),
    ],
    ids=["slow headers", "slow body", "huge headers", "not HTTP"],
)
def test_a_request_that_never_forms_is_answered_and_closed(rig, data, expected):
    connection = rig.start(header_timeout_s=0.3, body_timeout_s=0.3).connect(data)
    assert error_in(read_to_end(connection)) == expected


def test_the_time_to_send_ends_a_mute_connection_but_not_a_long_reply(rig):
    rig.start(header_timeout_s=0.3, body_timeout_s=0.3).backend.scripts = [[accepted(), HOLD, finished()]]
    working = rig.connect(request_bytes(HELLO))
    rig.held_call()

    assert read_to_end(rig.connect()) == b""
    rig.do(rig.backend.release)

    assert read_until(working, b"usage").startswith(b"HTTP/1.1 200")


def test_connections_over_the_limit_get_503_but_health_answers(rig):
    rig.start(max_connections=2).backend.scripts = [[accepted(), HOLD]] * 2
    rig.http.get("/health", headers={"connection": "close"})
    first, _ = rig.connect(request_bytes(HELLO)), rig.connect(request_bytes(HELLO))
    eventually(lambda: len(rig.backend.calls) == 2)

    refused = rig.chat()
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert refused.json()["error"]["code"] == "too_many_connections"
    assert rig.health() == 200

    first.close()
    eventually(lambda: rig.chat().status_code == 200)


def test_an_idle_connection_gives_way_at_the_limit(rig):
    rig.start(max_connections=1, header_timeout_s=600)
    rig.http.get("/health", headers={"connection": "close"})
    rig.connect()
    assert rig.chat().status_code == 503
    eventually(lambda: rig.chat().status_code == 200)


def test_a_busy_port_is_one_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as holder, pytest.raises(StartupError, match=r"in use.*--port"):
        server.listen(GatewaySettings(port=holder.getsockname()[1]))
