"""A scripted fleet, a real database and a real HTTP server, on a clock that jumps."""

import email.utils
import itertools

import pytest

from gputui.core.errors import GputuiError
from gputui.core.model import Ack, Severity
from gputui.core.text import timestamp
from gputui.fleet.schedulers.slurm import Slurm
from gputui.monitoring.alerts import delivery_state, webhook_client
from gputui.monitoring.alerts.channel import Channel
from gputui.monitoring.alerts.scanner import AlertScanner
from gputui.node.wire import ThrottleReason
from gputui.store.records import FaultKey
from tests.support.timed import job, run_jobs

STEP_S = 10


class Recorder:
    def __init__(self, fleet):
        self.fleet, site = fleet, fleet.site
        self.lookout = AlertScanner(fleet, fleet.now)
        self.channel = Channel(site.config.webhooks[0], site.store, "prod")
        self.tried_at = []

    def serve(self):
        if self.channel.serve(self.lookout.look(self.fleet.now)):
            self.tried_at.append(self.fleet.now)

    async def run(self, seconds, *jobs, step_s=STEP_S):
        for _ in range(seconds // step_s):
            self.fleet.now += step_s - 1
            await run_jobs(self.fleet, *jobs, seconds=1)
            self.serve()


@pytest.fixture
def start(make_fleet, receiver):
    def start(nodes="n[1-2]", at=None, racks=None, **webhook):
        webhooks = [{"kind": "json", "url": receiver.url} | webhook]
        fleet = make_fleet(nodes, webhooks=webhooks, racks=racks or {})
        fleet.now = at or fleet.now
        return Recorder(fleet)

    return start


def told(receiver):
    """What each message since the last call said."""
    bodies, receiver.bodies = receiver.bodies, []
    return [[(a["status"], a["node"], a["rule"]) for a in body["alerts"]] for body in bodies]


def break_gpu(recorder, node="n1", broken=True):
    recorder.fleet[node].set_health(3, remap_failed=broken)


FIRING, RESOLVED = [("firing", "n1", "remap-failed")], [("resolved", "n1", "remap-failed")]


async def test_an_incident_is_told_once_and_its_recovery_once_though_it_flickers(start, receiver):
    recorder = start()
    for broken in (True, False, True, False, True):
        break_gpu(recorder, broken=broken)
        await recorder.run(60)
    break_gpu(recorder, broken=False)
    await recorder.run(300)
    assert len({body["alerts"][0]["id"] for body in receiver.bodies}) == 1
    assert told(receiver) == [FIRING, RESOLVED]
    break_gpu(recorder)
    await recorder.run(20)
    assert told(receiver) == [FIRING]


async def test_two_recorders_and_a_restart_tell_it_once(start, receiver):
    one, other, elsewhere = start(), start(), start("m1")
    receiver.meanwhile = other.serve  # while the post is under way
    for broken, expected in ((True, FIRING), (False, RESOLVED)):
        for _ in range(18):
            for recorder in (one, other):
                break_gpu(recorder, broken=broken)
            for recorder in (other, one, elsewhere):
                receiver.meanwhile = (one if recorder is other else other).serve
                await recorder.run(STEP_S)
        assert told(receiver) == [expected]
        one, other = start(at=one.fleet.now), start(at=one.fleet.now)


async def test_of_two_recorders_that_read_the_same_ledger_one_gets_the_claim(start, receiver):
    one, other = start(), start()
    for recorder in (one, other):
        break_gpu(recorder)
        await recorder.run(STEP_S)
        recorder.fleet.now += STEP_S
    ledgers = one.fleet.site.store.alerts
    swap = ledgers.swap
    ledgers.swap = lambda *change: (other.serve(), swap(*change))[1]
    one.serve()
    assert (told(receiver), one.tried_at) == ([FIRING], [])


async def test_a_recorder_that_dies_with_a_claim_is_stood_in_for(start, receiver, monkeypatch):
    dying = start()
    break_gpu(dying)
    with monkeypatch.context() as patch:
        patch.setattr(webhook_client, "send", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await dying.run(20)
    heir = start(at=dying.fleet.now)
    break_gpu(heir)
    await heir.run(delivery_state.CLAIM_S - STEP_S)
    assert told(receiver) == []
    await heir.run(2 * STEP_S)
    assert told(receiver) == [FIRING]


async def test_a_node_out_of_sight_after_a_restart_has_not_recovered(start, receiver):
    before = start()
    break_gpu(before)
    await before.run(20)
    after = start(at=before.fleet.now)
    after.fleet["n1"].reachable = False
    await after.run(400)
    assert told(receiver) == [FIRING, [("firing", "n1", "unreachable")]]


async def test_a_blip_is_no_alert_and_a_link_that_flaps_is_one(start, receiver):
    recorder = start()
    node = recorder.fleet["n2"]
    for reachable, sampling, seconds in ((1, 1, 10), (0, 0, 40), (1, 1, 10)):
        node.reachable, node.sampling = reachable, sampling
        await recorder.run(seconds)
    assert told(receiver) == []
    for reachable, sampling, seconds in [(1, 0, 40), (0, 0, 40), (1, 1, 60)] * 3 + [(1, 1, 100)]:
        node.reachable, node.sampling = reachable, sampling
        await recorder.run(seconds)
    assert told(receiver) == [[(status, "n2", "unreachable")] for status in ("firing", "resolved")]


async def test_a_storm_is_one_short_message(start, receiver):
    recorder = start("n[001-100]", kind="slack")
    for first in range(1, 100, 20):
        for number in range(first, first + 20):
            break_gpu(recorder, f"n{number:03}")
        await recorder.run(3, step_s=3)
    await recorder.run(60)
    [body] = receiver.bodies
    assert body["text"].startswith(
        "gputui prod: 100 critical\nCRITICAL 100 remap-failed findings on n[001-100], such as n001"
    )
    assert len(body["text"]) < 400


async def test_a_hot_rack_and_a_hung_job_alert_and_outlast_a_loss_of_sight(start, receiver):
    racks = {f"r{n}": f"n[{4 * n + 1:02}-{4 * n + 4:02}]" for n in range(5)}
    recorder = start("n[01-20]", racks=racks)
    for node in ("n01", "n02", "n03", "n04"):
        recorder.fleet[node].read(temperature_c=88, holdback=ThrottleReason.THERMAL)
    hung = job(["n05", "n06"], {3: {"phase": "dataloader"}}, phase="collective", quiet_s=100)
    await run_jobs(recorder.fleet, hung, seconds=15)
    await recorder.run(20, hung)
    [message] = told(receiver)
    assert sorted(message) == [("firing", None, "hot-rack"), ("firing", None, "job-hung")]
    recorder.fleet["n05"].reachable = recorder.fleet["n06"].reachable = False
    await recorder.run(300, step_s=30)
    assert {(status, rule) for each in told(receiver) for status, _, rule in each} == {
        ("firing", "unreachable")
    }
    recorder.fleet["n05"].reachable = recorder.fleet["n06"].reachable = True
    await recorder.run(300, job(["n05", "n06"]), step_s=30)
    assert ("resolved", None, "job-hung") in itertools.chain(*told(receiver))


async def test_what_is_below_the_least_severity_is_not_sent(start, receiver):
    recorder = start(severity="critical")
    recorder.fleet["n2"].reachable = False
    break_gpu(recorder)
    await recorder.run(150)
    assert told(receiver) == [FIRING]


@pytest.mark.parametrize(("lasts_s", "expected"), [(50, []), (400, [FIRING, RESOLVED])])
async def test_a_silenced_finding_is_sent_only_if_it_outlasts_its_silence(
    start, receiver, lasts_s, expected
):
    recorder = start()
    store, now = recorder.fleet.site.store, recorder.fleet.now
    with store.audited([]):
        silence = Ack(Severity.CRITICAL, "op", now, now + 300, "known", silence=True)
        store.acks.put(FaultKey("n1", "gpu3", "remap-failed"), silence)
    break_gpu(recorder)
    await recorder.run(lasts_s)
    break_gpu(recorder, broken=False)
    await recorder.run(300)
    assert told(receiver) == expected
    assert all(at >= now + 300 for at in recorder.tried_at)


@pytest.mark.slow
async def test_retries_back_off_honour_retry_after_and_outlast_an_outage(start, receiver):
    recorder = start()
    receiver.answers = [(429, {"Retry-After": "95"}), *[(503, {})] * (delivery_state.MAX_TRIES - 1)]
    break_gpu(recorder)
    await recorder.run(3000, step_s=20)
    gaps = [round(b - a) for a, b in itertools.pairwise(recorder.tried_at)]
    assert gaps == [100, 20, 40, 60, 100, 180, 320, 320, 320, 320]  # each up to the next step
    assert told(receiver) == [FIRING]


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("30", 30), (email.utils.formatdate(1090, usegmt=True), 90), ("soon", 0), ("-5", 0), ("", 0)],
)
def test_retry_after_is_seconds_or_a_date(header, seconds):
    assert webhook_client.seconds_asked(header, now=1000) == seconds


