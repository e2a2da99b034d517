"""A webhook's address shows nowhere, however it is given or mistyped."""

import asyncio
import socket

import pytest

from gputui.burnin.control import RunControl
from gputui.burnin.suites import single_check
from gputui.core import config
from gputui.monitoring.alerts import delivery_state, notifier
from gputui.monitoring.alerts.channel import Channel
from gputui.monitoring.alerts.scanner import AlertScanner
from gputui.monitoring.alerts.sinks import AlertSinks
from gputui.monitoring.event_log import EventLog
from gputui.monitoring.forecast import Forecast
from tests.support.bugs import failing_thrice
from tests.support.waiting import DEADLINE_S

URL = "https://chat.invalid/s3cr3t"
PAGER = '[[webhooks]]\nkind = "pagerduty"\nurl = "MOCK"\n'
HOOK = '[[webhooks]]\nkind = "slack"\n'


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (f"{HOOK}url = {URL}", "straight quotes"),
        (f"{HOOK}url = “chat.invalid/s3cr3t”", "curly quotes"),
        (f'{HOOK}url = "chat.invalid/s3cr3t"', "one whole http or https address"),
        (f'{HOOK}url = "file:///s3cr3t"', "one whole http or https address"),
        (f'{HOOK}url = "https://chat.invalid:s3cr3t/"', "one whole http or https address"),
        (f'{HOOK}url = "{URL} x"', "no spaces"),
        (f'{HOOK}url = ["{URL}"]', "one whole http or https address"),
        (f'{HOOK}url_env = "{URL}"', "url_env should be a plain name"),
        (f'{HOOK}url_file = "{URL}"', "cannot read its url_file"),
        (f'{HOOK}url_env = "UNSET_HOOK"', "UNSET_HOOK is not set"),
        (f'{HOOK}url_env = "BAD_HOOK"', "in the variable BAD_HOOK, write one whole"),
        (f'{HOOK}url = "{URL}"\nurl_env = "HOOK"', "exactly one of"),
        (f'{HOOK}uri = "{URL}"', "Did you mean 'url'"),
        (f'{HOOK}url = "{URL}"\n' * 2, "two are named slack"),
        (
            f'[[webhooks]]\nkind = "{URL}"',
            "should be 'slack', 'alertmanager', 'pagerduty' or 'json'",
        ),
        (f'[webhooks]\nkind = "slack"\nurl = "{URL}"', "should be under [[webhooks]]"),
        (f'webhooks = ["{URL}"]', "should be under [[webhooks]]"),
        (f'[fleet]\ninterval_s = "{URL}"', "should be a number"),
        (f"[alerts]\nurl = {URL}", "not valid TOML"),
        (PAGER + 'routing_key = "s3cr3t key"', "no spaces"),
        (f"{PAGER}routing_key = s3cr3t", "not valid TOML"),
        ("webhooks = [\n{ routing_key = s3cr3t },\n]", "not valid TOML"),
        (f'{PAGER}routing_key_env = "s3cr3t"', "variable of routing_key_env is not set"),
        (f'{PAGER}routing_key_file = "s3cr3t"', "cannot read its routing_key_file"),
        (PAGER, "exactly one of routing_key"),
        (f'{HOOK}url = "{URL}"\ntoken = "s3cr3t"', "only for kind"),
        ("", "has no webhook"),
    ],
)
def test_a_mistake_is_explained_without_the_address(invoke, monkeypatch, receiver, text, advice):
    monkeypatch.setenv("BAD_HOOK", "chat.invalid/s3cr3t")
    config.site_file().write_text(text.replace("MOCK", receiver.url))
    ran = invoke("alerts", "test")
    assert ran.code != 0
    assert advice in ran.out + ran.err
    assert "s3cr3t" not in ran.out + ran.err


