"""In a large fleet samples travel in pairs, and still reach the monitor one a tick."""

import asyncio
import struct
from types import SimpleNamespace

import msgspec

from gputui.fleet import collector
from gputui.fleet.link import _Session
from gputui.fleet.messages import Batch
from gputui.node.pairing import Pairing
from gputui.node.wire import MARKER, HostMetric, packed_sample

HEALTH = b'{"type":"health","driver":"failed"}\n'
TIMINGS = b'{"type":"timings","ranks":[]}\n'


def sample(value):
    return packed_sample([value] * len(HostMetric))


def test_only_a_tick_that_cannot_hold_a_fault_waits():
    pairing = Pairing(True)
    ticks = [sample(1), sample(2), TIMINGS + sample(3), HEALTH + sample(4), HEALTH + sample(5)]
    sent = [pairing.to_send(tick, 1.0) for tick in ticks]
    assert sent == [b"", ticks[0] + ticks[1], b"", ticks[2] + ticks[3], ticks[4]]
    assert pairing.to_send(ticks[0], 2.0) == Pairing(False).to_send(ticks[0], 1.0) == ticks[0]


async def test_the_second_of_a_pair_comes_in_a_later_batch_unless_a_fault_is_with_it(monkeypatch):
    monkeypatch.setattr(collector, "_BATCH_S", 0)
    monkeypatch.setattr(collector, "until_next_tick_s", lambda _: 0.01)
    values = asyncio.Queue()

    def write(framed):
        for samples in msgspec.msgpack.decode(framed[4:], type=Batch).samples:
            values.put_nowait(struct.unpack_from("f", samples.rows)[0])

    pipe = SimpleNamespace(write=write, get_write_buffer_size=lambda: 0, is_closing=lambda: False)
    session = _Session(0, None, collector.Outbox(pipe), is_paired=True)
    session.output_received(MARKER + sample(1) + TIMINGS + sample(2))
    assert [await values.get(), await values.get()] == [1, 2]
    session.output_received(sample(3) + HEALTH + sample(4))
    assert await values.get() == 4