@pytest.mark.parametrize("status", [301, 302, 307, 404])
async def test_a_redirect_or_a_refusal_is_neither_followed_nor_retried(start, receiver, status):
    recorder = start()
    receiver.answers = [(status, {"Location": f"{receiver.url}/moved"})]
    break_gpu(recorder)
    await recorder.run(800, step_s=100)
    assert len(receiver.requests) == 1
    assert recorder.channel.ledger.error.startswith(f"it answered {status}")


async def test_alertmanager_hears_again_before_it_forgets(start, receiver):
    address = f"http://op:p%40ss@127.0.0.1:{receiver.server_port}/"
    recorder = start(kind="alertmanager", url=address)
    break_gpu(recorder)
    await recorder.run(400)
    break_gpu(recorder, broken=False)
    await recorder.run(400)
    path, headers = receiver.requests[0]
    assert (path, headers["Authorization"]) == ("/api/v2/alerts", "Basic b3A6cEBzcw==")
    alerts = [alert for (alert,) in receiver.bodies]
    assert len(alerts) >= 8
    for alert, next_at in zip(alerts, recorder.tried_at[1:], strict=False):
        assert alert["endsAt"] > timestamp(next_at + 600)
    assert alerts[-1]["endsAt"] <= timestamp(recorder.tried_at[-1])
    assert {(str(a["labels"]), a["startsAt"]) for a in alerts} == {
        (str(alerts[0]["labels"]), alerts[0]["startsAt"])
    }


