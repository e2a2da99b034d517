"""In a large fleet samples travel in bundles, and still reach the monitor one a tick."""

import asyncio
import struct
from types import SimpleNamespace

import pytest

from gputui.core.telemetry import Health
from gputui.fleet import collector, feed, problems
from gputui.fleet.link import _Session
from gputui.fleet.messages import Batch, LinkDown, LinkUp, Reported
from gputui.node.bundling import Bundler, bundled_ticks
from gputui.node.wire import MARKER, HostMetric, packed_sample

HEALTH = b'{"type":"health","driver":"failed"}\n'


def sample(value):
    return packed_sample([value] * len(HostMetric))


class Way:
    """From an agent's bytes to what the monitor receives, with ticks that the test gives."""

    def __init__(self):
        self.events, self._values, self.unread = [], [], 0
        pipe = SimpleNamespace(
            write=self._write, get_write_buffer_size=lambda: self.unread, is_closing=lambda: False
        )
        self.outbox = collector.Outbox(pipe)
        self.session = _Session(0, None, self.outbox, defers_reports=True)
        self.session.queued_ticks = 3
        self.session.output_received(MARKER)

    def tick(self, data=b""):
        if data:
            self.session.output_received(data)
        self.outbox._release()
        values, self._values = self._values, []
        return values

    def _write(self, framed):
        for batch in feed._pieces(framed[4:]):
            self.events += batch.events
            self._values += [struct.unpack_from("f", each.rows)[0] for each in batch.samples]


@pytest.fixture
def way(monkeypatch):
    loop = SimpleNamespace(call_later=lambda *_: None)
    monkeypatch.setattr(collector, "asyncio", SimpleNamespace(get_running_loop=lambda: loop))
    return Way()


@pytest.mark.parametrize(("nodes", "ticks"), [(1, 1), (1999, 1), (2000, 2), (4096, 3), (99999, 3)])
def test_only_a_large_fleet_is_bundled(nodes, ticks):
    assert bundled_ticks(nodes) == ticks


def test_only_a_bare_sample_waits():
    bundler = Bundler(3)
    ticks = [sample(1), sample(2), sample(3), sample(4), HEALTH + sample(5), HEALTH + sample(6)]
    sent = [bundler.to_send(tick, 1.0) for tick in ticks]
    assert sent == [b"", b"", b"".join(ticks[:3]), b"", ticks[3] + ticks[4], ticks[5]]
    assert bundler.to_send(ticks[0], 2.0) == Bundler(1).to_send(ticks[0], 1.0) == ticks[0]


@pytest.mark.parametrize("reports_at", [(), (4,), (6, 7), (3, 8, 9, 14)])
def test_every_sample_arrives_on_a_tick_of_its_own_whenever_reports_cut_a_bundle(way, reports_at):
    bundler = Bundler(3)
    ticks = [HEALTH * (n in reports_at) + sample(n) for n in range(20)]
    received = [way.tick(bundler.to_send(tick, 1.0)) for tick in ticks]
    assert received == [[], [], *([n] for n in range(18))]


def test_a_report_does_not_wait_behind_queued_samples(way):
    assert way.tick(sample(1) + sample(2) + HEALTH + sample(3)) == [1]
    assert way.events == [LinkUp(0, ""), Reported(0, Health("failed"))]


def test_a_late_bundle_delays_no_later_one(way):
    assert way.tick(b"".join(map(sample, range(6)))) == [3]


async def test_garbled_reports_are_counted_though_the_collector_did_not_decode_them(way, fleet):
    way.tick(b'{"type":"health","driver":"sideways"}\n' * 5 + sample(1))
    fleet.receive(Batch(fleet.now, way.events, []))
    assert fleet.nodes[0].garbled_lines == 5


def test_queued_samples_end_with_their_link(way):
    assert way.tick(sample(1) + sample(2) + sample(3)) == [1]
    way.outbox.event(LinkDown(0, problems.STALLED))
    assert way.tick() == []


def test_at_a_slower_interval_the_queue_gives_way_to_the_newest_sample(way):
    assert way.tick(sample(1) + sample(2) + sample(3)) == [1]
    way.session.queued_ticks = 1
    way.session.output_received(sample(4))
    way.outbox._flush_now()
    assert way.tick() + way.tick() == [4]


def test_samples_are_dropped_while_the_monitor_does_not_read(way):
    way.unread = collector._DROP_SAMPLES_BYTES
    assert way.tick(sample(1) + HEALTH + sample(2)) == []
    assert way.events[-1] == Reported(0, Health("failed"))


async def test_queued_samples_are_released_by_the_clock(monkeypatch):
    monkeypatch.setattr(collector, "BUNDLED_AT_S", 0.01)
    frames = asyncio.Queue()
    pipe = SimpleNamespace(
        write=frames.put_nowait, get_write_buffer_size=lambda: 0, is_closing=lambda: False
    )
    session = _Session(0, None, collector.Outbox(pipe), defers_reports=True)
    session.queued_ticks, values = 3, []
    session.output_received(MARKER + sample(1) + sample(2) + sample(3))
    while len(values) < 3:
        [*_, batch] = feed._pieces((await frames.get())[4:])
        values += [struct.unpack_from("f", each.rows)[0] for each in batch.samples]
    assert values == [1, 2, 3]
