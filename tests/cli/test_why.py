"""`why` and `stacks`, on real Slurm, torchrun, files and py-spy."""

import os
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from gputui.core.job_records import JobRecord, JobStatus
from gputui.core.model import Job
from gputui.core.telemetry import Process
from gputui.demo.launch import simulated_site
from gputui.fleet.schedulers.slurm import Slurm
from gputui.monitoring import job_ending, job_logs, job_stacks
from gputui.monitoring.monitor import Monitor
from gputui.node import job_log
from gputui.ui.app import GputuiApp
from tests.support import timed
from tests.support.needs import need_path
from tests.support.screens import shows
from tests.support.waiting import eventually, until

BUG = "[rank1]: ValueError: bad batch\n"
CRASH = """
import threading, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if dist.get_rank() == 1:
    raise ValueError("bad batch")
threading.Event().wait()
"""
RANK = """
import os, sys
def load(): print(flush=True); sys.stdin.read()
def wait(): print(flush=True); sys.stdin.read()
load() if os.environ["RANK"] == "2" else wait()
"""


def finished(slurm, folder, *arguments):
    job = slurm.run("sbatch", "--parsable", "-D", folder, *arguments)
    until(lambda: not slurm.run("squeue", "-h"), 90)
    return job


@pytest.fixture
def failed_job(make_site, tmp_path):
    """A stored job that failed. Returns its log's path."""
    path, now, store = tmp_path / "job.log", time.time(), make_site().store
    job = JobRecord(
        *("7", "ann", "llm", ("localhost",), JobStatus.FAILED, now - 60, now, 1),
        uid=os.getuid(),
        log_paths=(str(path),),
    )
    with store.audited([]):
        store.job_records.insert([job], now)
    return path


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_names_the_rank_and_node_that_brought_torchrun_down(slurm, invoke, tmp_path):
    (tmp_path / "train.py").write_text(CRASH)
    torchrun = f"{shlex.quote(sys.executable)} -m torch.distributed.run --nproc-per-node 2"
    command = f"GLOO_SOCKET_IFNAME=lo {torchrun} --standalone --local-addr 127.0.0.1 train.py"
    job = finished(slurm, tmp_path, "-w", "node03", "-o", "%x-%4j.log", "--wrap", command)
    ran = invoke("why", job, "--json", "-w", "localhost")
    answer = ran.json
    assert (ran.code, answer["cause"], answer["job"]["exit_code"]) == (1, "job", 1)
    assert answer["first_failure"] == {"rank": 1, "node": "node03"}
    assert (answer["suspects"], answer["resubmit"]["safe"]) == ([], False)
    assert "Failed first: rank 1 on node03." in invoke("why", job, "-w", "localhost").out


@pytest.mark.slow
def test_srun_names_the_node_when_the_log_has_no_known_host(slurm, invoke, tmp_path):
    task = f"[ $SLURM_PROCID = 0 ] || {{ echo {shlex.quote(BUG)} >&2; exit 1; }}"
    command = shlex.join(["srun", "sh", "-c", task])
    job = finished(slurm, tmp_path, "-w", "node[02-03]", "-N2", "--wrap", command)
    answer = invoke("why", job, "--json", "-w", "localhost").json
    assert answer["first_failure"] == {"rank": 1, "node": "node03"}


@pytest.mark.slow
async def test_a_monitor_stores_how_jobs_ended_and_a_name_forges_nothing(
    slurm, make_fleet, make_site, tmp_path
):
    fleet = make_fleet("node[01-06]", scheduler={"kind": "slurm"})
    name = "x JobState=COMPLETED\x1e\n99\x1fbob\x1fRUNNING\x1fnode02\x1fy"
    job = slurm.start_job("node01", name=name)
    await fleet._read_scheduler(fleet.site.scheduler)
    assert [each.id for node in fleet.nodes for each in node.jobs] == [job]
    assert (await job_ending.why(fleet.site, job)).job.status == "running"
    slurm.reset()
    await fleet._read_scheduler(fleet.site.scheduler)
    await fleet.store_now()
    answer = await job_ending.why(make_site(fleet={"nodes": "localhost"}), job)
    assert (answer.job.status, answer.job.nodes) == ("cancelled", ("node01",))
    assert "not a regular file" in answer.missing["log"]
    array = finished(slurm, tmp_path, "--array=4", "--wrap", "echo hello")
    [task] = await Slurm().job_records([f"{array}_4"])
    assert (task.status, Path(task.log_paths[0]).read_text()) == ("completed", "hello\n")
    assert await Slurm().job_records(["999999", "--help"]) == []


