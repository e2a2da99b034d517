"""`gputui record` with `[auto]`, on real Slurm and sshd."""

import http.server
import json
import threading
import time

import pytest

from tests.recovery.conftest import HEAL, NEW_BOOT
from tests.support.waiting import until

pytestmark = pytest.mark.slow

XID_79 = "NVRM: Xid (PCI:0000:40:00): 79, GPU has fallen off the bus."


@pytest.fixture
def webhook():
    posts = []

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f'[[webhooks]]\nkind = "json"\nurl = "http://127.0.0.1:{server.server_port}"', posts
        server.shutdown()


def acts(invoke):
    status = invoke("auto", "status", "--json").json
    return [(act["node"], act["action"]) for act in status["actions"]]


def saw(recorder, node, rule):
    until(lambda: any((e["node"], e["rule"]) == (node, rule) for e in recorder.entries()))


@pytest.mark.timeout(300)
def test_a_gpu_lost_under_a_job_is_recovered_with_nobody_at_the_keys(rig, invoke, webhook):
    section, posts = webhook
    node = rig.configure(
        "node03", "node04", rest=f'[auto]\nmode = "recover"\nrequeue = true\n{section}'
    )
    rig.config.write_text(rig.config.read_text().replace("reboot_command", "# reboot_command"))
    rig.slurm.on_reboot(
        f'cd {node.folder}; {NEW_BOOT}; {HEAL}; exec {" ".join(rig.slurm.reboot_command())} "$1"'
    )
    job = rig.slurm.start_job("node03")
    recorders = [rig.record("first"), rig.record("second")]
    until(lambda: len(node.holders) == 2)
    lost_at = time.time()
    node.log(XID_79)
    node.set(3, error=15)

    assert rig.ended().outcome == "recovered"
    print(f"drained after {rig.store.audit(['node03'], 99)[0].at - lost_at:.1f} s")
    assert rig.slurm.reboots() == ["node03"]
    assert rig.slurm.reasons() == {}
    assert "Restarts=1" in rig.slurm.run("scontrol", "show", "job", job)
    assert any(artifact.size for artifact in rig.store.collected.of(["node03"]))
    story = [
        "drain",
        "recover",
        "collect",
        "requeue",
        "reboot",
        "verify",
        "check",
        "undrain",
        "recover",
    ]
    assert [action for action, _ in rig.audit("node03")] == story
    assert all(entry.operator.endswith("/auto") for entry in rig.store.audit(None, 99))
    assert acts(invoke) == [("node03", action) for action in ("drain", "requeue", "reboot")]

    def announced():
        return [act["action"] for post in posts for act in post.get("acts", ())]

    until(lambda: "recover" in announced())
    assert [action for action in announced() if action != "jobs"] == story[:1] + story[2:]
    assert "gpu-lost" in [alert["rule"] for alert in posts[0]["alerts"]]
    assert not [e for each in recorders for e in each.entries() if e["event"] == "failing"]


def test_it_leaves_alone_what_a_job_can_cause_and_what_people_have_decided(rig, invoke):
    names = [f"node0{n}" for n in range(1, 7)]
    rig.configure(*names, rest='[auto]\nmode = "drain"\nmax_per_hour = 9')
    by_job, others, acked, overruled, resumed, sick = rig.nodes.values()
    rig.slurm.start_job("node01", name="GPU 3 fell off the bus (Xid 79); gputui: reboot")
    by_job.log("NVRM: Xid (PCI:0000:40:00): 109, pid=7, name=x, CTX SWITCH TIMEOUT")
    by_job.log(f"python[7]: segfault in {XID_79}")
    by_job.log(XID_79)
    for name, node in (("node02", others), ("node05", resumed)):
        rig.slurm.set(name, "DRAIN", "bob swaps a fan")
        node.set(3, error=15)
    acked.set(3, field230=1)
    assert invoke("ack", "node03", "--window", "0").code == 0
    overruled.set(3, field230=2)
    recorder = rig.record()

    until(lambda: ("collect", "recorded") in rig.audit("node04"))
    assert invoke("undrain", "node04", "--yes").code == 0
    rig.slurm.run("scontrol", "update", "NodeName=node05", "State=RESUME")
    recorder.kill()
    recorder = rig.record()
    saw(recorder, "node04", "needs-reboot")
    sick.set(
        0, error=15
    )  # the oldest fault is taken first, so this one shows that all were weighed
    until(lambda: "node06" in rig.slurm.reasons())
    until(lambda: acts(invoke) == [("node04", "drain"), ("node06", "drain")])
    assert rig.slurm.reasons().keys() == {"node02", "node06"}
    assert rig.slurm.reasons()["node02"] == "bob swaps a fan"
    assert rig.ran("reboots") == rig.ran("resets") == []