async def test_a_fault_that_worsens_is_told_again_and_its_old_self_ends(start, receiver):
    recorder = start(kind="alertmanager")
    break_gpu(recorder)
    await recorder.fleet.run_for(1)
    node = recorder.fleet.by_name["n1"]
    [fault] = node.findings
    for severity in (Severity.WARNING, Severity.CRITICAL, Severity.WARNING):
        node.findings = (fault.but(severity=severity),)
        for _ in range(5):
            recorder.fleet.now += STEP_S
            recorder.serve()
    now = timestamp(recorder.fleet.now)
    assert [[(a["labels"]["severity"], a["endsAt"] > now) for a in b] for b in receiver.bodies] == [
        [("warning", True)],
        [("critical", True), ("warning", False)],
        [("critical", True)],
    ]


@pytest.mark.parametrize("kind", ["slack", "alertmanager", "json"])
async def test_text_from_nodes_pings_nobody(start, receiver, kind):
    recorder = start(kind=kind)
    name = "<!channel> @here [x](http://a.test)\n\x1b[31m&lt;"
    await recorder.run(20, job(["n1"], job=name, quiet_s=1000))
    [body] = receiver.bodies
    text = repr(body) if kind == "alertmanager" else body["text"]
    assert "channel" in text
    assert [live for live in ("<", ">", "@", "](", "://", "\x1b", "\\x1b") if live in text] == []
    if kind == "slack":
        assert (body["mrkdwn"], "&amp;lt;" in text, text.count("\n")) == (False, True, 2)


async def test_alerts_go_on_while_the_database_fails(start, receiver, monkeypatch):
    def full(*_):
        raise GputuiError("database or disk is full")

    recorder = start()
    with monkeypatch.context() as patch:
        patch.setattr(recorder.fleet.site.store.alerts, "swap", full)
        break_gpu(recorder)
        await recorder.run(200)
        assert told(receiver) == [FIRING]
    await recorder.run(STEP_S)
    await start(at=recorder.fleet.now).run(200)
    assert told(receiver) == [RESOLVED]


async def test_a_node_that_goes_down_in_slurm_reaches_the_webhook(slurm, start, receiver):
    recorder = start("node01")
    slurm.set("node01", "DOWN", "PSU")
    await recorder.fleet._read_scheduler(Slurm())
    await recorder.run(120)
    assert told(receiver) == [[("firing", "node01", "node-down")]]
