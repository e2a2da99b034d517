"""Two simulated weeks of use, for the report."""

import itertools
import random
from collections.abc import Iterator

import numpy as np

from gputui.core.text import DAY_S
from gputui.core.usage_records import Entry, Label, Observed, Use
from gputui.core.vendors import vendor_named
from gputui.demo.scenario import GPUS, NodePlan
from gputui.usage.holdings import Holder, Holding, entries_of

_DAYS = 14
# A larger fleet gets fewer and longer slices.
_MOST_SLICES, _MOST_NODE_SLICES = 84, 8000
_CAUSES = ("gpu fault", "hbm fault", "{} fault", "maintenance")
_TEAMS = ("pretrain", "vision", "speech", "evals")


def simulated_usage(fleet: list[NodePlan], now: float) -> Iterator[Observed]:
    chance = random.Random(0)
    slices = max(_DAYS, min(_MOST_SLICES, _MOST_NODE_SLICES // len(fleet)))
    edges = np.linspace(now - _DAYS * DAY_S, now, slices + 1).tolist()
    for began_at, ended_at in itertools.pairwise(edges):
        seconds, demand, entries = ended_at - began_at, chance.uniform(0.7, 1), list[Entry]()
        for index, node in enumerate(fleet):
            team = len(_TEAMS) * index**2 // len(fleet) ** 2
            label = Label(_TEAMS[team], "research" if team % 2 else "product")
            holding = Holding(GPUS, (Holder(label, GPUS, GPUS),), Use.FREE)
            if chance.random() < 0.03:
                cause = chance.choice(_CAUSES).format(vendor_named(node.vendor).link_component)
                holding = Holding(GPUS, (), Use.OUT_OF_SERVICE, cause)
            elif team and chance.random() > demand:
                holding = Holding(GPUS, (), Use.FREE)
            busy_s = holding.allocated * seconds * chance.uniform(0.95 - 0.2 * team, 1)
            entries += entries_of(node.name, holding, seconds, busy_s, 0)
        yield Observed(began_at, ended_at, {node.name: GPUS for node in fleet}, entries)
