"""The collector process. It holds every SSH connection, so that no handshake stalls the screen."""

import asyncio
import contextlib
import gc
import os
import resource
import sys
import time
from collections import defaultdict, deque
from pathlib import Path

import msgspec
import uvloop

from gputui.fleet.link import Link
from gputui.fleet.liveness import Liveness, MonitorState
from gputui.fleet.messages import (
    Batch,
    Command,
    Event,
    Heartbeat,
    LinkDown,
    LinkUp,
    RetryNow,
    Samples,
    SetHosts,
    SetInterval,
    SetPaused,
    Start,
    frame,
    read_frame,
)
from gputui.fleet.ssh.packets import log_no_packets
from gputui.fleet.stream import Sample
from gputui.fleet.transport import Transport, transport_for
from gputui.node.bundling import BUNDLED_AT_S, bundled_ticks

_BATCH_S = 0.1
# The monitor decodes a batch in one go, and keys wait meanwhile.
_MOST_EVENTS, _RELEASED_PER_BATCH = 64, 1024
# Within a tick: after the agents have sampled, and before the monitor judges.
_RELEASE_AT_S = 0.45
# A timer may fire a little early, and would then be due again at once.
_TIMER_SLACK_S = 0.005
# When the monitor stops reading, samples are dropped first, and finally the collector exits.
_DROP_SAMPLES_BYTES = 4 << 20
_GIVE_UP_BYTES = 64 << 20


def _busy_s() -> float:
    """The total time that this thread has run or waited for a core."""
    try:
        ran_ns, waited_ns, _ = Path("/proc/thread-self/schedstat").read_bytes().split()
    except OSError:
        return time.thread_time()
    return (int(ran_ns) + int(waited_ns)) / 1e9


class Outbox:
    """Gathers the links' events and samples into a few batches a second."""

    def __init__(self, pipe: asyncio.WriteTransport) -> None:
        self._pipe = pipe
        self._events: list[Event] = []
        self._rows: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
        self._queues: dict[int, deque[Sample]] = {}
        self._flush_due = self._release_due = False
        self._busy_s = _busy_s()

    def event(self, event: Event) -> None:
        if isinstance(event, LinkUp | LinkDown):
            self.forget(event.node)
        self._events.append(event)
        if len(self._events) >= _MOST_EVENTS:
            self._flush(with_samples=self._monitor_keeps_up)
        else:
            self._flush_soon()

    def sample(self, node: int, sample: Sample) -> None:
        self.forget(node)
        self._rows[sample.gpus][node] = sample.row
        self._flush_soon()

    def queue(self, node: int, samples: list[Sample], most: int) -> None:
        if not self._release_due:
            self._release_soon()
        if node not in self._queues:
            self._queues[node] = deque(maxlen=most)  # a late bundle must not delay the next
        self._queues[node] += samples

    def forget(self, node: int) -> None:
        """Drops its queued samples."""
        self._queues.pop(node, None)

    def _release_soon(self) -> None:
        self._release_due = True
        wait_s = (_RELEASE_AT_S - time.time()) % BUNDLED_AT_S
        asyncio.get_running_loop().call_later(wait_s + _TIMER_SLACK_S, self._release)

    def _release(self) -> None:
        """The oldest queued sample of each node."""
        self._release_due, keeps_up = False, self._monitor_keeps_up
        for count, (node, queue) in enumerate(self._queues.items(), start=1):
            if queue:
                sample = queue.popleft()
                self._rows[sample.gpus][node] = sample.row
            if count % _RELEASED_PER_BATCH == 0 or count == len(self._queues):
                self._flush(with_samples=keeps_up)
        if self._queues:
            self._release_soon()

    @property
    def _monitor_keeps_up(self) -> bool:
        return self._pipe.get_write_buffer_size() < _DROP_SAMPLES_BYTES

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_later(_BATCH_S, self._flush_now)

    def _flush_now(self) -> None:
        self._flush_due = False
        self._flush(with_samples=self._monitor_keeps_up)

    def _flush(self, *, with_samples: bool) -> None:
        if self._pipe.get_write_buffer_size() > _GIVE_UP_BYTES or self._pipe.is_closing():
            os._exit(1)
        samples = [
            Samples(gpus, list(rows), b"".join(rows.values()))
            for gpus, rows in self._rows.items()
            if with_samples
        ]
        before_s, self._busy_s = self._busy_s, _busy_s()
        self._pipe.write(frame(Batch(time.time(), self._events, samples, self._busy_s - before_s)))
        self._events = []
        self._rows.clear()


class _Links(dict[int, Link]):
    """The links that run, by their numbers."""

    def __init__(self, tasks: asyncio.TaskGroup, outbox: Outbox) -> None:
        self._tasks, self._outbox = tasks, outbox
        self._running: dict[int, tuple[str, asyncio.Task[None]]] = {}

    def follow(self, settings: Start, transport: Transport) -> None:
        bundle_ticks = bundled_ticks(sum(map(bool, settings.hosts)))
        for node, host in enumerate(settings.hosts):
            if host and node not in self:
                self[node] = Link(node, settings, transport, self._outbox, bundle_ticks)
                self._running[node] = host, self._tasks.create_task(self[node].run())
            elif not host and node in self:
                del self[node]
                ended, task = self._running.pop(node)
                task.cancel()
                self._outbox.forget(node)
                transport.forget(ended)

    def set_monitor_state(self, state: MonitorState) -> None:
        for link in self.values():
            link.set_monitor_state(state)

    def retry_now(self) -> None:
        for link in self.values():
            link.retry_now()


async def _collect() -> None:
    loop = asyncio.get_running_loop()
    commands = asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(commands), sys.stdin)
    pipe, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout)
    outbox = Outbox(pipe)
    async with asyncio.TaskGroup() as tasks:
        links = _Links(tasks, outbox)
        liveness = Liveness(links.set_monitor_state)
        while (body := await read_frame(commands)) is not None:
            match msgspec.msgpack.decode(body, type=Command):
                case Start() as settings:
                    transport = transport_for(settings.ssh)
                    links.follow(settings, transport)
                case SetHosts() as change:
                    settings = msgspec.structs.replace(settings, **msgspec.structs.asdict(change))
                    links.follow(settings, transport)
                case SetPaused(nodes):
                    for node, link in links.items():
                        link.set_paused(node in nodes)
                case SetInterval(interval_s):
                    settings = msgspec.structs.replace(settings, interval_s=interval_s)
                    for link in links.values():
                        link.set_interval(interval_s)
                case Heartbeat(lease_s):
                    liveness.beat(lease_s)
                case RetryNow():
                    links.retry_now()
        # The kernel closes every socket and pipe at once, and each agent ends with its stdin.
        os._exit(0)


def raise_open_files_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


if __name__ == "__main__":
    raise_open_files_limit()
    log_no_packets()
    gc.freeze()
    gc.set_threshold(20_000)  # a fleet's connections are many objects, and long-lived
    os.nice(5)  # on a busy bastion the screen comes first
    uvloop.run(_collect())
