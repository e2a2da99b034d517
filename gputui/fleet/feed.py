"""The monitor's side of the collector process: starts it, reads it, restarts it if it dies."""

import asyncio
import contextlib
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping

import msgspec

from gputui.core.model import LinkProblem
from gputui.core.text import last_line
from gputui.core.timeslice import in_slices
from gputui.fleet.liveness import BEATS_PER_LEASE
from gputui.fleet.messages import (
    Batch,
    Command,
    Event,
    Heartbeat,
    LinkDown,
    Reported,
    RetryNow,
    Samples,
    SetHosts,
    SetInterval,
    SetPaused,
    Start,
    Undecoded,
    frame,
    read_frame,
)
from gputui.fleet.stream import report_in

LEASE_S = 60.0
_RESTART_AFTER_S = 2.0
_EXIT_WITHIN_S = 2.0
_EVENTS_AT_ONCE = 8
_decode_batch = msgspec.msgpack.Decoder(Batch).decode


class Feed:
    def __init__(self, settings: Start, receive: Callable[[Batch], None]) -> None:
        self._settings = settings
        self._receive = receive
        self._commands: asyncio.StreamWriter | None = None
        #: By the collector's number for each link, its node's index. None while they are equal.
        self._indices: dict[int, int] | None = None
        self._has_links, self._was_ended = asyncio.Event(), False
        if settings.hosts:
            self._has_links.set()

    def renumber(self, new_index: Mapping[int, int]) -> None:
        """Nodes have moved, or left. Call `set_nodes` next."""
        self._indices = {link: new_index[i] for link, i in self._links().items() if i in new_index}

    def set_nodes(self, hosts: Mapping[int, str], paused: frozenset[int], every: int) -> None:
        """Links to these nodes, by index, and to no others. A link that stays is not touched."""
        before = self._settings.hosts
        indices = {link: i for link, i in self._links().items() if hosts.get(i) == before[link]}
        listed = [host if link in indices else "" for link, host in enumerate(before)]
        if self._commands is None and not indices:
            listed = []
        for index in sorted(hosts.keys() - indices.values()):
            indices[len(listed)] = index
            listed.append(hosts[index])
        is_plain = len(indices) == len(listed) and all(k == i for k, i in indices.items())
        self._indices = None if is_plain and len(listed) >= len(before) else indices
        paused = self._links_of(paused)
        self._settings = msgspec.structs.replace(
            self._settings, hosts=listed, paused=paused, timings_every=every
        )
        self._send(SetHosts(listed, paused, every))
        if indices:
            self._has_links.set()
        else:
            self._has_links.clear()
            if self._commands is not None:
                self._was_ended = True
                self._commands.close()  # the collector ends, and its agents with it

    def _links(self) -> dict[int, int]:
        if self._indices is None:
            return {link: link for link in range(len(self._settings.hosts))}
        return self._indices

    def _links_of(self, nodes: frozenset[int]) -> frozenset[int]:
        return (
            frozenset(link for link, i in self._links().items() if i in nodes) if nodes else nodes
        )

    def _pass_on(self, batch: Batch) -> None:
        self._receive(batch if self._indices is None else _renumbered(batch, self._indices))

    def set_paused(self, nodes: frozenset[int]) -> None:
        nodes = self._links_of(nodes)
        if nodes != self._settings.paused:
            self._settings = msgspec.structs.replace(self._settings, paused=nodes)
            self._send(SetPaused(nodes))

    def set_interval(self, interval_s: float) -> None:
        self._settings = msgspec.structs.replace(self._settings, interval_s=interval_s)
        self._send(SetInterval(interval_s))

    def retry_now(self) -> None:
        self._send(RetryNow())

    async def run(self) -> None:
        while await self._has_links.wait():
            try:
                if (message := await self._run_collector()) is None:
                    continue
            except OSError as error:  # no memory, descriptor or disk to start it with
                message = error.strerror or str(error)
            problem = LinkProblem(
                "stream",
                "gputui's collector process ended" + (f": {message}" if message else ""),
                "It is being restarted. If this repeats, check this host's memory and /tmp.",
            )
            events: list[Event] = [LinkDown(n, problem) for n in self._links().values()]
            self._receive(Batch(time.time(), events, []))
            await asyncio.sleep(_RESTART_AFTER_S)

    async def _run_collector(self) -> str | None:
        """Returns its last words, or None if it ended because it had no link left."""
        with tempfile.TemporaryFile() as errors:
            collector = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "gputui.fleet.collector"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
                start_new_session=True,  # with no terminal, no helper can prompt behind the UI
            )
            assert collector.stdin is not None
            assert collector.stdout is not None
            self._commands, self._was_ended = collector.stdin, False
            heartbeats = asyncio.create_task(self._keep_beating())
            try:
                self._send(self._settings)
                if not self._has_links.is_set():
                    return None
                spent_s = 0.0
                while (body := await read_frame(collector.stdout)) is not None:
                    spent_s = await in_slices(map(self._pass_on, _pieces(body)), spent_s)
                if self._was_ended:
                    return None
            finally:
                heartbeats.cancel()
                self._commands = None
                collector.stdin.close()
                await _wait_for_exit(collector)
            errors.seek(max(0, errors.seek(0, 2) - 2048))
            return last_line(errors.read())

    async def _keep_beating(self) -> None:
        while True:
            self._send(Heartbeat(LEASE_S))
            await asyncio.sleep(LEASE_S / BEATS_PER_LEASE)

    def _send(self, command: Command) -> None:
        if self._commands is not None and not self._commands.is_closing():
            self._commands.write(frame(command))


def _renumbered(batch: Batch, indices: Mapping[int, int]) -> Batch:
    """With nodes' indices for links' numbers, and without what came over links that have ended."""
    events = [
        msgspec.structs.replace(event, node=indices[event.node])
        for event in batch.events
        if event.node in indices
    ]
    samples = []
    for each in batch.samples:
        nodes, rows = [indices[link] for link in each.nodes if link in indices], each.rows
        if len(nodes) < len(each.nodes):
            size = len(rows) // len(each.nodes)
            starts = (place * size for place, link in enumerate(each.nodes) if link in indices)
            rows = b"".join(each.rows[start : start + size] for start in starts)
        if nodes:
            samples.append(Samples(each.gpus, nodes, rows))
    return msgspec.structs.replace(batch, events=events, samples=samples)


def _pieces(body: bytes) -> Iterator[Batch]:
    """Splits a batch. The samples come last, so that none arrives before its node's reports."""
    batch = _decode_batch(body)
    for first in range(0, len(batch.events), _EVENTS_AT_ONCE):
        events = batch.events[first : first + _EVENTS_AT_ONCE]
        yield Batch(batch.at, list(map(_decoded, events)), [])
    yield msgspec.structs.replace(batch, events=[])


def _decoded(event: Event) -> Event:
    if isinstance(event, Undecoded) and (report := report_in(event.line)) is not None:
        return Reported(event.node, report)
    return event


async def _wait_for_exit(collector: asyncio.subprocess.Process) -> None:
    assert collector.stdout is not None
    try:
        async with asyncio.timeout(_EXIT_WITHIN_S):
            await collector.stdout.read()
            await collector.wait()
    except TimeoutError:
        with contextlib.suppress(ProcessLookupError):
            collector.kill()