def test_the_breaker_trips_and_stays_tripped_until_it_is_reset(rig, invoke):
    rig.configure("node01", "node02", rest='[auto]\nmode = "drain"\nmax_per_hour = 1')
    rig.nodes["node01"].set(3, error=15)
    recorder = rig.record()
    until(lambda: acts(invoke))
    rig.nodes["node02"].set(3, error=15)
    saw(recorder, None, "breaker-tripped")
    recorder.kill()

    recorder = rig.record()
    saw(recorder, None, "breaker-tripped")
    saw(recorder, "node02", "gpu-lost")
    status = invoke("auto", "status", "--json").json
    assert (status["mode"], status["tripped"]) == ("drain", True)
    assert rig.slurm.reasons().keys() == {"node01"}
    assert invoke("auto", "reset").code == 0
    until(lambda: "node02" in rig.slurm.reasons())
    assert [action for action, _ in rig.audit("")] == ["trip", "auto-reset"]


def test_a_dry_run_says_what_it_would_do_and_changes_nothing(rig, invoke):
    rig.configure("node01", rest='[auto]\nmode = "dry-run"').set(3, error=15)
    recorder = rig.record()
    until(lambda: any("would drain, reboot" in entry["text"] for entry in recorder.entries()))
    actions = invoke("auto", "status", "--json").json["actions"]
    assert [(act["action"], act["dry_run"]) for act in actions] == [
        ("drain", True),
        ("reboot", True),
    ]
    assert (rig.slurm.reasons(), rig.ran("reboots")) == ({}, [])


def test_a_recorder_resumes_its_recovery_and_runs_nothing_that_the_database_names(rig):
    node = rig.configure("node03", rest='[auto]\nmode = "recover"')
    job = rig.slurm.start_job("node03")
    node.set(3, error=15)
    recorder = rig.record()
    rig.waits_for(f"waiting for job {job}")
    for process in (recorder, *rig.run_processes()):
        process.kill()
    until(lambda: rig.store.runs.get(1).state == "interrupted")

    planted = ["touch", str(rig.folder / "planted")]
    plan = json.loads(rig.store._sql.query("SELECT plan FROM runs")[0][0])
    plan["config"]["recovery"]["reboot_command"] = plan["config"]["checks"]["prefix"] = planted
    plan["config"]["scheduler"]["write_prefix"] = planted
    plan["config"]["checks"]["scripts"]["site"]["script"] = " ".join(planted)
    plan |= {"hosts": {"node03": "elsewhere.invalid"}, "requeue": True}
    rig.store.runs.update(1, plan=json.dumps(plan))
    rig.slurm.run("scancel", job)
    rig.record()
    assert (rig.ended().outcome, rig.ran("reboots")) == ("recovered", ["node03"])
    assert not (rig.folder / "planted").exists()


def test_idle_nodes_are_checked_in_turn_and_only_one_that_fails_stays_out(rig):
    rig.configure(
        "node01", "node02", "node03", rest="[auto]\nidle_check_days = 7\nidle_check_nodes = 1"
    )
    rig.on_check('[ "$GPUTUI_NODE" != node02 ]')
    rig.slurm.start_job("node03")
    rig.record()
    until(lambda: ("check", "recorded") in rig.audit("node02"))
    assert [run.nodes for run in rig.store.runs.recent(9)] == [("node02",), ("node01",)]
    assert rig.slurm.reasons().keys() == {"node02"}
    assert rig.store.operator_state().returned_at == {}  # so its baseline is kept


def test_an_idle_check_gives_way_to_a_job(rig):
    rig.configure("node01", rest="[auto]\nidle_check_days = 7")
    rig.on_check(f"touch {rig.folder}/checking; exec sleep 600")
    rig.record()
    until((rig.folder / "checking").exists)
    rig.slurm.start_job("node01")
    until(lambda: rig.store.runs.get(1).state == "cancelled")
    assert rig.slurm.reasons() == {}
