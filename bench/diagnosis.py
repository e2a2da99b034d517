"""Plants faults in simulated fleets, and scores what the diagnosis says of them and of the rest."""

import argparse
import json
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import job_verdicts
import longhorn
from simulated.background import everyday_life
from simulated.faults import KINDS, REAL_SHAPE_KINDS, Kind
from simulated.hardware import MODELS, RACK_NODES, REAL_SHAPES, Model
from simulated.world import CABLED_PORTS, World

from gputui.core.model import Finding
from gputui.diagnosis import engine
from gputui.history.statistics import rate

#: Faults are planted at least this long before the end.
_FIND_WITHIN_S = 420
#: How long a node is watched for wrong advice once its fault is found.
_WATCHED_ON_S = 30


class Trial(NamedTuple):
    nodes: int
    seconds: int
    interval_s: int = 1
    kinds: Sequence[Kind] = ()
    models: Sequence[Model] = MODELS
    #: No fault is planted before this.
    settle_s: int = 60


# Two nodes of a model are too few to be peers, so a GPU is first given time to have a past.
_FEW_PEERS = Trial(2 * len(REAL_SHAPES), 1200, 1, REAL_SHAPE_KINDS, REAL_SHAPES, 400)
QUICK = [Trial(96, 500, kinds=KINDS), _FEW_PEERS]
FULL = [
    *[Trial(256, 600, kinds=KINDS)] * 8,
    Trial(1024, 1800),
    Trial(1024, 3 * 3600, 5),
    *[_FEW_PEERS] * 8,
    Trial(256, 3 * 3600, 5, models=REAL_SHAPES),
    Trial(2 * len(REAL_SHAPES), 12 * 3600, 5, models=REAL_SHAPES),
]


@dataclass
class Fault:
    kind: Kind
    nodes: range
    part: str
    at: float
    found_after_s: float | None = None

    def is_named_by(self, finding: Finding) -> bool:
        rules = self.kind.name.partition(",")[0], *self.kind.also
        return finding.rule in rules and finding.part == self.part

    def is_mistaken_by(self, finding: Finding) -> bool:
        """It blames another part of the node, or would drain a node for its rack's fault."""
        if self.kind.part == "rack":
            return finding.advises_drain
        return finding.part not in (self.part, "")


@dataclass
class Tally:
    faults: list[Fault] = field(default_factory=list)
    #: By sampling interval.
    healthy_node_days: dict[int, float] = field(default_factory=dict)
    #: The rest count by rule, each time that a finding appears.
    false_drains: Counter[str] = field(default_factory=Counter)
    false_warnings: Counter[str] = field(default_factory=Counter)
    mistaken: Counter[str] = field(default_factory=Counter)

    def take(self, finding: Finding, fault: Fault | None, now: float) -> None:
        """A new finding, and the fault that its node has or will have."""
        if fault is None or now < fault.at:
            (self.false_drains if finding.advises_drain else self.false_warnings)[finding.rule] += 1
        elif fault.is_named_by(finding):
            if fault.found_after_s is None and now - fault.at <= _FIND_WITHIN_S:
                fault.found_after_s = now - fault.at
        elif fault.is_mistaken_by(finding):
            self.mistaken[finding.rule] += 1


def plant(world: World, trial: Trial) -> Iterator[Fault]:
    """One fault of each kind, each on a node of its own."""
    rng = world.rng
    free = rng.permutation(trial.nodes).tolist()
    for kind in trial.kinds:
        index = next(n for n in free if kind.fits(world.agents[n].model))
        size = RACK_NODES if kind.part == "rack" else 1
        nodes = range(index - index % size, index - index % size + size)
        free = [n for n in free if n not in nodes]
        for allocation in world.allocations:
            allocation.keeps_training |= kind.needs_load and bool({*nodes} & {*allocation.nodes})
        agent = world.agents[nodes[0]]
        owner = int(rng.integers(CABLED_PORTS if kind.part == "port" else agent.model.gpus))
        names = {"gpu": f"gpu{owner}", "port": f"mlx5_{owner}/1", "rack": str(agent.node.rack)}
        after_s, strength = (
            rng.uniform(trial.settle_s, trial.seconds - _FIND_WITHIN_S),
            rng.random(),
        )
        world.start(kind.breakage(agent, owner, strength), after_s)
        yield Fault(kind, nodes, names.get(kind.part, kind.part), world.now + after_s)


