"""The chain's steps and automation's policy, with no server."""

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
from gputui.recovery import chain, idle_checks, policy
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
