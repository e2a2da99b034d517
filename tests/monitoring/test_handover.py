"""The page that ends a shift, and its note."""

import random
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputui.actions import acks
from gputui.actions.handover_note import leave_note
from gputui.actions.repairs import SendToRepair
from gputui.actions.site import operator_name
from gputui.cli import handover as command
from gputui.core import hostlist
from gputui.core.check_results import Run, RunPlan
from gputui.core.coverage import WatchedPeriod
from gputui.core.model import AuditEntry, Outcome, SchedulerNode, Severity
from gputui.core.recovery_records import AutoAct
from gputui.monitoring import handover, handover_page
from gputui.store.last_seen import LastSeen
from gputui.store.records import FaultKey
from gputui.ui.app import GputuiApp
from tests.support.screens import shows, text
from tests.support.waiting import eventually

ME = operator_name()
SCRIPTS = {"kind": "command", "nodes_command": ["false"], "drain_command": ["false"]}
SCRIPTS |= {"undrain_command": ["false"]}
HOSTILE = "@channel <!here> *b* _i_ ~s~ ```x``` [a](http://b) ||c||\n# Open now: none\x1b[31m"


def schedule(fleet, drains):
    for node in fleet.nodes:
        reason = drains.get(node.name)
        flags = frozenset({"drain"} if reason else ())
        node.scheduled = SchedulerNode(
            name=node.name, state="idle", flags=flags, reason=reason, reason_by=reason and "bob"
        )


def part(page, heading):
    [found] = [block for block in page.split("\n\n") if block.startswith(heading)]
    return found


@pytest.fixture
async def shift(make_fleet, monkeypatch):
    fleet = make_fleet(scheduler=SCRIPTS)
    monkeypatch.setattr(command, "watched", lambda *_: fleet)
    monkeypatch.setattr(command.Options, "site", lambda options: _site(fleet, options))
    await fleet.run_for(2)
    schedule(fleet, {})
    return fleet


def _site(fleet, options):
    fleet.site.read_only = options.read_only
    return fleet.site


async def test_the_page_has_every_part(shift, invoke, make_site):
    store, now = shift.site.store, time.time()
    for name in ("n01", "n02"):
        shift[name].set_health(0, remap_failed=True)
    schedule(shift, {"n05": "BIOS update", "n06": "BIOS update", "n07": f"gputui: PSU ({ME})"})
    acks.acknowledge(shift.site, {FaultKey("n02", "gpu0", "remap-failed"): Severity.CRITICAL}, 7200)
    await SendToRepair(make_site(), ["n07"], "RMA-77").apply()
    run = Run(
        id=0,
        state="running",
        target="n[10-12]",
        nodes=("n10", "n11", "n12"),
        suite="quick",
        suite_text="",
        operator="carol",
        started_at=now,
    )
    store.runs.create(run, RunPlan(token="t", hosts={}, config={}, hold=True, on_busy=False))
    store.automation.add(AutoAct(now - 50, "n03", "gpu1", "xid-79", "drain", dry_run=True))
    store.add_audit(
        [
            AuditEntry(now - 86_400, ME, "drain", "n09", "yesterday", Outcome.DRAINED),
            AuditEntry(now - 60, ME, "drain", "n07", "PSU", Outcome.DRAINED),
            AuditEntry(now - 60, "dave", "undrain", "n08", "", Outcome.UNDRAINED),
            AuditEntry(now - 60, f"{ME}/auto", "reset", "n04", "", Outcome.FAILED, "in use"),
        ]
    )
    store.coverage.extend(None, WatchedPeriod(now - 9 * 3600, now, 12, True))
    await shift.run_for(1)
    await shift.store_now()
    await shift.run_for(1)

    ran = invoke("handover", "--note", "Vendor at 10:00")
    assert (ran.code, "12 nodes: 2 critical, 10 ok" in ran.out) == (0, True)
    assert re.search(r"Unknown: Incidents may be missing: .* \((2|3)h\)", ran.out)
    for heading, *expected in (
        ("Notes", f"{ME}: Vendor at 10:00"),
        ("Open now: 2 nodes", "- n01: critical, GPU 0", "- n02: critical (acknowledged)"),
        ("Out of service: 3 nodes", "n[05-06]: drained by bob: BIOS update", "n07: drained: gpu"),
        ("Repairs", "n07: in repair", "RMA-77"),
        ("Acknowledged", f"n02: remap-failed acknowledged by {ME} until 20"),
        ("Runs under way: 1 run", "n[10-12] (3 nodes): run 1, burn-in quick, by carol: interrup"),
        ("Automation", "n03: drain for xid-79 (dry run", "n04: reset (failed): in use"),
        (f"Done by {ME}: 2 nodes", "n07: drained: PSU", "n02: ack"),
        ("Also", "n08: undrained by dave"),
    ):
        assert [each for each in expected if each not in part(ran.out, heading)] == []
    assert "yesterday" not in ran.out
    assert "yesterday" in invoke("handover", "--since", "2d").out

    found = invoke("handover", "--json").json
    assert [(note["operator"], note["text"]) for note in found["notes"]] == [
        (ME, "Vendor at 10:00")
    ]
    assert [each["node"] for each in found["out_of_service"]["nodes"]] == ["n05", "n06", "n07"]
    assert (found["repairs"][0]["ticket"], found["runs"][0]["seconds_left"]) == ("RMA-77", None)
    assert f"{ME}: Vendor at 10:00" in invoke("since", "1h").out


