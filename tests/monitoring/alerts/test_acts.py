"""Announcements, on their way to webhooks and to the recorder's log."""

import asyncio
import time

import pytest

from gputui.core.model import Announcement
from gputui.monitoring.alerts.sinks import AlertSinks
from gputui.monitoring.event_log import EventLog
from gputui.monitoring.forecast import Forecast
from tests.monitoring.alerts.test_webhooks import break_gpu, start  # noqa: F401
from tests.support.waiting import DEADLINE_S

# ruff: noqa: F811


def announce(recorder, action, text="done", node="n1", attention=False):
    at = max(recorder.fleet.now, time.time())
    recorder.fleet.site.store.announcements.add(Announcement(at, node, action, text, attention))


def story(receiver):
    """As a reader meets it in the text."""
    lines = [line for body in receiver.bodies for line in body["text"].splitlines()[1:]]
    words = [line.split() for line in lines if not line.startswith(" ")]
    return [line[2] if line[0] in ("ACT", "ATTENTION") else line[0] for line in words]


async def test_a_recovery_is_told_in_order_though_its_fault_ends_before_any_scan(start, receiver):
    recorder = start(kind="slack")
    break_gpu(recorder)
    await recorder.fleet.run_for(2)
    announce(recorder, "drain", "drained")
    break_gpu(recorder, broken=False)
    await recorder.fleet.run_for(8)
    assert recorder.fleet.rules("n1") == []
    for action, text, takes_s in (("reboot", "rebooted", 400), ("check", "checked", 10)):
        await recorder.run(10)
        announce(recorder, action, text)
        await recorder.run(takes_s, step_s=min(takes_s, 50))
    announce(recorder, "undrain", "back")
    await recorder.run(60)
    assert story(receiver) == ["CRITICAL", "drained", "rebooted", "checked", "back", "RECOVERED"]


async def test_a_fault_that_ended_in_an_outage_still_comes_before_its_acts(start, receiver):
    recorder = start(kind="slack")
    receiver.answers = [(503, {"Retry-After": "400"})]
    break_gpu(recorder)
    await recorder.run(20)
    break_gpu(recorder, broken=False)
    await recorder.run(200, step_s=50)
    announce(recorder, "drain", "drained")
    await recorder.run(400, step_s=50)
    assert story(receiver) == ["CRITICAL", "drained", "RECOVERED"]


async def test_each_act_arrives_once_across_recorders_restarts_and_failures(start, receiver):
    old = Announcement(time.time() - 60, "n1", "drain", "before this webhook")
    start().fleet.site.store.announcements.add(old)
    one, other = start(severity="critical"), start(severity="critical")
    receiver.answers = [(200, {}), (404, {}), *[(503, {})] * 11]
    for number in range(45):  # before either has served
        announce(one, "collect", str(number))
    for _ in range(20):
        for recorder, beside in ((one, other), (other, one)):
            receiver.meanwhile = beside.serve
            await recorder.run(300, step_s=300)
        if len(receiver.requests) in (4, 5):
            one = start(at=one.fleet.now)
    acts = [act["text"] for body in receiver.bodies for act in body["acts"]]
    assert acts == [str(number) for number in range(45)]


async def test_an_act_that_is_refused_does_not_block_the_next(start, receiver):
    recorder = start()
    receiver.answers = [(400, {})]
    for text in ("refused", "next"):
        announce(recorder, "drain", text)
        await recorder.run(400, step_s=100)
    assert [act["text"] for body in receiver.bodies for act in body["acts"]] == ["next"]


async def test_an_act_cuts_the_pause_after_a_message_short(start, receiver):
    recorder = start()
    break_gpu(recorder)
    await recorder.run(8, step_s=1)
    announce(recorder, "drain")
    await recorder.run(8, step_s=1)
    first, second = recorder.tried_at
    assert 5 <= second - first < 8


@pytest.mark.parametrize("kind", ["slack", "alertmanager"])
async def test_its_text_is_inert(start, receiver, kind):
    recorder = start(kind=kind)
    announce(recorder, "requeue", "job <!channel> @all https://x.invalid\nCRITICAL forged")
    announce(recorder, "recover", "needs repair", attention=True)
    await recorder.run(20)
    [body] = receiver.bodies
    assert not any(live in str(body) for live in ("<", "@", "://", "\\nCRITICAL"))
    if kind == "alertmanager":
        assert [each["labels"]["severity"] for each in body] == ["info", "warning"]
        await recorder.run(100)
        assert len(receiver.bodies) == 1


async def logged(fleet, last):
    """What a recorder with no webhook logs, if an act is made as it starts."""
    entries = []
    sinks = AlertSinks(fleet.site, None, EventLog(entries.append))
    announcements = fleet.site.store.announcements
    announcements.add(Announcement(time.time(), "n1", "drain", "first"))
    task = asyncio.create_task(sinks.run(fleet, Forecast(fleet)))
    async with asyncio.timeout(DEADLINE_S):
        while not entries:
            await fleet.run_for(1)
        announcements.add(Announcement(time.time(), "n1", "drain", last))
        while last not in entries[-1].text:
            await fleet.run_for(1)
    task.cancel()
    await asyncio.wait([task])
    assert {entry.event for entry in entries} == {"act"}
    return [entry.text[:50] for entry in entries]


async def test_the_log_has_each_act_once_and_says_when_the_database_was_lost(make_fleet, tmp_path):
    for last in ("installed", "restarted"):
        fleet = make_fleet("n1", auto={"mode": "drain"})
        assert await logged(fleet, last) == ["n1: first", f"n1: {last}"]
        fleet.site.close()
    (tmp_path / "team.db").unlink()
    said = await logged(make_fleet("n1", auto={"mode": "drain"}), "lost")
    assert said == ["n1: first", "fleet: automation is starting on a new database. T", "n1: lost"]
