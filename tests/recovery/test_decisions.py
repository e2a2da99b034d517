"""The chain's steps and automation's policy, with no server."""

import asyncio
import functools
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gputui.core.config import AutoSettings
from gputui.core.errors import InputError
from gputui.core.model import Ack, Remedy, SchedulerNode, Severity, State
from gputui.core.recovery_records import (
    AutoAct,
    NodeRecovery,
    RecoveryCase,
    RecoveryStep,
    StepName,
    StepState,
)
from gputui.diagnosis.node import Node
from gputui.diagnosis.rules import gpus, reachability
from gputui.fleet.schedulers.protocol import NoAnswerError
from gputui.monitoring.finding_changes import FindingTracker
from gputui.recovery import chain, idle_checks, policy
from gputui.recovery.automation import Automation
from gputui.recovery.breaker import ResetBreaker
from gputui.recovery.policy import Fault, Trip

NOW = 1e9
LOST = gpus.LOST.finding("GPU 3 is lost", NOW, gpu=3)
MISMATCH = reachability.DRIVER_MISMATCH.finding("mismatch", NOW)
ENDED = [state for state in StepState if state is not StepState.RUNNING]


@given(st.sampled_from([None, *Remedy]), st.booleans(), st.data())
def test_whatever_each_step_gives_the_chain_ends_and_returns_only_a_proven_node(
    remedy, requeue, data
):
    faults = chain.faults_to_fix([LOST.but(remedy=remedy)] if remedy else [])
    recovery = NodeRecovery(run=1, node="n", case=chain.case_of(Node("n", 0), faults, [], NOW))
    while isinstance(step := chain.next_step(recovery, requeue), StepName):
        state = data.draw(st.sampled_from([StepState.DONE] * 8 + ENDED))
        recovery = replace(recovery, steps=(*recovery.steps, RecoveryStep(step, state, "", NOW)))
        assert len(recovery.steps) <= 9
    names = [each.name for each in recovery.steps]
    assert all(names.count(name) <= 1 + (name == "verify") for name in names)
    if "undrain" in names:
        assert names[-3:] == ["verify", "check", "undrain"]
        assert {each.state for each in recovery.steps[-3:-1]} <= {"done", "skipped"}
    assert step.outcome != "recovered" or "undrain" in names
    assert remedy is not Remedy.REPAIR or not {"reset", "reboot", "undrain"} & set(names)


@pytest.mark.parametrize(
    ("earlier", "is_tried"),
    [
        ([], True),
        ([MISMATCH], True),
        ([LOST.but(gpu=5)], False),
        ([gpus.NEEDS_RESET.finding("", 0, gpu=3)], False),
        ([MISMATCH, gpus.NEEDS_RESET.finding("", 0, gpu=1)], False),
    ],
)
def test_a_fault_that_is_back_within_a_week_is_not_recovered_again(earlier, is_tried):
    recovered = [NodeRecovery(run=1, node="n", case=RecoveryCase(fault=f)) for f in earlier]
    case = chain.case_of(Node("n", 0), [LOST], recovered, NOW)
    assert (chain.first_fix(case) is StepName.REBOOT) == is_tried


def test_a_lost_gpu_is_rebooted_though_its_neighbour_logs_a_link_error():
    logged = LOST.but(rule="xid-74", gpu=4, remedy=Remedy.REPAIR, certain=False)
    assert chain.faults_to_fix([logged, LOST])[0] is LOST
    assert chain.faults_to_fix([LOST, logged.but(certain=True)])[0].rule == "xid-74"


def test_only_certain_or_listed_faults_that_nobody_has_acknowledged_are_acted_on():
    hung = reachability.DRIVER_HUNG.finding("hung", NOW)
    node = Node("n", 0, live=True, findings=(LOST, LOST.but(gpu=1, certain=False), hung))
    listed = policy.inferred_rules(AutoSettings(rules=["driver-hung", "gpu-lost"]), ())
    assert policy.faults_to_act_on(node, ()) == [LOST]
    assert policy.faults_to_act_on(node, listed) == [LOST, hung]
    node.acks[LOST.key] = Ack(Severity.CRITICAL, "bob", NOW, 2 * NOW, "", False)
    assert policy.faults_to_act_on(node, ()) == []