async def test_accounting_answers_for_a_job_that_the_controller_forgot(tmp_path):
    row = "7 7 ann 1000 OUT_OF_MEMORY 0:125 n[1-2] 100 200 /home/ann llm"
    scripts = {
        "squeue": "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1",
        "sacct": "case $* in *StdOut*) echo 'sacct: error: Invalid field requested' >&2; exit 1;;"
        f' esac; set -f; for field in {row}; do printf %s "$field${{2#*=}}"; done; echo',
    }
    for tool, script in scripts.items():
        (tmp_path / tool).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / tool).chmod(0o755)
    [job] = await Slurm(tmp_path).job_records(["7"])
    assert (job.status, job.nodes, job.ended_at) == ("out-of-memory", ("n1", "n2"), 200)
    assert (job.signal, job.log_paths) == (None, ("/home/ann/slurm-7.out",))


def _overwritten(path):
    path.write_text(BUG)
    os.utime(path, (time.time() + 9000,) * 2)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda path: None, "No such file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to("/dev/zero"), "not a regular file"),
        (lambda path: path.write_bytes(bytes(range(256)) * 99), "binary"),
        (_overwritten, "another job's"),
    ],
)
def test_a_bad_log_costs_only_itself(failed_job, invoke, make, problem):
    make(failed_job)
    answer = invoke("why", "7", "--json", "-w", "other").json
    assert (answer["cause"], answer["job"]["state"]) == ("unknown", "failed")
    assert problem in answer["missing"]["log"]


def test_only_the_end_of_the_users_own_file_is_read(failed_job, invoke):
    with failed_job.open("w") as file:
        file.write("[rank0]: CUDA error: uncorrectable ECC error encountered\n")
        file.seek(1 << 36)
        file.write(f"\n{BUG}")
    answer = invoke("why", "7", "--json", "-w", "other").json
    assert (answer["cause"], answer["first_failure"]["rank"]) == ("job", 1)
    assert any("last 2 MiB" in note for note in answer["notes"])
    request = {"paths": [str(failed_job)], "uid": os.getuid() + 1, "within_s": 60}
    assert job_log.read_logs(request) == {"logs": [{"problem": "the job's user does not own it"}]}


def test_a_log_on_a_hung_mount_is_read_on_the_first_node(failed_job, invoke, monkeypatch):
    failed_job.write_text(BUG)
    released = threading.Event()
    monkeypatch.setattr(job_log, "_read", lambda *_: released.wait())
    read = job_logs.read_logs
    monkeypatch.setattr(job_logs, "read_logs", lambda request: read(request | {"within_s": 0.01}))
    answer = invoke("why", "7", "--json", "-w", "localhost").json
    released.set()
    assert (answer["cause"], "log" in answer["missing"]) == ("job", False)


@pytest.mark.parametrize("job", ["7;id", "7,8", "-j", "", "../7"])
@pytest.mark.parametrize("command", ["why", "stacks"])
def test_a_bad_id_is_refused(invoke, command, job):
    ran = invoke(command, "-w", "localhost", "--", job)
    assert (ran.code, "is not a job's id" in ran.err) == (2, True)


@pytest.mark.slow
async def test_an_incident_records_its_jobs_and_explains_their_end(fleet, invoke):
    class Released:
        """A scheduler with no `job_records`."""

    jobs = (
        Job("7", "ann", "[b]llm", "running", ("n02",)),
        Job("8", "bob", "", "running", ("n02",)),
    )
    fleet.by_name["n02"].jobs = jobs
    await fleet._writer.job_records.saw_listing(Released(), jobs, fleet.now)
    fleet["n02"].set_health(3, processes=(Process(1, job="7"),))
    fleet["n02"].set_health(3, remap_failed=True)
    await fleet.run_for(2)
    await fleet._writer.job_records.saw_listing(Released(), [], fleet.now)
    await fleet.store_now()
    [incident] = invoke("history", "list", "--json").json["incidents"]
    assert incident["jobs"] == [{"id": "7", "user": "ann", "name": "[b]llm"}]
    assert "hit job 7 [b]llm (ann)" in invoke("history", "show", incident["id"]).out
    [suspect] = (await job_ending.why(fleet.site, "7")).suspects
    assert (suspect.node, suspect.gpu, suspect.rule) == ("n02", 3, "remap-failed")
    assert not (await job_ending.why(fleet.site, "8")).suspects
    app = GputuiApp(fleet)
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("2", "L")
        await shows(app, "2 jobs that gputui saw end", "7 [b]llm")
        await pilot.press("slash", *"ann", "enter", "enter")
        await shows(app, "Cause: hardware.", "Keep it off n02.")


