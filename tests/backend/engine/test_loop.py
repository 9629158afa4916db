import threading

from evenstream_backend.engine.loop import EngineLoop
from evenstream_backend.engine.sequence import FinishReason, SequenceGroup
from evenstream_backend.tokens import pack
from tests.support.fake_engine import Recorder, Rig
from tests.support.servers import wait_until


def test_a_stuck_step_is_a_fault_and_a_cancel_from_another_thread_aborts_it():
    rig, entered, release = Rig(), threading.Event(), threading.Event()
    rig.model.during_pass = lambda: (entered.set(), release.wait())
    loop = EngineLoop(rig.engine, lambda seconds: None)
    job = SequenceGroup("request", pack([10, 11]), 5, ())
    recorder = job.add_choice(0, Recorder(rig.clock)).listener
    loop.start()
    loop.submit(job)
    entered.wait()
    assert loop.fault(max_step_s=3600) is None
    assert "stuck" in loop.fault(max_step_s=0)

    loop.cancel(job)
    release.set()
    assert wait_until(lambda: recorder.outcomes) == [FinishReason.CANCELLED]
    assert rig.model.passes == []
    loop.stop(timeout_s=60)
    assert "died" in loop.fault(max_step_s=3600)
