"""PagerDuty and Alertmanager's token, against a receiver on loopback."""

import pytest

from gputui.core import config
from gputui.core.model import Ack, Severity
from gputui.monitoring.alerts import delivery_state
from gputui.store.records import FaultKey
from tests.monitoring.alerts.test_acts import announce
from tests.monitoring.alerts.test_webhooks import break_gpu, start  # noqa: F401

# ruff: noqa: F811

KEY = "r0uting0s3cr3t"


@pytest.fixture
def pager(start, receiver):
    def pager(nodes="n[1-3]", **options):
        return start(nodes, kind="pagerduty", url=receiver.url, routing_key=KEY, **options)

    return pager


def events(receiver):
    """Each event's action, and the source of the trigger that has its key."""
    triggers = (body for body in receiver.bodies if body["event_action"] == "trigger")
    sources = {body["dedup_key"]: body["payload"]["source"] for body in triggers}
    return [(body["event_action"], sources[body["dedup_key"]]) for body in receiver.bodies]


async def test_an_alert_is_triggered_acknowledged_and_resolved(pager, receiver, tmp_path):
    recorder = pager()
    break_gpu(recorder)
    await recorder.run(20)
    store, now = recorder.fleet.site.store, recorder.fleet.now
    with store.audited([]):
        ack = Ack(Severity.CRITICAL, "op", now, now + 3000, "on it", silence=False)
        store.acks.put(FaultKey("n1", "gpu3", "remap-failed"), ack)
    await recorder.run(60)
    break_gpu(recorder, broken=False)
    await recorder.run(300, step_s=50)
    assert events(receiver) == [("trigger", "n1"), ("acknowledge", "n1"), ("resolve", "n1")]
    assert {body["routing_key"] for body in receiver.bodies} == {KEY}
    assert receiver.bodies[0]["payload"]["severity"] == "critical"
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("team.db*"))
    assert KEY not in f"{stored} {recorder.fleet.site.config!r}"


async def test_a_partial_failure_repeats_nothing_and_loses_nothing(pager, receiver):
    recorder, nodes = pager(), ("n1", "n2", "n3")
    for broken, failures in ((True, 1), (False, delivery_state.MAX_TRIES + 1)):
        receiver.answers = [(200, {}), *[(429, {})] * failures]
        for node in nodes:
            break_gpu(recorder, node, broken)
        await recorder.run(600, step_s=100)
        recorder = pager(at=recorder.fleet.now) if broken else recorder
        await recorder.run(0 if broken else 4500, step_s=300)
    assert events(receiver) == [(action, n) for action in ("trigger", "resolve") for n in nodes]


async def test_a_refused_event_is_not_retried_and_holds_up_no_other(pager, receiver):
    recorder = pager()
    receiver.answers = [(400, {})]
    for node in ("n1", "n2"):
        break_gpu(recorder, node)
    await recorder.run(900, step_s=100)
    assert (events(receiver), len(receiver.requests)) == ([("trigger", "n2")], 2)


async def test_a_storm_is_one_page_beside_those_sent_before_it(pager, receiver):
    recorder = pager("n[01-40]")
    recorder.fleet.now += 3600 - recorder.fleet.now % 3600
    for first, last, broken, seconds in ((1, 1, 1, 40), (2, 40, 1, 40), (1, 40, 0, 300)):
        for number in range(first, last + 1):
            break_gpu(recorder, f"n{number:02}", bool(broken))
        await recorder.run(seconds, step_s=20)
    sources = ("n01", "gputui prod")
    assert events(receiver) == [(action, s) for action in ("trigger", "resolve") for s in sources]
    assert "40 remap-failed findings on n[01-40]" in receiver.bodies[1]["payload"]["summary"]


async def test_an_alert_that_worsens_pages_again_at_its_new_severity(pager, receiver):
    recorder = pager()
    break_gpu(recorder)
    for severity in (Severity.WARNING, Severity.CRITICAL):
        for _ in range(3):
            await recorder.fleet.run_for(5)
            view = recorder.lookout.scan(recorder.fleet.now)
            for key, (alert, raises) in view.sightings.items():
                finding = alert.finding.but(severity=severity)
                view.sightings[key] = (delivery_state.replace(alert, finding=finding), raises)
            recorder.channel.serve(view)
    first, resolve, second = receiver.bodies
    assert first["dedup_key"] == resolve["dedup_key"] != second["dedup_key"]
    assert [each["payload"]["severity"] for each in (first, second)] == ["warning", "critical"]


async def test_only_an_act_that_needs_attention_pages(pager, receiver):
    recorder = pager()
    announce(recorder, "drain")
    announce(recorder, "recover", "needs repair @all", node="n2", attention=True)
    announce(recorder, "undrain")
    await recorder.run(60)
    assert (events(receiver), len(receiver.requests)) == ([("trigger", "n2")], 1)
    assert receiver.bodies[0]["payload"]["summary"] == "gputui prod: n2: needs repair ＠all"


def test_the_test_command_resolves_its_page_and_sends_no_token_over_a_redirect(
    invoke, receiver, tmp_path, monkeypatch
):
    (tmp_path / "key").write_text(f"{KEY}\n")
    monkeypatch.setenv("TOKEN", "t0ken")
    config.site_file().write_text(f"""
        webhooks = [
            {{ kind = "alertmanager", url = "{receiver.url}", token_env = "TOKEN" }},
            {{ kind = "pagerduty", url = "{receiver.url}", routing_key_file = "key" }},
        ]""")
    receiver.answers = [(307, {"Location": f"{receiver.url}/moved"})]
    ran = invoke("alerts", "test")
    assert "redirects are not followed" in ran.out
    assert [each["Authorization"] for _, each in receiver.requests] == ["Bearer t0ken", None, None]
    assert events(receiver) == [("trigger", "gputui"), ("resolve", "gputui")]
    assert receiver.bodies[0]["routing_key"] == KEY
