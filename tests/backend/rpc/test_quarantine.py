import pytest

from evenstream.errors import QUARANTINED, Unavailable
from evenstream_backend.rpc.quarantine import CLEARING_TOKENS, Quarantine
from evenstream_backend.rpc.tracker import Call


async def test_a_suspect_keeps_the_turn_until_it_has_written_enough_or_ended():
    quarantine = Quarantine(patience_s=0.01)
    first, second, third = (Call("Generate", name, "", {}, 0) for name in "abc")

    async def is_kept_out(call):
        with pytest.raises(Unavailable) as refusal:
            await quarantine.take_turn(call)
        return refusal.value.code == QUARANTINED

    await quarantine.take_turn(first)
    quarantine.tokens_written(first, [0] * (CLEARING_TOKENS - 1), None)
    quarantine.tokens_written(third, [0] * CLEARING_TOKENS, None)
    assert await is_kept_out(second)

    quarantine.tokens_written(first, [0], None)
    await quarantine.take_turn(second)
    quarantine.call_ended(first)
    assert await is_kept_out(third)

    quarantine.call_ended(second)
    await quarantine.take_turn(third)
