"""Between the window and the store: every node's minutes, and each sample around a new fault."""

import math
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from gputui.core.model import Finding, Severity
from gputui.core.telemetry import Health
from gputui.diagnosis import peers
from gputui.diagnosis.node import Node
from gputui.diagnosis.renumbering import Renumbering
from gputui.diagnosis.window import Floats, Window
from gputui.store.frames.frames import BANDED, HOUR_S, MINUTE_S, SEAM_S, Condition, Frame
from gputui.store.frames.rollup import Minute
from gputui.store.telemetry import Retention, TelemetryStore

BEFORE_S = AFTER_S = 300
#: For the whole fleet. Warnings may take half, so that a critical fault still finds room.
CAPTURES_AN_HOUR = 64
_COPY_EVERY_TICKS = 20  # fewer than the shallowest window holds
_COPIES_A_TICK = 4
_PEERS_SAMPLED = 96
_CONDITIONS_KEPT = 64
_BACKLOG_MINUTES = 10
_BACKLOG_SAMPLES = 20_000
# Seconds over which to spread writing a minute's data, and compacting an hour's.
_WRITE_OVER_S, _COMPACT_OVER_S = 20, 600
_SWEEP_ON_AFTER_S = 10
_NOTHING_KNOWN = Condition().packed()

Named = tuple[str, Frame]


@dataclass
class _Capture:
    until: float
    copied_to: float
    due_at: float = 0.0


class _Conditions:
    """One node's state and findings over the last few minutes."""

    def __init__(self) -> None:
        self._log: deque[tuple[float, bytes]] = deque(maxlen=_CONDITIONS_KEPT)
        self._summary: object = None
        #: The node has been reviewed since its details were noted.
        self._may_differ = False

    def note(self, node: Node, now: float, *, in_detail: bool) -> None:
        """Counters and the wording of findings change all the time, and count only `in_detail`."""
        found = [(finding.key, finding.severity) for finding in node.findings]
        driver = node.health and node.health.driver
        summary = node.live, found, driver, node.inventory, node.scheduled, node.jobs, node.pause
        self._may_differ = summary == self._summary and not in_detail
        if self._may_differ:
            return
        self._summary, packed = summary, _condition(node).packed()
        if not self._log or self._log[-1][1] != packed:
            self._log.append((now, packed))

    def catch_up(self, node: Node, now: float, *, is_mirrored: bool) -> None:
        """Packs the condition again if it may have changed, and forgets the oldest."""
        # Each change of a node has it reviewed, unless the review is another monitor's.
        if self._may_differ or node.needs_review or is_mirrored or not self._log:
            self.note(node, now, in_detail=True)
        while len(self._log) > 1 and self._log[1][0] < now - BEFORE_S - MINUTE_S:
            self._log.popleft()

    def before(self, moment: float) -> bytes:
        return next((each for at, each in reversed(self._log) if at < moment), _NOTHING_KNOWN)


