"""Whole runs through the real command, sshd and Slurm. Their checks are scripts, for speed."""

import contextlib
import json
import os
import sqlite3

import psutil
import pytest

from tests.support.needs import ROOT, need_path
from tests.support.waiting import until

pytestmark = pytest.mark.slow

# It leaves a trace of each start, and waits for as long as its gate is shut.
GATED = """
cd {tmp}; echo $GPUTUI_NODE >> starts.{name}
setsid sleep 600 &
while [ -e gate.{name} ]; do sleep 0.05; done
echo rate_gbs=7.5; echo the fan of $GPUTUI_NODE
exit $(cat status.{name}.$GPUTUI_NODE 2>/dev/null || echo 0)
"""


class Hall:
    def __init__(self, tmp_path, cluster, gputui):
        self.tmp, self.cluster, self._gputui = tmp_path, cluster, gputui
        self.nodes = {f"node0{n}": cluster.node(f"node0{n}") for n in (1, 2, 3)}
        for node in self.nodes.values():
            node.set(count=2)
        (tmp_path / "two.toml").write_text(
            '[[steps]]\ncheck = "first"\n[[steps]]\ncheck = "second"'
        )
        self.configure()

    def configure(self, timeout_s=300, checks="", work_dir="work"):
        scripts = "".join(
            f"[checks.scripts.{name}]\n"
            f"script = {json.dumps(GATED.format(tmp=self.tmp, name=name))}\n"
            f'component = "cooling"\nloads = true\ntimeout_s = {timeout_s}\n'
            for name in ("first", "second")
        )
        (self.tmp / "site.toml").write_text(
            f'[fleet]\nssh_config = "{self.cluster.ssh_config}"\n[scheduler]\npoll_s = 1\n'
            f'[store]\npath = "team.db"\n[[tranches]]\nname = "spring"\nnodes = "node[01-03]"\n'
            f'[checks]\nwork_dir = "{self.tmp / work_dir}"\nsuites_dir = "."\n{checks}\n{scripts}'
        )

    def __call__(self, *arguments, **options):
        return self._gputui(*arguments, **options)

    def start(self, *flags):
        flags = ("--yes", "--json", "--no-preflight", *flags)
        return self("burnin", "start", "spring", "--suite", "two", *flags)

    def start_gated(self, step):
        (self.tmp / f"gate.{step}").touch()
        self.start()
        until(lambda: len(self.starts(step)) == 3)

    def open_gate(self, step):
        (self.tmp / f"gate.{step}").unlink()

    def starts(self, step):
        path = self.tmp / f"starts.{step}"
        return sorted(path.read_text().split()) if path.exists() else []

    def exits(self, step, node, status):
        (self.tmp / f"status.{step}.{node}").write_text(str(status))

    def kill_run(self):
        database = str(self.tmp / "team.db")
        ours = [
            p for p in psutil.process_iter(["cmdline"]) if database in (p.info["cmdline"] or ())
        ]
        for process in ours:
            process.kill()
        return psutil.wait_procs(ours, timeout=0.5)

    def rows(self, sql):
        with contextlib.closing(sqlite3.connect(self.tmp / "team.db")) as db:
            return db.execute(sql).fetchall()

    def nothing_is_left(self):
        until(lambda: not any(node.processes for node in self.nodes.values()))
        return not list(self.tmp.glob("work/*/*"))