async def test_jobs_that_no_scheduler_lists_are_stored_too(fleet):
    over = timed.job(["n01"], job_id="run:a", state="failed", quiet_s=300)
    await timed.run_jobs(fleet, over, timed.job(["n02"], job_id="run:b"), seconds=2)
    await fleet.store_now()
    states = [(await job_ending.why(fleet.site, job)).job.status for job in ("run:a", "run:b")]
    assert states == ["failed", "running"]


@pytest.fixture
def ranks():
    """Four ranks of job 7, and one of job 8."""
    processes = [
        subprocess.Popen(
            [sys.executable, "-S", "-c", RANK],
            env={"SLURM_JOB_ID": f"{os.getpid()}{job}", "RANK": rank},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for job, rank in zip("77778", "01232", strict=True)
    ]
    for process in processes:
        process.stdout.readline()
    yield processes
    for process in processes:
        process.communicate()


@pytest.mark.slow
def test_stacks_shows_the_odd_rank_and_a_refusal_costs_one_dump(
    ranks, invoke, monkeypatch, tmp_path
):
    real = need_path(Path(sys.executable).with_name("py-spy"))
    (tmp_path / "py-spy").write_text(
        f'#!/bin/sh\necho "$@" >>{tmp_path}/calls\n'
        f'[ "$5" != {ranks[3].pid} ] || {{ echo Permission Denied >&2; exit 1; }}\n{real} "$@"\n'
    )
    (tmp_path / "py-spy").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    ran = invoke("stacks", f"{os.getpid()}7", "-w", "localhost", "--json")
    odd, rest = ran.json["groups"]
    assert odd["ranks"] == [{"node": "localhost", "rank": 2, "pid": ranks[2].pid}]
    assert (odd["odd"], odd["frames"][0]["function"], len(rest["ranks"])) == (True, "load", 2)
    [missing] = ran.json["missing"]
    assert (ran.code, missing["rank"], "Permission Denied" in missing["problem"]) == (3, 3, True)
    calls = {f"dump --json --nonblocking --pid {process.pid}" for process in ranks[:4]}
    assert set((tmp_path / "calls").read_text().splitlines()) == calls


@pytest.mark.slow
async def test_the_demo_answers_both():
    with simulated_site(48, replays_after_s=600) as site:
        stacks, crash = await job_stacks.stacks_of(site, "4723"), await job_ending.why(site, "4698")
    assert ([dump.label for dump in stacks.odd], stacks.simulated) == (["rank 12 on gpu017"], True)
    assert (crash.diagnosis.cause, crash.rank, crash.simulated) == ("job", 5, True)


@pytest.mark.slow
async def test_the_jobs_screen_shows_stacks_and_why():
    with simulated_site(48, replays_after_s=600) as site:
        app = GputuiApp(Monitor(site, await site.hosts()))
        async with app.run_test(size=(80, 24)) as pilot:
            await pilot.press("2")
            # Its 16 GPUs are known from the scheduler before both nodes' ranks have reported.
            jobs = app.monitor.jobs
            await eventually(
                lambda: any(r.key.id == "4723" and len(r.ranks) == 16 for r in jobs.reports)
            )
            await shows(app, "asr-large")
            await pilot.press("slash", *"asr-large", "enter", "K")
            await shows(app, "(SIMULATED)", "▲ 1 rank: rank 12 on gpu017", "_next_data")
            await pilot.press("escape", "W")
            await shows(app, "It is still running.")
            await pilot.press("escape", "L")
            await shows(app, "4698 vit-g14")
            await pilot.press("down", "enter")
            await shows(app, "Failed first: rank 5 on gpu001.")
