"""`evenstream status` and `evenstream cancel`."""

import contextlib
import os
import pty
import re
import signal
import subprocess

from rich.console import Console

from evenstream.v1 import inference_pb2 as pb
from evenstream_cli.status.gateway import Backend
from evenstream_cli.status.history import History
from evenstream_cli.status.view import draw
from tests.support.servers import PROGRAM, free_port, run_program
from tests.support.watched_backend import slot


def sample(uptime_s, *slots, num_tokens=0, **fields):
    return pb.GetStatusResponse(uptime_s=uptime_s, slots=slots, totals={"completion_tokens": num_tokens}, **fields)


def drawn(lane):
    return "".join(cell.value[0] for cell in lane)


def test_lanes_mark_each_incident_once_where_its_request_was():
    cancels = [pb.Incident(kind="KIND_CANCEL", request_id=name, at_s=2.5) for name in ("a", "waiter")]
    resume = pb.Incident(kind="KIND_RESUME", request_id="b", at_s=0.1)
    history = History()
    for status in [
        sample(1, slot("reading", "a"), slot("writing", "b")),
        sample(2, slot("writing", "a"), slot("paused", "b"), num_waiting=1),
        sample(3, slot("idle"), slot("writing", "b"), incidents=cancels),
        sample(4, slot("idle"), slot("writing", "b"), incidents=cancels),
        None,
        sample(0.5, slot("reading", "b"), slot("idle"), incidents=[resume]),
    ]:
        history.record(status)
    assert [drawn(lane) for lane in (*history.slots, history.queue)] == ["▒█x·->", "█=██-·", "·:x·-·"]


def test_a_rate_covers_the_last_seconds_and_never_a_restart():
    history, rates = History(), []
    for uptime_s, num_tokens in (10, 0), (12, 100), (15, 130), (1, 5), (2, 25):
        history.record(sample(uptime_s, num_tokens=num_tokens))
        rates.append(history.per_second("completion_tokens"))
    assert rates == [None, 50, 10, None, 20]


def test_status_prints_once_into_a_pipe_and_cancel_takes_the_id_it_shows(rig, add_backend):
    request_id = "req_" + "0123456789ab" * 2
    backend = add_backend(name="[red]tiny\x1b[2J", slots=[slot("writing", request_id)], waiting=["w"], tokens_per_s=40)
    flags = "--url", rig.start(backend, api_key=["one"]).url, "--api-key", "one"
    shown = run_program("status", *flags).stdout
    for text in r"[red]tiny\x1b[2J", "tokens/s 40.0", "worst gap 87 ms", "cache hits 25%", request_id, "Waiting: w":
        assert text in shown
    assert run_program("cancel", request_id, *flags).stdout == f"Cancelled {request_id}.\n"
    again = run_program("cancel", request_id, *flags)
    assert (again.returncode, "No backend has a request" in again.stderr) == (1, True)


def test_of_many_slots_only_the_busy_get_a_lane():
    status = sample(1, slot("encoding", "a"), slot("writing"), *[slot("idle")] * 30, limits={"kv_pool_tokens": 8192})
    history, console = History(), Console(width=120, record=True)
    history.record(status)
    console.print(draw([Backend("here", "tiny", status=status)], {"here": history}, with_timeline=True))
    shown = console.export_text()
    assert re.findall(r"slot \d+", shown) == ["slot 0", "slot 1"]
    for text in "encoding an image", "writing for another key", "30 slots idle", "KV pool 0 of 8,192":
        assert text in shown


def test_status_says_in_one_line_that_no_server_answers():
    result = run_program("status", "--url", f"127.0.0.1:{free_port()}")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "Cannot reach" in line) == (1, True)


def test_on_a_terminal_status_stays_live_while_its_gateway_is_gone(rig, add_backend):
    rig.start(add_backend(slots=[slot("writing", "a")]))
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    with subprocess.Popen([*PROGRAM, "status", "--url", rig.url], stdout=terminal, env=environment) as process:
        os.close(terminal)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(process.kill)
            output = cleanup.enter_context(os.fdopen(screen, errors="replace"))
            assert any(line.count("█") == 3 for line in output)
            rig.stop()
            assert any("Cannot reach" in line for line in output)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