class TelemetryWriter:
    def __init__(
        self,
        footage: TelemetryStore,
        keep: Retention,
        nodes: Sequence[Node],
        window: Window,
        step_s: float,
    ) -> None:
        self._store, self._keep = footage, keep
        self._nodes, self._window, self._step_s = nodes, window, step_s
        self._conditions = [_Conditions() for _ in nodes]
        self._groups = np.full((len(nodes), 0), -1)
        self._minute: Minute | None = None
        self._ticks = 0
        self._mirrored: Collection[str] = ()
        self._captures: dict[int, _Capture] = {}
        self._captured: OrderedDict[tuple[int, tuple[str, str], Severity], float] = OrderedDict()
        self._begun_at: deque[float] = deque()
        # While the store fails, the oldest minutes and the latest samples are the ones to go.
        self._minutes: deque[Named] = deque(maxlen=_BACKLOG_MINUTES * len(nodes))
        self._samples: list[Named] = []
        self._compact_at = self._sweep_at = self._expire_at = 0.0

    def set_interval(self, step_s: float) -> None:
        self._step_s = step_s

    def renumber(self, moves: Renumbering) -> None:
        """After `end_minute`, and after the nodes have changed."""
        self._conditions = moves.items(self._conditions, _Conditions)
        self._groups, self._captures = moves.array(self._groups, -1), moves.keys(self._captures)
        self._captured = OrderedDict(
            ((moves.new_index[index], fault, severity), at)
            for (index, fault, severity), at in self._captured.items()
            if index in moves.new_index
        )
        room = max(len(self._minutes), _BACKLOG_MINUTES * len(self._nodes))
        self._minutes = deque(self._minutes, room)

    def end_minute(self, leaving: Collection[int], now: float) -> None:
        """Before the fleet changes, or the part of it that is written."""
        self._close_minute()
        for index in self._captures.keys() & leaving:
            self._copy(index, now)
            self._captures.pop(index, None)

    def set_mirrored(self, names: Collection[str], now: float) -> None:
        self.end_minute({i for i in self._captures if self._nodes[i].name in names}, now)
        self._mirrored = names

    def saw_review(self, node: Node, new_faults: Sequence[Finding], now: float) -> None:
        for fault in new_faults:
            if now - fault.since <= BEFORE_S:
                self._capture(node, fault.key, fault.severity, now)
        in_detail = node.index in self._captures
        self._conditions[node.index].note(node, self._slot(now), in_detail=in_detail)

    def saw_failed_check(self, node: Node, key: tuple[str, str], now: float) -> None:
        """A whole tranche may fail a check, so it counts against the limit as a warning does."""
        self._capture(node, key, Severity.WARNING, now)

    def saw_tick(self, now: float, live: NDArray[np.bool_], groups: NDArray[np.intp]) -> None:
        for _ in self.see_tick(now, live, groups):
            pass

    def see_tick(
        self, now: float, live: NDArray[np.bool_], groups: NDArray[np.intp]
    ) -> Iterator[None]:
        """Once the window has advanced and the nodes are judged. Peers share a group.

        It yields wherever it may be interrupted.
        """
        yield
        at, (hosts, gpus) = self._slot(now), self._window.latest()
        if self._minute and not self._continues(self._minute, at, gpus):
            self._close_minute()
        self._groups = groups
        self._minute = self._minute or Minute(at, hosts, gpus)
        self._minute.add(at + self._step_s, hosts, gpus, live)
        self._ticks += 1
        round_ticks = math.ceil(MINUTE_S / self._step_s)
        for node in self._nodes[self._ticks % round_ticks :: round_ticks]:
            yield
            self._conditions[node.index].catch_up(node, at, is_mirrored=node.name in self._mirrored)
        due = sorted((c.due_at, index) for index, c in self._captures.items() if c.due_at <= now)
        for _, index in due[:_COPIES_A_TICK]:
            yield
            if index in self._captures:
                self._copy(index, now)

    def take(self, now: float, *, last: bool) -> list[Named]:
        """The next share of what is to be written, or at the `last` all that has been seen."""
        if last:
            self._close_minute()
            for index in list(self._captures):
                self._copy(index, now)
        share = len(self._minutes) if last else self._share(_WRITE_OVER_S) + MINUTE_S
        taken, self._samples = self._samples, []
        return taken + [self._minutes.popleft() for _ in range(min(share, len(self._minutes)))]

    def put_back(self, frames: Sequence[Named]) -> None:
        minutes = [named for named in frames if named[1].step_s == MINUTE_S]
        self._minutes = deque([*minutes, *self._minutes], self._minutes.maxlen)
        samples = [*frames[: len(frames) - len(minutes)], *self._samples]
        self._samples = samples[:_BACKLOG_SAMPLES]

    def write(self, frames: Sequence[Named], now: float) -> None:
        """Blocks on the store."""
        self._store.add(frames)
        if now >= self._compact_at:
            busy = self._store.compact(self._keep, now, self._share(_COMPACT_OVER_S) + 1)
            self._compact_at = now if busy else now + MINUTE_S
        if now >= self._sweep_at:
            more = self._store.expire_events(self._keep, now)
            self._sweep_at = now + (_SWEEP_ON_AFTER_S if more else HOUR_S)
        if now >= self._expire_at:
            more = self._store.expire_the_rest(self._keep, now)
            self._expire_at = now + (_SWEEP_ON_AFTER_S if more else HOUR_S)

    def _share(self, over_s: float) -> int:
        return math.ceil(len(self._nodes) * self._step_s / over_s)

    def _slot(self, now: float) -> float:
        """The tick that agents sampled on, which is the same for every monitor."""
        return round(now // self._step_s * self._step_s, 3)

    def _continues(self, minute: Minute, at: float, gpus: Floats) -> bool:
        same = at // MINUTE_S == minute.began_at // MINUTE_S and gpus.shape == minute.shape
        return same and minute.began_at <= at <= minute.ended_at + SEAM_S

    def _close_minute(self) -> None:
        minute, self._minute = self._minute, None
        if minute is not None:
            end = minute.ended_at - self._step_s / 2
            frames = minute.frames(self._groups, [each.before(end) for each in self._conditions])
            named = zip((node.name for node in self._nodes), frames, strict=True)
            self._minutes.extend(each for each in named if each[0] not in self._mirrored)

    def _capture(self, node: Node, fault: tuple[str, str], severity: Severity, now: float) -> None:
        while self._begun_at and self._begun_at[0] < now - HOUR_S:
            self._begun_at.popleft()
        while self._captured and next(iter(self._captured.values())) < now - HOUR_S:
            self._captured.popitem(last=False)
        if (key := (node.index, fault, severity)) in self._captured:
            return  # it is flapping
        capture = self._captures.get(node.index)
        # A node's faults come in bursts, and one capture serves them all.
        if capture is None or capture.until < now + AFTER_S - MINUTE_S:
            critical = severity is Severity.CRITICAL
            if len(self._begun_at) >= CAPTURES_AN_HOUR // (1 if critical else 2):
                return
            self._begun_at.append(now)
            copied_to = capture.copied_to if capture else now - BEFORE_S
            self._captures[node.index] = _Capture(now + AFTER_S, copied_to)
        self._captured[key] = now

    def _copy(self, index: int, now: float) -> None:
        capture, window = self._captures[index], self._window
        times, hosts, gpus = window.since(capture.copied_to, index)
        bands = self._bands(index, capture.copied_to, len(times))
        conditions, name = self._conditions[index], self._nodes[index].name
        frames = [
            Frame.sample(
                at, self._step_s, host, own, band, conditions.before(at + self._step_s / 2)
            )
            for at, host, own, band in zip(map(self._slot, times), hosts, gpus, bands, strict=True)
        ]
        room = max(0, _BACKLOG_SAMPLES - len(self._samples))
        self._samples += [(name, frame) for frame in frames[:room]]
        capture.copied_to = max(times, default=capture.copied_to)
        capture.due_at = now + (_COPY_EVERY_TICKS - 0.5) * self._step_s
        if now >= capture.until:
            del self._captures[index]

    def _bands(self, index: int, since: float, ticks: int) -> Floats:
        """[tick, low or high, GPU, place in BANDED]"""
        bands = np.full((ticks, 2, self._window.width, len(BANDED)), np.nan, dtype=np.float32)
        own = self._groups[index]
        for group in np.unique(own[own >= 0]):
            nodes, gpus = np.nonzero(self._groups == group)
            # An odd stride, so that the sample is not the same slot of every node.
            stride = (len(nodes) // _PEERS_SAMPLED) | 1
            for place, metric in enumerate(BANDED):
                past = self._window.history(nodes[::stride], gpus[::stride], metric, since)
                edges = np.stack(peers.band(past), axis=1)
                bands[:, :, np.flatnonzero(own == group), place] = edges[:, :, None]
        return bands


def _condition(node: Node) -> Condition:
    return Condition(
        state=node.state,
        live=node.live,
        rack=node.rack,
        inventory=node.inventory,
        health=node.health and _steady(node.health),
        findings=node.findings,
        scheduled=node.scheduled,
        # The panels only count a job's nodes, and a large job's names would fill every frame.
        jobs=tuple(replace(job, nodes=("",) * len(job.nodes)) for job in node.jobs),
        pause=node.pause,
        repair=node.repair,
    )


def _steady(health: Health) -> Health:
    """Without each process's memory, which always changes and is in the GPU's own reading."""
    gpus = (
        replace(gpu, processes=tuple(replace(each, memory_mib=None) for each in gpu.processes))
        for gpu in health.gpus
    )
    return replace(health, gpus=tuple(gpus))


# Released names.
TelemetryRecorder = TelemetryWriter
