"""Who gets a thread to prepare a request, and what a hang-up does to it."""

import asyncio
import threading
import time

import pytest

from evenstream.errors import BadRequest
from evenstream.v1 import inference_pb2 as pb
from evenstream_backend.cancellation import check_cancelled
from evenstream_backend.rpc.workers import Workers

PLAIN = pb.GenerateRequest(prompt="Hi")
WITH_TOOLS = pb.GenerateRequest(tools=[{"name": "f"}])
WITH_IMAGE = pb.GenerateRequest(messages=[{"parts": [{"image": {"data": b"png"}}]}])
LARGE = pb.GenerateRequest(prompt="a" * 300_000)


@pytest.fixture
async def workers():
    started = Workers()
    yield started
    started.close()


def forever():
    while True:
        check_cancelled()
        time.sleep(0.001)


async def run_beside_a_flood(workers, flood, request, tenant):
    tasks = [asyncio.create_task(workers.run(flood, forever, tenant="flood")) for _ in range(20)]
    await asyncio.sleep(0)
    try:
        return await asyncio.wait_for(workers.run(request, lambda: "done", tenant=tenant), 30)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


@pytest.mark.parametrize("kind", [PLAIN, WITH_TOOLS, LARGE], ids=["plain", "tools", "large"])
async def test_one_keys_endless_work_leaves_a_thread_to_another_and_ends_with_its_hang_up(workers, kind):
    assert await run_beside_a_flood(workers, kind, kind, "other") == "done"
    assert await asyncio.wait_for(workers.run(kind, lambda: "free", tenant="flood"), 30) == "free"


@pytest.mark.parametrize("flood", [WITH_TOOLS, WITH_IMAGE, LARGE], ids=["tools", "image", "large"])
async def test_costly_work_never_holds_up_a_plain_request_of_the_same_key(workers, flood):
    assert await run_beside_a_flood(workers, flood, PLAIN, "flood") == "done"


async def test_users_take_turns_and_a_users_smallest_request_goes_first(workers):
    gate, order = threading.Event(), []
    queued = [("ann", 9), ("ann", 8), ("ann", 7), ("bob", 9), ("bob", 8)]
    tasks = [asyncio.create_task(workers.run(LARGE, gate.wait))]
    for user, size in queued:
        request = pb.GenerateRequest(user=user, prompt="a" * size * 100_000)
        tasks.append(asyncio.create_task(workers.run(request, order.append, (user, size))))
    await asyncio.sleep(0)
    gate.set()
    await asyncio.gather(*tasks)
    assert order == [("ann", 7), ("bob", 8), ("ann", 8), ("bob", 9), ("ann", 9)]


async def test_an_error_reaches_its_caller_and_frees_its_thread(workers):
    def refuse():
        raise BadRequest("no")

    for _ in range(5):
        with pytest.raises(BadRequest):
            await asyncio.wait_for(workers.run(PLAIN, refuse), 30)
