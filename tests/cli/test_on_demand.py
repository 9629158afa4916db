"""Loading on demand and unloading when idle, with a fake supervisor and a clock that the test ticks."""

import asyncio
import signal

import pytest

from evenstream.errors import DRAINING, Unavailable
from evenstream.v1 import inference_pb2 as pb
from evenstream_cli.serve.on_demand import CHECKS_PER_IDLE_TIME, OnDemandLoader
from evenstream_cli.serve.settings import LoadingSettings
from evenstream_cli.serve.supervisor import AlreadyReported
from evenstream_gateway.backends.replica import LOAD_FAILED

UNLOAD = signal.SIGTERM


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


class World:
    """Plays the supervisor, the backend's status and the clock."""

    def __init__(self, **settings):
        self.history = []
        self.state = pb.GetStatusResponse()
        self.loads = asyncio.Queue()
        self.gives_up = asyncio.Event()
        self._ticks = asyncio.Queue()
        self.sleeper = OnDemandLoader(
            pb.ModelInfo(name="tiny"), LoadingSettings(**settings), self, self.status, 5, self.sleep
        )
        self.running = asyncio.create_task(self.sleeper.run())

    async def request(self):
        async with self.sleeper.awake():
            self.history.append("served")

    async def wait(self, num_checks=CHECKS_PER_IDLE_TIME):
        await settle()
        for _ in range(num_checks):
            self._ticks.put_nowait(None)
            await settle()

    async def sleep(self, delay_s):
        await self._ticks.get()

    async def status(self):
        return pb.GetStatusResponse(num_calls=self.state.num_calls, totals=self.state.totals)

    async def start(self):
        self.history.append("load")
        if failure := await self.loads.get():
            raise failure

    async def keep_alive(self):
        await self.gives_up.wait()
        self.gives_up.clear()

    async def stop(self, signal_number, grace_s):
        self.history.append(signal_number)


async def test_requests_share_one_load_which_outlives_one_that_hangs_up():
    world = World(lazy=True)
    await settle()
    assert world.history == []
    leaver, *others = (asyncio.create_task(world.request()) for _ in range(3))
    await settle()
    leaver.cancel()
    world.loads.put_nowait(None)
    await asyncio.gather(*others)
    await world.wait(100)
    assert world.history == ["load", "served", "served"]


async def test_an_idle_model_is_unloaded_and_a_request_loads_it_again():
    world = World(idle_unload_s=60)
    await world.wait(CHECKS_PER_IDLE_TIME - 1)
    assert not world.sleeper.is_asleep
    await world.wait(1)
    assert world.sleeper.is_asleep
    world.loads.put_nowait(None)
    await world.request()
    assert world.history == [UNLOAD, "load", "served"]


async def test_work_of_any_kind_puts_the_unloading_off():
    world = World(idle_unload_s=60)
    world.state.num_calls = 1
    await world.wait(30)
    world.state.num_calls = 0
    await world.wait(CHECKS_PER_IDLE_TIME - 1)
    world.state.totals.prompt_tokens += 5  # A gRPC call that came and went between two checks.
    await world.wait(CHECKS_PER_IDLE_TIME - 1)
    await world.request()
    await world.wait(CHECKS_PER_IDLE_TIME - 1)
    async with world.sleeper.awake():
        await world.wait(30)
    assert world.history == ["served"]
    await world.wait(CHECKS_PER_IDLE_TIME + 1)
    assert world.history == ["served", UNLOAD]


async def test_after_a_failed_load_or_a_crash_loop_the_next_request_tries_again():
    world = World(lazy=True)
    for outcome in AlreadyReported(), None, None:
        world.loads.put_nowait(outcome)
    with pytest.raises(Unavailable) as caught:
        await world.request()
    assert caught.value.code == LOAD_FAILED
    await world.request()
    world.gives_up.set()
    await settle()
    await world.request()
    assert world.history == ["load", "load", "served", UNLOAD, "load", "served"]


async def test_a_request_that_waits_for_a_load_is_told_when_the_server_stops():
    world = World(lazy=True)
    waiting = asyncio.create_task(world.request())
    await settle()
    world.running.cancel()
    with pytest.raises(Unavailable) as caught:
        await waiting
    assert caught.value.code == DRAINING
