"""Sums slices of use over a period. What no slice covers is unrecorded."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from gputui.core.fault_columns import Floats
from gputui.core.text import DAY_S, WEEK_S
from gputui.core.usage_records import Label, Member, Slice, Use

By = Literal["user", "account", "node"]

_MOST_BARS = 48
_BAR_LENGTHS_S = (1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, DAY_S, 2 * DAY_S, WEEK_S)


class Hours(NamedTuple):
    """GPU-hours, in the order of `Use`."""

    busy: float = 0.0
    allocated_idle: float = 0.0
    free: float = 0.0
    out_of_service: float = 0.0
    unrecorded: float = 0.0

    @property
    def total(self) -> float:
        return sum(self)

    @property
    def recorded(self) -> float:
        return sum(self[: Use.UNRECORDED])

    @property
    def availability(self) -> float | None:
        """The share of the recorded hours that was in service."""
        return 1 - self.out_of_service / self.recorded if self.recorded else None

    @property
    def idle_share(self) -> float | None:
        """Of the allocated hours that could be read."""
        allocated = self.busy + self.allocated_idle
        return self.allocated_idle / allocated if allocated else None


class Totals(NamedTuple):
    hours: Hours
    #: Users and accounts have only the hours that were allocated to them. The largest is first.
    groups: dict[By, dict[str, Hours]]
    out_of_service_by_cause: dict[str, float]
    #: When each bar of a plot begins, and lastly when the period ends.
    edges: list[float]
    over_time: list[Hours]


def totals(
    slices: Iterable[Slice],
    members: Sequence[Member],
    labels: Mapping[int, Label],
    since: float,
    until: float,
) -> Totals:
    """A slice that the period cuts counts in proportion."""
    edges, uses = _edges(since, until), len(Use)
    nodes = max((member.id for member in members), default=0) + 1
    by_node, by_label = np.zeros(nodes * uses), np.zeros((max(labels, default=0) + 1) * uses)
    by_bar, covered_s = np.zeros((len(edges) - 1, uses)), np.zeros((len(edges) - 1, nodes))
    for began_at, ended_at, entries in slices:
        # A node or a label may have been stored since they were read.
        if entries["node"].max() >= nodes or entries["label"].max() * uses >= len(by_label):
            continue
        node, use = entries["node"].astype(np.intp), entries["use"].astype(np.intp)
        overlaps_s = np.diff(np.clip(edges, began_at, ended_at))
        gpus = entries["gpu_s"].astype(float) / (ended_at - began_at)
        gpu_s = gpus * overlaps_s.sum()
        np.add.at(by_node, node * uses + use, gpu_s)
        np.add.at(by_label, entries["label"].astype(np.intp) * uses + use, gpu_s)
        by_bar += np.outer(overlaps_s, np.bincount(use, gpus, uses))
        for bar in np.flatnonzero(overlaps_s):
            covered_s[bar, node] += overlaps_s[bar]  # once for a node, however many its entries

    missed_s = _missed_gpu_s(members, edges, covered_s)
    by_bar[:, Use.UNRECORDED] += missed_s.sum(axis=1)
    node_s, label_s = by_node.reshape(-1, uses), by_label.reshape(-1, uses)
    node_s[:, Use.UNRECORDED] += missed_s.sum(axis=0)
    held = [(label, label_s[key]) for key, label in labels.items() if label.user]
    causes = _grouped((label.cause, label_s[key]) for key, label in labels.items() if label.cause)
    return Totals(
        _hours(node_s.sum(axis=0)),
        {
            "user": _grouped((label.user, row) for label, row in held),
            "account": _grouped((label.account or "none", row) for label, row in held),
            "node": _grouped((member.name, node_s[member.id]) for member in members),
        },
        {cause: hours.out_of_service for cause, hours in causes.items()},
        edges.tolist(),
        list(map(_hours, by_bar)),
    )


def _missed_gpu_s(members: Sequence[Member], edges: Floats, covered_s: Floats) -> Floats:
    """By bar and node."""
    gpus, since, until = np.zeros((3, covered_s.shape[1]))
    for each in members:
        gpus[each.id], since[each.id], until[each.id] = each.gpus, each.since, each.until
    missed_s = np.diff(np.clip(edges[:, None], since, until), axis=0) - covered_s
    missed: Floats = np.where(missed_s > 1e-3, missed_s, 0) * gpus
    return missed


def _edges(since: float, until: float) -> Floats:
    """Bars of a round length, of which the first and the last may be cut short."""
    longer = (WEEK_S * 2**n for n in itertools.count(1))
    lengths = itertools.chain(_BAR_LENGTHS_S, longer)
    length_s = next(each for each in lengths if (until - since) / each <= _MOST_BARS)
    return np.concatenate(
        [[since], np.arange(since // length_s + 1, until / length_s) * length_s, [until]]
    )


def _grouped(rows: Iterable[tuple[str, Floats]]) -> dict[str, Hours]:
    sums: dict[str, Floats] = {}
    for key, row in rows:
        sums[key] = sums[key] + row if key in sums else row
    found = [(key, hours) for key, row in sums.items() if (hours := _hours(row)).total]
    return dict(sorted(found, key=lambda group: (-round(group[1].total, 3), group[0])))


def _hours(gpu_s: Floats) -> Hours:
    return Hours(*(gpu_s / 3600).tolist())
