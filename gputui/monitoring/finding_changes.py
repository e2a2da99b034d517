"""The one place that works out that a finding began, worsened or ended."""

from collections.abc import Container, Iterable
from enum import StrEnum
from typing import NamedTuple

from gputui.core.model import Finding, Severity
from gputui.store.records import FLEET, FaultKey

#: Longer than any rule needs to find a problem that was there all along.
SETTLED_AFTER_S = 45


class Change(StrEnum):
    BEGAN = "began"
    WORSENED = "worsened"
    ENDED = "ended"


class FindingChange(NamedTuple):
    change: Change
    node: str
    finding: Finding
    at: float

    @property
    def key(self) -> FaultKey:
        return FaultKey(self.node, *self.finding.key)


class _Active(NamedTuple):
    finding: Finding
    first_seen_at: float


def has_worsened(before: Finding, after: Finding) -> bool:
    return after.severity.rank < before.severity.rank


class FindingTracker:
    """The findings that need attention, which is all but info."""

    def __init__(self) -> None:
        self._active: dict[str, dict[tuple[str, str], _Active]] = {}
        self._inherited: set[FaultKey] = set()
        self._settled_at = 0.0

    def first_seen_at(self, node: str, finding: Finding) -> float | None:
        active = self._active.get(node, {}).get(finding.key)
        return active.first_seen_at if active else None

    def hand_over(self, nodes: Container[str], now: float) -> None:
        """For a new monitor. No finding ends because its node left, or has not answered yet."""
        self._active = {n: each for n, each in self._active.items() if n == FLEET or n in nodes}
        self._inherited = {FaultKey(n, *key) for n, each in self._active.items() for key in each}
        self._settled_at = now + SETTLED_AFTER_S

    def forget(self, node: str) -> None:
        """It has left the fleet, which ends none of its findings."""
        self._active.pop(node, None)
        self._inherited = {key for key in self._inherited if key.node != node}

    def overdue(self, now: float) -> set[str]:
        """The nodes to update now, since an inherited finding of theirs has not shown again."""
        return {key.node for key in self._inherited} if now >= self._settled_at else set()

    def update(self, node: str, findings: Iterable[Finding], now: float) -> list[FindingChange]:
        before = self._active.pop(node, {})
        current = {f.key: f for f in findings if f.severity is not Severity.INFO}
        after, changes = {}, []
        for key, finding in current.items():
            if (was := before.get(key)) is None:
                changes.append(FindingChange(Change.BEGAN, node, finding, now))
            elif has_worsened(was.finding, finding):
                changes.append(FindingChange(Change.WORSENED, node, finding, now))
            was = was or _replaced_by(finding, (a for k, a in before.items() if k not in current))
            after[key] = _Active(finding, was.first_seen_at if was else now)
        for key, was in before.items():
            is_awaited = FaultKey(node, *key) in self._inherited and now < self._settled_at
            if key not in current and is_awaited:
                after[key] = was
                continue
            self._inherited.discard(FaultKey(node, *key))
            if key not in current:
                changes.append(FindingChange(Change.ENDED, node, was.finding, now))
        if after:
            self._active[node] = after
        return changes


def _replaced_by(finding: Finding, ended: Iterable[_Active]) -> _Active | None:
    """A node that was stale and is now unreachable has given no data the whole time."""
    alike = (each for each in ended if each.finding.blind and each.finding.part == finding.part)
    return next(alike, None) if finding.blind else None
