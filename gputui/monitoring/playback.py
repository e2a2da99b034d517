"""One node's past, as the replay screen and command read it from the store."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gputui.core.history_records import Fault
from gputui.core.model import KernelEvent
from gputui.core.text import DAY_S
from gputui.diagnosis.node import Node
from gputui.diagnosis.window import Floats, Window
from gputui.node.wire import GpuMetric
from gputui.store.frames.frames import BANDED, HOUR_S, MEAN, Condition, Frame, Resolution, Span
from gputui.store.records import JobInterval
from gputui.store.store import Store

_CHART_FRAMES = 150
_EVENTS_SHOWN, _MOST_EVENTS = 50, 5000
# A rule may watch this long before it raises a finding, which it then dates from the first sign.
_RAISED_WITHIN_S = 180
_FOREVER_S = 1e11


class ReplayMoment(NamedTuple):
    """The node at one moment."""

    at: float
    #: None in a gap. The node and the window then hold nothing.
    frame: Frame | None
    node: Node
    window: Window
    events: list[KernelEvent]
    #: What the failure history has open at this moment.
    faults: list[Fault]
    stints: list[JobInterval]

    @property
    def job_intervals(self) -> list[JobInterval]:
        return self.stints  # the field keeps its released name


class Playback:
    """Its calls block on the store."""

    def __init__(self, store: Store, node: str) -> None:
        self.node = node
        self._store, self._telemetry = store, store.telemetry
        #: Oldest first.
        self.faults = store.faults.of_node(node)
        #: The finest resolution to show.
        self.finest = Resolution.SAMPLE

    def frame_at(self, at: float) -> Frame | None:
        for resolution in self._resolutions():
            if frames := self._telemetry.frames(self.node, resolution, at, at):
                return frames[-1]
        return None

    def moment(self, at: float) -> ReplayMoment:
        return self.moment_of(self.frame_at(at), at)

    def moment_of(self, frame: Frame | None, at: float) -> ReplayMoment:
        since, until = (frame.began_at, frame.ended_at) if frame else (at, at + 1)
        node, window = Node(self.node, 0), Window(1)
        if frame is not None:
            condition = Condition.unpacked(frame.condition)
            for field in condition.__struct_fields__:
                setattr(node, field, getattr(condition, field))
            row = np.concatenate([frame.hosts[MEAN], frame.gpus[MEAN].ravel()])
            window.put([0], frame.gpus.shape[1], row.tobytes(), at)
        jobs = {job.id for job in node.jobs} | {node.job_on(gpu) for gpu in range(len(node.gpus))}
        return ReplayMoment(
            at,
            frame,
            node,
            window,
            self._store.kernel_events_before(self.node, until - DAY_S, until, _EVENTS_SHOWN),
            self.faults_in(since, until),
            self._store.jobs.during([job for job in jobs if job], since, until),
        )

    def faults_in(self, since: float, until: float) -> list[Fault]:
        return [fault for fault in self.faults if fault.started_at < until and _end(fault) >= since]

    def events(self, since: float, until: float) -> list[KernelEvent]:
        return self._store.kernel_events_between(self.node, since, until, _MOST_EVENTS)

    def chart_frames(self, frame: Frame) -> list[Frame]:
        """What a chart that ends with this frame shows."""
        since = frame.began_at - _CHART_FRAMES * frame.step_s
        return self._telemetry.frames(self.node, frame.resolution, since, frame.began_at)

    def spans(self, since: float, until: float) -> dict[Resolution, list[Span]]:
        return {each: self._telemetry.spans(self.node, each, since, until) for each in Resolution}

    def frames(self, since: float, until: float) -> Iterator[Frame]:
        """In order, each time at the finest resolution that it has."""
        at, last = since, None
        while at <= until:
            frame = self.frame_at(at)
            if frame is not None and (last is None or frame[:2] != last[:2]):
                yield (last := frame)
            if (at_next := self.step(at, 1)) is None:
                return
            at = at_next

    def step(self, at: float, way: int) -> float | None:
        """The time of the next frame (`way` 1) or the previous (-1), over gaps. None at the end."""
        here = self.frame_at(at)
        stops = []
        for resolution in self._resolutions():
            own = here is not None and here.resolution is resolution
            start = here.began_at if here and own and way < 0 else at
            if frame := self._telemetry.nearest(self.node, resolution, start, way):
                stops.append(frame.began_at)
        return min(stops, key=lambda stop: way * stop, default=None)

    def edge(self, way: int) -> float | None:
        """The time of the last frame, or of the first."""
        return self.step(way * _FOREVER_S, -way)

    def first_visible_at(self, at: float) -> float:
        """`at`, or if a fault began then, the first sample in which it shows."""
        began = {(f.part, f.rule) for f in self.faults if abs(f.started_at - at) < 1e-3}
        until = at + _RAISED_WITHIN_S
        frames = self._telemetry.frames(self.node, Resolution.SAMPLE, at, until) if began else []
        for packed, alike in itertools.groupby(frames, key=lambda frame: frame.condition):
            if began & {finding.key for finding in Condition.unpacked(packed).findings}:
                return max(at, next(alike).began_at)
        return at

    def next_fault(self, at: float, way: int) -> float | None:
        for fault in self.faults if way > 0 else reversed(self.faults):
            near = way * (fault.started_at - at) > -_RAISED_WITHIN_S
            if near and way * ((visible_at := self.first_visible_at(fault.started_at)) - at) > 0:
                return visible_at
        return None

    # Released names.
    scene, scene_of, landing, trail = moment, moment_of, first_visible_at, chart_frames

    def _resolutions(self) -> list[Resolution]:
        return list(itertools.dropwhile(lambda each: each is not self.finest, Resolution))


def curves(trail: Sequence[Frame], gpu: int, metric: GpuMetric) -> Floats:
    """[own mean, peers' low or peers' high, step], ending with the last frame. NaN in gaps."""
    lines = np.full((3, _CHART_FRAMES), np.nan, dtype=np.float32)
    step_s = trail[-1].step_s if trail else HOUR_S
    for frame in trail:
        back = _step_number(trail[-1], step_s) - _step_number(frame, step_s)
        if back < _CHART_FRAMES and gpu < frame.gpus.shape[1]:
            lines[0, -1 - back] = frame.gpus[MEAN, gpu, metric]
            if metric in BANDED:
                lines[1:, -1 - back] = frame.bands[:, gpu, BANDED.index(metric)]
    return lines


def _step_number(frame: Frame, step_s: float) -> int:
    return math.floor((frame.began_at + 0.01) / step_s)


def _end(fault: Fault) -> float:
    return math.inf if fault.open else fault.ended_at or fault.started_at


# Released names.
Scene = ReplayMoment