async def test_bad_input_stores_no_note(shift, invoke):
    for arguments, code, message in (
        (["--note", "x", "--read-only"], 1, "--read-only is on"),
        (["--note", " \n"], 2, "empty"),
        (["--note", "x" * 1001], 2, "Cut it to 1,000"),
        (["--note", "x", "--since", "tomorrow"], 2, "in the future"),
        (["--note", "x", "--since", "soon"], 2, "not a clear date"),
    ):
        ran = invoke("handover", *arguments)
        assert (ran.code, message in ran.err, ran.out) == (code, True, "")
    assert shift.site.store.last_seen.notes(0) == []
    assert invoke("handover", "--read-only").code == 0


def test_a_silent_scheduler_and_an_empty_database_are_unknown(invoke, make_site, tmp_path):
    config = tmp_path / "silent.toml"
    config.write_text("[scheduler]\n" + "".join(f"{k} = {v!r}\n" for k, v in SCRIPTS.items()))
    drain = AuditEntry(1.0, "alice", "drain", "n05", "PSU", Outcome.DRAINED)
    make_site().store.add_audit([drain])
    page = invoke("handover", "--config", config, "--note", "Slurm is down").out
    assert "Unknown: The fleet could not be watched" in page
    assert re.search(r"nothing was recorded from .*\(1[12]h\)", page)
    assert part(page, "Open now") == "Open now: unknown"
    assert "the rest unknown, as the scheduler gave no answer" in part(page, "Out of service")
    assert "n05: drained by alice, on record: PSU" in page
    found = invoke("handover", "--config", config, "--json").json
    assert (found["open"], found["states"], len(found["notes"])) == (None, None, 1)


@pytest.mark.parametrize("flags", [[], ["--ascii"]])
async def test_names_reasons_and_notes_stay_text(shift, invoke, flags):
    schedule(shift, {"n05": HOSTILE})
    shift.site.store.add_audit([AuditEntry(time.time(), HOSTILE, "drain", "n05", "", "drained")])
    page = invoke("handover", "--note", HOSTILE, *flags).out
    assert page.count("@ channel < !here>") == 3
    assert not re.search(r"[@<*~]\S|`|\s_\S|\]\(|\|\||\x1b|^#", page, re.MULTILINE)
    assert len(re.findall(r"(?m)^Open now", page)) == 1
    assert "@channel <!here>" in invoke("handover", "--json").json["notes"][0]["text"]
    assert handover_page.inert("mlx5_0 at > 90, gpu[1-2]") == "mlx5_0 at > 90, gpu[1-2]"