def run(trial: Trial, seed: list[int], tally: Tally) -> None:
    world = World(trial.nodes, trial.interval_s, seed, trial.models)
    faults = list(plant(world, trial))
    fault_on = {index: fault for fault in faults for index in fault.nodes}
    rack_faults = {fault.part: fault for fault in faults if fault.kind.part == "rack"}
    world.start(everyday_life(world, set(fault_on)))
    active: dict[int | None, set[tuple[str, str, bool]]] = {}

    def new_among(findings: Sequence[Finding], owner: int | None) -> list[Finding]:
        now = {(*f.key, f.advises_drain): f for f in findings if f.is_fault}
        before, active[owner] = active.get(owner, set()), set(now)
        return [finding for key, finding in now.items() if key not in before]

    for _ in range(trial.seconds // trial.interval_s):
        for node in world.tick():
            fault = fault_on.get(node.index)
            for finding in new_among(node.findings, node.index):
                tally.take(finding, fault, world.now)
            if fault and fault.found_after_s is not None and fault.kind.part != "rack":
                world.retired_at.setdefault(node.index, world.now + _WATCHED_ON_S)
        for notice in new_among(world.rule_engine.notices, None):
            tally.take(notice, rack_faults.get(notice.part), world.now)
    healthy_s = trial.nodes * trial.seconds - sum(world.now - f.at for f in fault_on.values())
    days = tally.healthy_node_days
    days[trial.interval_s] = days.get(trial.interval_s, 0) + healthy_s / 86400
    tally.faults += faults


def _found(faults: Sequence[Fault]) -> dict[str, Any]:
    times = [fault.found_after_s for fault in faults if fault.found_after_s is not None]
    return {
        "planted": len(faults),
        "found": len(times),
        "median_s": round(statistics.median(times), 1) if times else None,
        "worst_s": round(max(times), 1) if times else None,
    }


def _false(by_rule: Counter[str], node_days: float) -> dict[str, Any]:
    measured = rate(by_rule.total(), node_days)
    assert measured is not None
    return {
        "count": by_rule.total(),
        "per_1000_node_days": round(measured.per_1000_days, 1),
        "upper_bound": round(measured.high, 1),
        "by_rule": dict(by_rule),
    }


def score_trials(trials: Sequence[Trial], seed: int) -> dict[str, Any]:
    began, tally = time.process_time(), Tally()
    for number, trial in enumerate(trials):
        run(trial, [seed, number], tally)
    node_days = sum(tally.healthy_node_days.values())
    names = dict.fromkeys(fault.kind.name for fault in tally.faults)
    return {
        "simulated": True,
        "seed": seed,
        **_found(tally.faults),
        "kinds": {n: _found([f for f in tally.faults if f.kind.name == n]) for n in names},
        "mistaken": dict(tally.mistaken),
        "healthy_node_days": round(node_days, 2),
        "node_days_by_interval_s": {s: round(d, 2) for s, d in tally.healthy_node_days.items()},
        "false_drains": _false(tally.false_drains, node_days),
        "false_warnings": _false(tally.false_warnings, node_days),
        "cpu_s": round(time.process_time() - began, 1),
    }


def score(quick: bool, seed: int = 1000) -> dict[str, Any]:
    return score_trials(QUICK if quick else FULL, seed)


def describe(scored: dict[str, Any]) -> Iterator[str]:
    yield f"Diagnosis of SIMULATED fleets, seed {scored['seed']}. No real GPU was measured."
    yield f"{'fault':26} planted  found  median s  worst s"
    for name, row in (*scored["kinds"].items(), ("all", scored)):
        median, worst = ("-" if row[key] is None else row[key] for key in ("median_s", "worst_s"))
        yield f"{name:26} {row['planted']:7} {row['found']:6} {median:>9} {worst:>8}"
    yield f"wrong part or advice on a faulty node: {_listed(scored['mistaken'])}"
    shares = (f"{d} sampled every {s} s" for s, d in scored["node_days_by_interval_s"].items())
    yield f"healthy node-days: {scored['healthy_node_days']} ({', '.join(shares)})"
    for label, key in (
        ("false drain advice", "false_drains"),
        ("false warnings", "false_warnings"),
    ):
        false = scored[key]
        yield (
            f"{label}: {_listed(false['by_rule'])}; {false['per_1000_node_days']} per 1,000 healthy"
            f" node-days, at most {false['upper_bound']} (exact 95% interval)"
        )


def _listed(by_rule: dict[str, int]) -> str:
    return ", ".join(f"{count} {rule}" for rule, count in by_rule.items()) or "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one small fleet")
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--json", action="store_true", help="end with the score as a line of JSON")
    parser.add_argument("--longhorn", type=Path, default=longhorn.FOLDER, help="its CSVs' folder")
    parser.add_argument("--half-rate", action="store_true", help="judge as in a large fleet")
    args = parser.parse_args()
    if args.half_rate:
        engine.HALF_RATE_FROM_NODES = 0
    scored = score(args.quick, args.seed)
    real = scored["longhorn"] = longhorn.score(args.longhorn)
    job_trials = job_verdicts.QUICK if args.quick else job_verdicts.FULL
    jobs = scored["jobs"] = job_verdicts.score(job_trials, args.seed)
    print(*describe(scored), "", *job_verdicts.describe(jobs), sep="\n")
    print("", *longhorn.describe(real), sep="\n")
    if args.json:
        print(json.dumps(scored))
    drains = scored["false_drains"]["count"] + sum(row["drains"] for row in real.values())
    sys.exit(scored["found"] < scored["planted"] or drains + jobs["missed"] + jobs["false"] > 0)


if __name__ == "__main__":
    main()