@pytest.fixture
def hall(tmp_path, cluster, slurm, gputui):
    hall = Hall(tmp_path, cluster, gputui)
    yield hall
    hall.kill_run()
    for process in (p for node in hall.nodes.values() for p in node.processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def verdicts(ran):
    return {(r["step"], r["node"]): r["verdict"] for r in ran.json["results"]}


def test_failed_nodes_stay_drained_and_only_those_that_passed_are_released(hall, slurm):
    slurm.set("node03", "DRAIN", "vendor on site")
    hall.exits("second", "node02", 1)
    ran = hall.start("--wait")
    assert (ran.code, ran.json["state"]) == (1, "finished")
    assert [node["verdict"] for node in ran.json["nodes"]] == ["pass", "fail", "pass"]
    assert ran.json["results"][0]["metrics"] == {"rate_gbs": 7.5}
    assert hall.nothing_is_left()
    assert "burn-in 1 passed" in slurm.reasons()["node01"]

    assert hall("burnin", "release", 1, "--yes").code == 0
    reasons = slurm.reasons()
    assert (list(reasons), reasons["node03"]) == (["node02", "node03"], "vendor on site")
    assert reasons["node02"].startswith("gputui: burn-in 1 failed: second: the fan of node02")
    assert hall.rows("SELECT node, rule, component, ended_at FROM incidents") == [
        ("node02", "check-second", "cooling", None)
    ]
    assert "the fan of node02" in hall("burnin", "show", 1, "--output", "node02", "second").out

    hall.exits("second", "node02", 0)
    assert hall("burnin", "resume", 1).code == 1
    assert hall("burnin", "resume", 1, "--retry-failed", "--wait").code == 0
    assert hall.starts("first") == ["node01", "node02", "node03"]
    assert hall.starts("second") == ["node01", "node02", "node02", "node03"]
    assert list(slurm.reasons()) == ["node02", "node03"]
    assert hall.rows("SELECT count(*) FROM incidents WHERE ended_at IS NULL") == [(0,)]


def test_a_run_that_is_killed_resumes_and_repeats_nothing(hall):
    hall.start_gated("second")
    hall.kill_run()
    until(lambda: hall("burnin", "show", 1, "--json").json["state"] == "interrupted")
    other = hall("check", "first", "-w", "node02")
    assert (other.code, "Run 1 has node02 already" in other.err) == (1, True)
    hall.open_gate("second")
    until(lambda: len(list(hall.tmp.glob("work/*/*/1-second-*/result.json"))) == 3)
    ran = hall("burnin", "resume", 1, "--wait", "--json")
    assert (ran.code, len(ran.json["results"])) == (0, 6)
    assert hall.starts("first") == hall.starts("second") == list(hall.nodes)
    assert hall.nothing_is_left()


def test_a_run_outlives_its_connections(hall):
    hall.start_gated("first")
    assert "is running" in hall("burnin", "resume", 1).err
    for connection in psutil.Process(int((hall.cluster.folder / "pid").read_text())).children():
        for process in (*connection.children(), connection):
            if "sshd" in process.name():
                process.kill()
    hall.open_gate("first")
    assert hall("burnin", "show", 1, "--wait").code == 0
    assert hall.starts("first") == list(hall.nodes)


@pytest.mark.parametrize("killed", [False, True], ids=["living", "killed"])
def test_cancel_leaves_no_process_and_no_hold(hall, slurm, killed):
    hall.start_gated("first")
    # Three holds, and the limit is two: they do not count, or stand in a real drain's way.
    assert hall("drain", "node03", "node04", "--reason", "smoke", "--yes").code == 0
    if killed:
        hall.kill_run()
    assert hall("burnin", "cancel", 1, "--json").json["state"] == "cancelled"
    assert not any("sleep" in p.name() for node in hall.nodes.values() for p in node.processes)
    assert hall.nothing_is_left()
    assert list(slurm.reasons()) == ["node03", "node04"]


def test_it_waits_for_running_jobs_and_a_check_refuses_them(hall, slurm):
    job = slurm.start_job("node02")
    refused = hall("check", "first", "-w", "node02")
    assert (refused.code, "a job is running there" in refused.out) == (3, True)
    hall.start()
    until(lambda: "jobs on node02" in hall("burnin", "show", 2, "--json").json["note"])
    assert (hall.starts("first"), len(slurm.reasons())) == ([], 3)
    slurm.run("scancel", job)
    assert hall("burnin", "show", 2, "--wait").code == 0


@pytest.mark.parametrize(
    ("pid", "words"), [(4242, "GPU 1 is in use by pid 4242"), ("error 3", "GPU 1 cannot be listed")]
)
def test_a_gpu_that_may_be_in_use_is_refused_unless_overridden(hall, pid, words):
    hall.nodes["node01"].set(1, pid=pid)
    ran = hall("check", "first", "-w", "node[01-02]", "--json")
    assert list(verdicts(ran).values()) == ["incomplete", "pass"]
    assert words in ran.json["results"][0]["summary"]
    assert hall("check", "first", "-w", "node01", "--on-busy").code == 0


def test_a_dead_node_stalls_no_other_and_blames_no_hardware(hall):
    hall.nodes["node02"].launch_with("/no/python3")
    ran = hall.start("--wait")
    assert (ran.code, [node["verdict"] for node in ran.json["nodes"]]) == (
        3,
        ["pass", "error", "pass"],
    )
    assert hall.rows("SELECT * FROM incidents") == []


def test_the_hardware_is_watched_while_a_check_runs(hall):
    hall.nodes["node03"].port("mlx5_0", symbol_error=5)
    hall.nodes["node03"].log("NVRM: Xid (PCI:0000:10:00): 48, long before", uptime_s=10)
    hall.start_gated("first")
    hall.nodes["node01"].set(1, temperature=90)  # it shuts down at 92
    hall.nodes["node02"].set(0, xid=13)
    hall.nodes["node03"].set(1, ecc_corrected=2)
    hall.nodes["node03"].port("mlx5_0", symbol_error=9)
    until(lambda: list(hall.tmp.glob("work/*/*node01/1-first-*/result.json")))
    hall.nodes["node01"].set(1, temperature=None)
    hall.open_gate("first")
    results = hall("burnin", "show", 1, "--wait", "--json").json["results"]
    assert [[(f["component"], f["gpu"]) for f in r["faults"]] for r in results] == [
        [("cooling", 1)],
        [("gpu", 0)],
        [("hbm", 1), ("cable", None)],
        *[[]] * 3,
    ]
    assert ("node03", "serial-node03-1") in hall.rows("SELECT node, serial FROM incidents")


@pytest.mark.parametrize(
    ("trouble", "verdict", "cause"),
    [
        ("timeout", "error", "timed out after 1 s"),
        ("crash", "error", "status 139"),
        ("skip", "incomplete", "the fan"),
        ("prefix", "error", "prefix does not work"),
        ("work_dir", "error", "cannot use"),
    ],
)
def test_trouble_is_neither_a_pass_nor_a_failure(hall, trouble, verdict, cause):
    if trouble == "timeout":
        (hall.tmp / "gate.first").touch()
        hall.configure(timeout_s=1)
    elif trouble == "prefix":
        hall.configure(checks='prefix = ["no-such-apptainer", "exec"]')
    elif trouble == "work_dir":
        hall.configure(work_dir="two.toml")
    else:
        hall.exits("first", "node01", {"crash": 139, "skip": 77}[trouble])
    ran = hall("check", "first", "-w", "node01", "--json")
    [result] = ran.json["results"]
    assert (ran.code, result["verdict"], result["faults"]) == (3, verdict, [])
    assert cause in result["summary"]
    assert hall.nothing_is_left()


def test_a_step_that_is_killed_on_the_node_takes_its_command_with_it(hall):
    hall.start_gated("first")
    node = hall.nodes["node01"]
    steps = [p for p in node.processes if "gputui-steps" in (p.info["cmdline"] or ())]
    next(p for p in steps if "first" in (p.info["cwd"] or "") and os.getsid(p.pid) == p.pid).kill()
    until(lambda: not any("sleep" in p.info["name"] for p in node.processes))
    hall.open_gate("first")
    result = hall("burnin", "show", 1, "--wait", "--json").json["results"][0]
    assert (result["verdict"], "died" in result["summary"]) == ("error", True)


def test_steps_run_under_python_3_6_and_in_the_sites_environment(hall):
    hall.nodes["node01"].launch_with(need_path(ROOT / ".tools/python3.6/bin/python"))
    script = '[checks.scripts.where]\nscript = "echo $INSIDE $HCA"'
    hall.configure(checks=f'prefix = ["env", "INSIDE=box"]\nenv = {{ HCA = "a b;c" }}\n{script}')
    assert "pass: box a b;c" in hall("check", "where", "-w", "node01").out


def test_torch_that_is_missing_or_cannot_use_the_gpus_is_incomplete(hall, inject):
    [unusable] = hall("check", "stress", "-w", "node01", "--json").json["results"]
    assert unusable["verdict"] == "incomplete"
    assert "NVML shows 2 GPUs" in unusable["summary"]
    hidden = inject("import sys; sys.modules['torch'] = None")["PYTHONPATH"]
    hall.configure(checks=f'env = {{ PYTHONPATH = "{hidden}" }}')
    missing = hall("check", "stress", "-w", "node01")
    assert (missing.code, "no torch" in missing.out, "check_python" in missing.out) == (
        3,
        True,
        True,
    )


def test_the_preflight_says_what_is_missing_and_shows_a_busy_node_no_gpu(hall, slurm):
    # It stands for a Python with no torch, and notes which GPUs CUDA would have seen.
    python = hall.tmp / "python"
    python.write_text(
        f'#!/bin/sh\necho "${{CUDA_VISIBLE_DEVICES-all}}" > {hall.tmp}/saw.$GPUTUI_NODE\n'
        "echo No module named torch\n"
    )
    python.chmod(0o755)
    (hall.tmp / "three.toml").write_text(
        "".join(f'[[steps]]\ncheck = "{name}"\n' for name in ("first", "dcgm", "stress"))
    )
    site = hall.tmp / "site.toml"
    site.write_text(site.read_text().replace("[fleet]", f'[fleet]\ncheck_python = "{python}"'))
    hall.nodes["node02"].set(1, pid=4242)

    ran = hall("burnin", "start", "node[01-02]", "--suite", "three")
    before, _, _ = ran.err.partition("Start?")
    assert "2 of 3 steps cannot complete" in before
    assert "dcgm on node[01-02]: dcgmi is not on the checks' PATH" in before
    assert "stress on node[01-02]: no torch (No module named torch)" in before
    saw = [(hall.tmp / f"saw.{node}").read_text() for node in ("node01", "node02")]
    assert saw == ["all\n", "\n"]
    assert (ran.code, slurm.reasons(), hall.rows("SELECT * FROM runs")) == (1, {}, [])
    assert hall.nothing_is_left()


def test_the_report_has_the_versions_that_the_node_gave_and_the_tranches_order(hall):
    node, site = hall.nodes["node01"], hall.tmp / "site.toml"
    node.port("mlx5_0")
    node.write("sys/class/infiniband/mlx5_0/fw_ver", "28.39.1002")
    site.write_text(site.read_text().replace('"spring"', '"spring"\norder = "PO-7"\nvendor = "A"'))
    hall("check", "inventory", "-w", "node01")
    report = hall("burnin", "report", 1, "--vendor", "Acme").out
    for fact in ("1 × 28.39.1002", "- Order: PO-7", "- Vendor: Acme", "- Buyer: ____"):
        assert fact in report
    assert "not recorded" not in report


def test_what_is_wrong_is_refused_before_any_node_is_touched(hall, slurm):
    logins = hall.cluster.logins
    for arguments, code, message in [
        ("check stres -w node01", 2, "Did you mean 'stress'?"),
        ("check stress -w node01 --set second=3", 2, "Did you mean 'seconds'?"),
        ("check stress -w node01 --set seconds=-1", 2, "seconds is -1, but it should be greater"),
        ("check stress -w node01 --set seconds", 2, "KEY=VALUE"),
        ("check stress", 2, "-w"),
        ("burnin start sprang --yes", 2, "Did you mean 'spring'?"),
        ("burnin start spring --suite quik --yes", 2, "Did you mean 'quick'?"),
        ("burnin start spring --no-preflight", 1, "Nothing was changed"),
        ("burnin start spring --yes --read-only", 1, "--read-only"),
        ("burnin show 7", 2, "no run 7"),
    ]:
        ran = hall(*arguments.split())
        assert (ran.code, message in ran.err) == (code, True), ran
    assert (hall.cluster.logins, slurm.reasons()) == (logins, {})


def test_cancelling_gives_back_no_node_that_has_failed_or_may_still_be_loaded(hall, slurm):
    hall.exits("first", "node02", 1)
    hall.start("--wait")
    (hall.tmp / "gate.first").touch()
    hall("burnin", "resume", 1, "--retry-failed")
    until(lambda: len(hall.starts("first")) == 4)
    hall.nodes["node03"].launch_with("/no/python3")
    ran = hall("burnin", "cancel", 1)
    assert (ran.code, "Not cleaned up: node03" in ran.err) == (1, True)
    assert list(slurm.reasons()) == ["node02", "node03"]
    hall.nodes["node03"].launch_with()
    assert hall("burnin", "cancel", 1).code == 0
    assert list(slurm.reasons()) == ["node02"]


def test_a_colleague_cancels_an_interrupted_run_and_undrains_only_idle_nodes(hall, slurm):
    hall.start_gated("first")
    hall.kill_run()
    with contextlib.closing(sqlite3.connect(hall.tmp / "team.db")) as db, db:
        db.execute("UPDATE runs SET operator = 'bob/auto'")
    (hall.tmp / f"work/gputui-{os.getuid()}").rename(hall.tmp / "work/gputui-bob")
    ran = hall("burnin", "cancel", 1)
    assert (ran.code, "node[01-03] (a step of bob is still running, for " in ran.err) == (1, True)
    assert (hall.rows("SELECT state FROM runs"), len(slurm.reasons())) == ([("cancelled",)], 3)
    hall.open_gate("first")
    until(lambda: not any(node.processes for node in hall.nodes.values()))
    hall.nodes["node02"].set(1, pid=4242)
    assert "node02 (GPU 1 is in use by pid 4242" in hall("burnin", "cancel", 1).err
    assert list(slurm.reasons()) == ["node02"]
    hall.nodes["node02"].set(1, pid=0)
    ran = hall("burnin", "cancel", 1)
    assert (ran.code, "Only they can remove" in ran.err, slurm.reasons()) == (0, True, {})


def test_a_fault_that_was_seen_outlasts_a_cancel(hall, slurm):
    hall.start_gated("first")
    hall.nodes["node01"].set(1, temperature=90)
    until(lambda: hall.rows("SELECT * FROM executions WHERE step = 'first'"))
    assert verdicts(hall("burnin", "cancel", 1, "--json")) == {("first", "node01"): "fail"}
    assert list(slurm.reasons()) == ["node01"]


def test_an_older_run_does_not_release_a_node_that_has_failed_since(hall, slurm):
    hall.exits("second", "node02", 1)
    hall.start("--wait")
    hall.exits("first", "node01", 1)
    hall.exits("first", "node03", 1)
    hall("burnin", "start", "node01", "--suite", "two", "--yes", "--wait", "--no-preflight")
    hall("check", "first", "-w", "node03")
    hall.exits("second", "node02", 0)
    hall("burnin", "resume", 1, "--retry-failed", "--wait")
    assert hall("burnin", "release", 1, "--yes").code == 1
    assert list(slurm.reasons()) == ["node01", "node03"]
    assert "burn-in 2 failed" in slurm.reasons()["node01"]


def test_passing_a_suite_that_lacks_the_failed_check_releases_nothing(hall, slurm):
    (hall.tmp / "one.toml").write_text('[[steps]]\ncheck = "first"')
    hall.exits("second", "node02", 1)
    hall("burnin", "start", "node02", "--suite", "two", "--yes", "--wait", "--no-preflight")
    hall("burnin", "start", "node02", "--suite", "one", "--yes", "--wait", "--release")
    assert slurm.reasons()["node02"].startswith("gputui: burn-in 2 failed: second: in another run")
    refused = hall("burnin", "release", 2, "--yes")
    assert (refused.code, "`gputui check second -w node02`" in refused.out) == (1, True)
    hall.exits("second", "node02", 0)
    hall("check", "second", "-w", "node02")
    assert (hall("burnin", "release", 2, "--yes").code, slurm.reasons()) == (0, {})


def test_resuming_while_no_node_answers_loses_nothing(hall):
    hall.start_gated("first")
    hall.kill_run()
    for node in hall.nodes.values():
        node.launch_with("/no/python3")
    assert "Resume or cancel" in hall("burnin", "resume", 1, "--retry-failed").err
    assert hall("burnin", "resume", 1, "--wait", "--json").json["state"] == "interrupted"
    for node in hall.nodes.values():
        node.launch_with()
    hall.open_gate("first")
    assert hall("burnin", "resume", 1, "--wait").code == 0
    assert hall.starts("first") == list(hall.nodes)


def test_a_node_that_comes_late_joins_at_the_next_step(hall):
    hall.nodes["node02"].launch_with("/no/python3")
    (hall.tmp / "gate.first").touch()
    hall.start()
    until(lambda: len(hall.starts("first")) == 2)
    hall.nodes["node02"].launch_with()
    hall.open_gate("first")
    found = verdicts(hall("burnin", "show", 1, "--wait", "--json"))
    assert (found["first", "node02"], found["second", "node02"]) == ("error", "pass")