@pytest.mark.parametrize(
    "rule",
    ["xid-109", "xid-follows-gpu", "kernel-panic", "sxid-fatal", "job-hung", "stale", "gpu-lots"],
)
def test_a_rule_that_a_job_could_set_off_cannot_be_listed(rule):
    with pytest.raises(InputError, match=rule):
        policy.inferred_rules(AutoSettings(rules=[rule]), ())


@pytest.mark.parametrize("rule", ["thermal-slowdown", "slow-clock", "port-flapping", "gpu-hung"])
def test_a_fault_that_readings_show_can_be_listed(rule):
    assert policy.inferred_rules(AutoSettings(rules=[rule]), ()) == {rule}


def faults(count, finding=MISMATCH, apart_s=1):
    return [Fault(f"n{n}", finding, NOW - n * apart_s) for n in range(count)]


def drains(count, rule="gpu-lost", age_s=1800, dry_run=False):
    return [AutoAct(NOW - age_s, f"d{n}", "", rule, "drain", dry_run) for n in range(count)]


@pytest.mark.parametrize(
    ("found", "acts", "reset_at", "decision"),
    [
        (faults(4), [], 0, Fault),
        (faults(5), [], 0, Trip),
        (faults(5, apart_s=400), [], 0, Fault),
        (faults(3), drains(2, "driver-mismatch", 60), 0, Trip),
        (faults(3), drains(2, age_s=60), 0, Fault),
        (faults(1), drains(3), 0, Fault),
        (faults(1), drains(4), 0, Trip),
        (faults(1), drains(4, age_s=3700), 0, Fault),
        (faults(1), drains(4, dry_run=True), 0, Fault),
        (faults(1), drains(4), NOW - 5, Fault),
        (faults(50), [], NOW + 1, type(None)),
        ([], drains(9), 0, type(None)),
    ],
)
def test_the_breaker_trips_on_a_storm_and_past_the_hourly_limit(found, acts, reset_at, decision):
    chosen = policy.choose(found, acts, AutoSettings(mode="drain"), reset_at, NOW + 2)
    assert type(chosen) is decision
    assert decision is not Fault or chosen is found[-1]


def test_idle_healthy_nodes_are_due_longest_untested_first():
    def node(name, state=State.OK, **scheduled):
        listed = SchedulerNode(name=name, **{"state": "idle"} | scheduled)
        return Node(name, 0, state=state, scheduled=listed)

    nodes = [
        *map(node, ("week", "month", "never", "yesterday")),
        node("busy", state=State.OK, flags=frozenset(["completing"])),
        node("planned", flags=frozenset(["planned"])),
        node("drained", flags=frozenset(["drain"])),
        node("unseen", State.UNKNOWN),
    ]
    tested_at = {"week": NOW - 8 * 86_400, "month": NOW - 30 * 86_400, "yesterday": NOW - 86_400}
    due = idle_checks.due_nodes(nodes, tested_at, AutoSettings(idle_check_days=7), NOW)
    assert due == ["never", "month", "week"]


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ('[auto]\nmode = "on"', (), "auto.mode"),
        ('[scheduler]\nkind = "none"\n[auto]\nmode = "drain"', (), "needs a scheduler"),
        ('[auto]\nmode = "drain"', ("--read-only",), "--read-only"),
        (
            '[scheduler]\nkind = "slurm"\n[auto]\nmode = "recover"\n[recovery]\nsuite = "x"',
            (),
            "no suite",
        ),
    ],
)
def test_a_recorder_refuses_to_start_with_automation_that_cannot_work(
    invoke, tmp_path, config, flags, words
):
    (tmp_path / "site.toml").write_text(config)
    ran = invoke("record", *flags)
    assert (ran.code, words in ran.err) == (2, True), ran.err


