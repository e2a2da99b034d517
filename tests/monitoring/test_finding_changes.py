from gputui.core.model import Severity
from gputui.core.telemetry import Process
from gputui.diagnosis.rules import gpus, reachability
from gputui.monitoring.finding_changes import SETTLED_AFTER_S, FindingTracker

PENDING = gpus.REMAP_PENDING.finding("a row waits", 0, gpu=1)


def changes(tracker, findings, now):
    return [each.change for each in tracker.update("n1", findings, now)]


async def test_the_monitor_says_each_change_once(fleet):
    heard = []
    fleet.change_listeners.append(heard.extend)
    fleet["n01"].set_health(0, fabric="starting")
    await fleet.run_for(7)
    fleet.now += 300
    await fleet.run_for(7)
    fleet["n01"].set_health(0, fabric="ready")
    await fleet.run_for(7)
    assert [(each.change, each.node, each.finding.rule) for each in heard] == [
        (change, "n01", "fabric-waiting") for change in ("began", "worsened", "ended")
    ]


async def test_a_change_of_memory_is_shown_and_hides_no_fault_that_comes_with_it(fleet):
    node = fleet.by_name["n01"]
    for memory_mib, remap_pending in (1, False), (2, False), (3, True):
        fleet["n01"].set_health(0, processes=(Process(7, memory_mib),), remap_pending=remap_pending)
        await fleet.run_for(1)
        assert node.health.gpus[0].processes[0].memory_mib == memory_mib
        assert [each.rule for each in node.findings] == [PENDING.rule] * remap_pending


def test_info_and_new_wording_are_no_change():
    tracker = FindingTracker()
    assert changes(tracker, [PENDING.but(severity=Severity.INFO)], 1) == []
    assert changes(tracker, [PENDING], 2) == ["began"]
    assert changes(tracker, [PENDING.but(summary="two rows wait")], 3) == []
    assert tracker.first_seen_at("n1", PENDING) == 2


def test_a_new_monitor_has_time_to_see_what_the_last_one_saw():
    tracker = FindingTracker()
    tracker.update("n1", [PENDING], 0)
    tracker.update("gone", [PENDING], 0)
    tracker.hand_over({"n1"}, 10)
    assert (changes(tracker, [], 11), tracker.overdue(11)) == ([], set())
    assert tracker.overdue(10 + SETTLED_AFTER_S) == {"n1"}
    assert changes(tracker, [], 10 + SETTLED_AFTER_S) == ["ended"]
    assert tracker.overdue(99) == set()


def test_a_stale_node_that_becomes_unreachable_was_out_of_sight_all_along():
    tracker, unreachable = FindingTracker(), reachability.UNREACHABLE.finding("no answer", 0)
    tracker.update("n1", [reachability.STALE.finding("no data", 0)], 5)
    assert changes(tracker, [unreachable], 30) == ["began", "ended"]
    assert tracker.first_seen_at("n1", unreachable) == 5