def test_a_test_message_goes_to_each_address_however_given(invoke, receiver, monkeypatch, tmp_path):
    monkeypatch.setenv("HOOK", receiver.url)
    (tmp_path / "hook").write_text(f"{receiver.url}\r\n", encoding="utf-16")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{closed.getsockname()[1]}/s3cr3t"
        config.site_file().write_text(f"""
            webhooks = [
                {{ kind = "slack", name = "revoked", url = "{receiver.url}" }},
                {{ kind = "slack", url = "{receiver.url}" }},
                {{ kind = "json", url_env = "HOOK" }},
                {{ kind = "alertmanager", url_file = "hook" }},
                {{ kind = "json", name = "down", url = "{down}" }},
            ]""")
        receiver.answers = [(403, {})]
        ran = invoke("alerts", "test", "--json")
    assert [(each["name"], each["detail"].partition(".")[0]) for each in ran.json["webhooks"]] == [
        ("revoked", "it answered 403 Forbidden"),
        ("slack", ""),
        ("json", ""),
        ("alertmanager", ""),
        ("down", "connection refused"),
    ]
    assert (ran.code, "s3cr3t" in ran.out + ran.err) == (1, False)
    assert ["a test message from" in str(body) for body in receiver.bodies] == [True] * 3
    assert invoke("alerts", "test", "json")[:2] == (0, "json  json  sent\n")
    assert "Did you mean 'slack'" in invoke("alerts", "test", "slak").err
    assert (invoke("alerts", "test", "--read-only").code, len(receiver.bodies)) == (1, 4)


async def test_no_address_reaches_the_log_or_the_database(
    make_fleet, receiver, monkeypatch, tmp_path
):
    webhooks = [{"kind": kind, "url": receiver.url} for kind in ("slack", "json")]
    fleet = make_fleet("n1", webhooks=webhooks, checks={"work_dir": "/stored/with/a/run"})
    site, entries = fleet.site, []
    monkeypatch.setattr(RunControl, "_launch", lambda *_: None)
    acceptance, check = RunControl(site), single_check("inventory", {}, site.config)
    await acceptance.start(await acceptance.propose("localhost", check, False))

    monkeypatch.setattr(delivery_state, "_LULL_S", 0)
    monkeypatch.setattr(notifier, "_BETWEEN_SCANS_S", 0)
    receiver.answers = [(500, {})]
    fleet["n1"].set_health(3, remap_failed=True)
    outlets = AlertSinks(site, None, EventLog(entries.append))
    running = asyncio.create_task(outlets.run(fleet, Forecast(fleet)))
    async with asyncio.timeout(DEADLINE_S):
        while len(entries) < 2:
            await fleet.run_for(1)
    running.cancel()
    await asyncio.wait([running])

    assert sorted(entry.event for entry in entries) == ["not-sent", "sent"]
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("team.db*"))
    assert b"/stored/with/a/run" in stored
    assert b"it answered 500" in stored
    for shown in (stored, repr(entries).encode(), repr(site.config).encode()):
        assert b"s3cr3t" not in shown
        assert b"127.0.0.1" not in shown


@pytest.mark.parametrize(("owner", "name"), [(AlertScanner, "scan"), (Channel, "serve")])
async def test_a_bug_in_the_notifier_delays_an_alert_and_shows_no_address(
    make_fleet, receiver, monkeypatch, owner, name
):
    monkeypatch.setattr(delivery_state, "_LULL_S", 0)
    monkeypatch.setattr(notifier, "_BETWEEN_SCANS_S", 0)
    failing_thrice(monkeypatch, owner, name)
    fleet, entries = make_fleet("n1", webhooks=[{"kind": "json", "url": receiver.url}]), []
    fleet["n1"].set_health(3, remap_failed=True)
    outlets = AlertSinks(fleet.site, None, EventLog(entries.append))
    task = asyncio.create_task(outlets.run(fleet, Forecast(fleet)))
    async with asyncio.timeout(DEADLINE_S):
        while len(entries) < 3 and not task.done():
            await fleet.run_for(1)
    task.cancel()
    await asyncio.wait([task])
    assert [entry.event for entry in entries] == ["failing", "mended", "sent"]
    assert "s3cr3t" not in repr(entries)
