"""Turns a recorder's monitor into frames: a snapshot for a new client, and each tick's changes."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from gputui.diagnosis.node import Node
from gputui.monitoring.sharing import frames
from gputui.monitoring.sharing.frames import Array, Frame, NodeFields

if TYPE_CHECKING:
    from gputui.monitoring.monitor import Monitor

_FIELDS = tuple(NodeFields.__annotations__)
_REPLACED = _FIELDS[: _FIELDS.index("ports_seen_active")]
_EDITED = _FIELDS[len(_REPLACED) : _FIELDS.index("events")]
_replaced, _edited = operator.attrgetter(*_REPLACED), operator.attrgetter(*_EDITED)
_NODES_A_FRAME = 32
# A baseline changes without a review, so each node is also compared once in this many ticks.
_TICKS_PER_ROUND = 120

Values = tuple[object, ...]


def _values_of(node: Node) -> Values:
    copies = [each.copy() for each in _edited(node)]
    return *_replaced(node), *copies, tuple(node.events), node.counters.history()


class Publisher:
    """Its generators may be interrupted at each frame."""

    def __init__(self, monitor: "Monitor", destinations: Mapping[str, str]) -> None:
        self._monitor, self._destinations = monitor, destinations
        #: Each node as the clients have it. A snapshot is of these, so that no change is missed.
        self._sent: dict[str, Values] = {}
        self._hosts, self._resolved = monitor.hosts, len(destinations)
        self._ticked_at, self._ticks = monitor.ticked_at, 0
        self._reading, self._job_reviews = monitor.scheduler_reading, monitor.job_reviews
        monitor.reviewed.clear()

    def snapshot(self) -> Iterator[Frame]:
        monitor = self._monitor
        fleet, tick, nodes = self._fleet(), self._tick(), list(monitor.nodes)
        jobs = self._jobs()
        yield fleet
        for some in _batches(nodes):
            for node in some:
                if node.name not in self._sent:
                    self._sent[node.name] = _values_of(node)
            yield frames.Updates({n.name: _changed(self._sent[n.name], None) for n in some})
        if monitor.scheduler_reading is not None:
            yield monitor.scheduler_reading
        yield tick
        yield from jobs

    def history(self, hosts: Mapping[str, str]) -> Iterator[Frame]:
        """It ends early if the fleet is no longer `hosts`, since its rows would not match."""
        monitor = self._monitor
        ticks, points = monitor.window.newest_first(), monitor.jobs.node_traces.newest_first()
        next(ticks, None)  # the snapshot had the newest of each
        earlier = iter(points[1:])
        while monitor.hosts is hosts:
            tick, point = next(ticks, None), next(earlier, None)
            if tick is None and point is None:
                return
            if tick is not None:
                yield frames.EarlierTick(tick[0], Array.of(tick[1]), Array.of(tick[2]))
            if point is not None and monitor.hosts is hosts:
                yield frames.EarlierPoints(Array.of(point))

    def changes(self) -> Iterator[Frame]:
        """Since the last call."""
        monitor = self._monitor
        if monitor.ticked_at != self._ticked_at:
            yield from self._changes_of_tick()
        yield from self._new_reading()

    def _new_reading(self) -> Iterator[Frame]:
        """One that changes the fleet goes just before that fleet's tick, so both change as one."""
        monitor = self._monitor
        reading = monitor.scheduler_reading
        if reading is not None and reading is not self._reading and monitor.hosts is self._hosts:
            self._reading = reading
            yield reading

    def _changes_of_tick(self) -> Iterator[Frame]:
        monitor = self._monitor
        self._ticked_at, self._ticks = monitor.ticked_at, self._ticks + 1
        due = {n.name: n for n in monitor.nodes[self._ticks % _TICKS_PER_ROUND :: _TICKS_PER_ROUND]}
        due |= {name: monitor.by_name[name] for name in monitor.reviewed & monitor.by_name.keys()}
        monitor.reviewed.clear()
        tick, jobs = self._tick(), iter(list[Frame]())
        if monitor.job_reviews != self._job_reviews:
            self._job_reviews, jobs = monitor.job_reviews, self._jobs()
        # A node that joins is sent whole, even if one client's snapshot had it already.
        joined = set() if monitor.hosts is self._hosts else monitor.hosts.keys() - self._hosts
        if monitor.hosts is not self._hosts or len(self._destinations) != self._resolved:
            self._hosts, self._resolved = monitor.hosts, len(self._destinations)
            self._sent = {name: each for name, each in self._sent.items() if name in self._hosts}
            due |= {name: monitor.by_name[name] for name in joined}
            yield self._fleet()
        for some in _batches(list(due.values())):
            updates = {}
            for node in some:
                before = None if node.name in joined else self._sent.get(node.name)
                self._sent[node.name] = _values_of(node)
                if fields := _changed(self._sent[node.name], before):
                    updates[node.name] = fields
            if updates:
                yield frames.Updates(updates)
        yield from self._new_reading()
        yield tick
        yield from jobs

    def _fleet(self) -> frames.Fleet:
        hosts = self._monitor.hosts
        return frames.Fleet({name: self._destinations.get(host) for name, host in hosts.items()})

    def _tick(self) -> frames.Tick:
        monitor = self._monitor
        hosts, gpus = monitor.window.latest()
        return frames.Tick(
            monitor.ticked_at,
            monitor.interval_s,
            Array.of(np.array([node.live for node in monitor.nodes])),
            Array.of(monitor.window.sampled_at),
            Array.of(hosts),
            Array.of(gpus),
            Array.of(monitor.rule_engine.groups.astype(np.int32)),
            monitor.notices,
        )

    def _jobs(self) -> Iterator[Frame]:
        board = self._monitor.jobs
        newest = next(iter(board.node_traces.newest_first()), None)
        done = frames.JobsDone(
            board.trace_interval_s,
            None if newest is None else Array.of(newest),
            {name: list(files) for name, files in board.invalid_files.items() if files},
        )
        updates = (frames.JobUpdate(r, Array.of(board.job_trace(r.key))) for r in board.reports)
        return itertools.chain(updates, [done])


def _changed(values: Values, before: Values | None) -> NodeFields:
    if before is None:
        return cast("NodeFields", dict(zip(_FIELDS, values, strict=True)))
    triples = zip(_FIELDS, values, before, strict=True)
    return cast(
        "NodeFields", {key: new for key, new, old in triples if new is not old and new != old}
    )


def _batches(nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    return (nodes[first : first + _NODES_A_FRAME] for first in range(0, len(nodes), _NODES_A_FRAME))