class Night:
    """`Automation` with a real store, on a fleet and a scheduler that a test sets by hand."""

    interval_s = 1

    def __init__(self, make_site, monkeypatch, **auto):
        self.site = make_site(auto={"mode": "drain"} | auto, scheduler={"drain_limit_pct": 100})
        vars(self.site)["scheduler"] = self
        self.listed = {f"n{n}": SchedulerNode(name=f"n{n}", state="idle") for n in range(12)}
        self.by_name = {name: Node(name, 0, live=True) for name in self.listed}
        self.hosts = {name: name for name in self.listed}
        self.tracker, self.now = FindingTracker(), NOW
        self.answers, self.late, self.reads, self.recovered = True, {}, 0, []

        async def recover(_automation, _monitor, fault):
            self.recovered.append(fault.node)
            return True

        monkeypatch.setattr(time, "time", lambda: self.now)
        monkeypatch.setattr(Automation, "_recover", recover)
        monkeypatch.setattr(Automation, "_collect", mock.AsyncMock())
        self.restart()

    def restart(self, **auto):
        config = self.site.config
        self.site.config = config.model_copy(update={"auto": config.auto.model_copy(update=auto)})
        self.recorder = Automation(self.site, mock.Mock())

    def show(self, name, *findings):
        self.by_name[name].findings = tuple(f.but(since=self.now) for f in findings)
        self.tracker.update(name, findings, self.now)

    def tick(self, after_s=1):
        self.now += after_s
        monitor = SimpleNamespace(**vars(self), interval_s=1, refresh=lambda: None)
        monitor.nodes = list(self.by_name.values())
        monitor.automation = self.site.store.automation.state(self.now)
        asyncio.run(self.recorder.act(monitor, self.now))

    @property
    def drained(self):
        return [name for name, node in self.listed.items() if node.drained]

    @property
    def trip(self):
        return self.site.store.automation.state(self.now).trip

    async def nodes(self):
        self.reads += 1
        return dict(self.listed)

    async def drain(self, nodes, reason):
        drained = {
            n: replace(self.listed[n], flags=frozenset(["drain"]), reason=reason) for n in nodes
        }
        (self.listed if self.answers else self.late).update(drained)
        if not self.answers:
            raise NoAnswerError("It timed out", "Try again.")


@pytest.fixture
def night(make_site, monkeypatch):
    return functools.partial(Night, make_site, monkeypatch)


def test_a_drain_that_takes_effect_late_counts_against_the_hourly_limit(night):
    fleet = night(mode="recover", max_per_hour=2)
    fleet.answers = False
    for name in ("n0", "n1", "n2"):
        fleet.show(name, LOST)
        fleet.tick()
        fleet.listed |= fleet.late
        fleet.tick(700)
    assert fleet.drained == fleet.recovered == ["n0", "n1"]
    assert "n2" in fleet.trip.reason


def test_a_storm_stays_with_whoever_reset_the_breaker_when_few_are_left(night):
    fleet = night()
    for name in fleet.listed:
        fleet.show(name, MISMATCH)
    fleet.tick()
    fleet.now += 60
    asyncio.run(ResetBreaker(fleet.site).apply())
    fleet.tick()
    for name in list(fleet.listed)[2:]:
        fleet.show(name)
    fleet.restart()
    fleet.tick()
    assert (fleet.drained, fleet.trip) == ([], None)


@pytest.mark.parametrize(
    ("meanwhile", "after_s", "recovered"),
    [("", 60, ["n0"]), ("", 7200, []), ("another fault", 60, []), ("a failed recovery", 60, [])],
)
def test_only_a_fresh_drain_for_that_fault_goes_on_to_a_recovery(
    night, meanwhile, after_s, recovered
):
    fleet = night()
    fleet.show("n0", LOST)
    fleet.tick()
    fleet.now += after_s
    if meanwhile == "another fault":
        fleet.show("n0", MISMATCH)
    elif meanwhile:
        fleet.by_name["n0"].recovery = NodeRecovery(run=1, node="n0", outcome="needs-repair")
    fleet.restart(mode="recover")
    fleet.tick()
    assert (fleet.drained, fleet.recovered) == (["n0"], recovered)


def test_faults_that_are_dealt_with_cost_no_reading_of_the_scheduler(night):
    fleet = night()
    fleet.listed["n1"] = replace(fleet.listed["n1"], flags=frozenset(["drain"]), reason="fan")
    fleet.show("n0", LOST)
    fleet.show("n1", LOST)
    fleet.tick()
    reads = fleet.reads
    fleet.tick(3600)
    assert (fleet.drained, fleet.reads) == (["n0", "n1"], reads)


@pytest.mark.parametrize(
    ("failed", "max_per_hour", "trips"),
    [(1, 1, False), (3, 4, False), (4, 4, True), (4, 50, False), (5, 50, True)],
)
def test_a_suite_that_fails_many_idle_nodes_trips_the_breaker(failed, max_per_hour, trips):
    acts = drains(failed, idle_checks.RULE) + drains(3)
    trip = policy.idle_check_trip(acts, idle_checks.RULE, AutoSettings(max_per_hour=max_per_hour))
    assert (trip is not None) == trips