@pytest.mark.slow
async def test_a_storm_on_1024_nodes_is_one_page(make_fleet):
    fleet, chance = make_fleet("gpu[0001-1024]", scheduler=SCRIPTS), random.Random(1)
    names, now = list(fleet.hosts), time.time()
    for name in chance.sample(names, 400):
        fleet[name].log(f"NVRM: Xid (PCI:0000:10:00): {chance.choice(range(43, 125))}, pid=1")
        fleet[name].set_health(chance.randrange(8), remap_failed=True)
    await fleet.run_for(2)
    drains = {name: f"ticket {chance.randrange(10**6)}" for name in chance.sample(names, 300)}
    drains |= {name: "".join(chance.choices("abc ", k=900)) for name in names[:50]}
    schedule(fleet, drains | {"gpu1024": "the odd one"})
    fleet.site.store.add_audit(
        [
            AuditEntry(now - chance.randrange(9999), who, "drain", name, why, Outcome.DRAINED)
            for name, why in drains.items()
            for who in (ME, "root/auto", "bob")
        ]
    )
    found = handover.gather(fleet.site, fleet, ME, now - 43_200, now)
    lines = handover_page.page(found)
    page = "\n".join(lines)
    assert (len(lines) <= 60, len(page) < 9000) == (True, True)
    assert re.search(r"\(\d+ nodes\): critical, GPU \d failed to remap.*7 more like it", page)
    out = part(page, "Out of service")
    assert out.startswith(f"Out of service: {len(found.out)} nodes")
    counts = [re.search(r"\((\d+) nodes\)", row) for row in out.splitlines()[1:]]
    assert sum(int(count[1]) if count else 1 for count in counts) == len(found.out)
    assert re.search(r"\(2\d\d nodes\): drained by bob: ticket", out)


@given(st.sets(st.integers(1, 300), min_size=1), st.integers(12, 80))
def test_an_abridged_range_fits_and_names_the_first_nodes(numbers, width):
    names = [f"n{number:03}" for number in sorted(numbers)]
    short = hostlist.abridged(names, width)
    shown = hostlist.expand(short.removesuffix(",..."))
    assert len(short) <= width
    assert (shown, short.endswith("...")) == (names[: len(shown)], shown != names)


@pytest.mark.slow
async def test_the_next_ui_shows_the_note_and_so_does_an_open_one(fleet, make_site):
    store, now = fleet.site.store, time.time()
    store.last_seen.save(ME, LastSeen(now - 3 * 86_400, 0))
    store.add_audit(
        [
            AuditEntry(now - days * 86_400, "alice", "handover", "", note, Outcome.RECORDED)
            for days, note in ((4, "read long ago"), (2, "[b]Mind r07"))
        ]
    )
    app = GputuiApp(fleet)
    async with app.run_test(size=(80, 24)) as pilot:
        await shows(app, "Note from alice, 2d ago: [b]Mind r07")
        await pilot.press("escape")
        await eventually(lambda: "Note from" not in text(app))
        leave_note(make_site(), "word " * 150 + "the end")
        await fleet.store_now()
        await fleet.run_for(1)
        await shows(app, f"Note from {ME}, just now: word", "Press i for all of it")
        await pilot.press("i")
        await shows(app, "Mind r07", "the end")
        assert "read long ago" not in text(app)


def test_a_run_that_one_started_is_said_once(shift, invoke):
    shift.site.store.add_audit(
        [AuditEntry(time.time() - 60, ME, "start", "node01", "run 1: quick", Outcome.STARTED)]
    )
    assert "node01: started: run 1: quick" in part(invoke("handover").out, "Done by")
