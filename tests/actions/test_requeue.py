"""`gputui requeue` on a real Slurm."""

import time

import pytest

from gputui.actions.action import Option
from gputui.actions.requeue import Requeue
from gputui.actions.requeue_preview import loss_note, room_notes
from gputui.actions.site import operator_name
from gputui.core.errors import InputError
from gputui.core.model import Job, Outcome, SchedulerNode
from gputui.store.records import JobInterval
from tests.support import servers
from tests.support.waiting import until


@pytest.fixture
def site(make_site, slurm):
    return make_site(scheduler={"kind": "slurm"})


def submit(slurm, *flags, running=1):
    job = slurm.run("sbatch", "--parsable", "-o", "/dev/null", *flags, "--wrap", "sleep 300")
    until(lambda: len(slurm.running_jobs()) == running)
    return job


async def test_it_previews_requeues_once_and_is_found_under_the_node(site, slurm):
    job_id = submit(slurm, "-N2", "-w", "node[02-03]")
    [job] = await site.scheduler.jobs()
    now = time.time()
    timed = JobInterval(job_id, "x", operator_name(), now, now + 9, 16, "compute")
    site.store.jobs.add([timed._replace(checkpoint=0.01, checkpoint_stall_s=18)])
    action = Requeue(site, [job_id], for_node="node03", faulty={"node03"})
    await action.read()
    text = " ".join(note.text for block in action.preview(Option.by_flag).blocks for note in block)
    assert "node03: faulty and not drained" in text
    assert "It needs 2 nodes: 1 of its own and 4 idle ones" in text
    assert "since its last checkpoint: up to" in text
    [result] = await action.apply()
    assert (result.name, result.outcome) == (job_id, Outcome.REQUEUED)
    assert (await Requeue(site, [job]).apply())[0].outcome is Outcome.UNCHANGED
    until(lambda: slurm.run("squeue", "-h", "-o", "%T") == "PENDING")
    assert site.store.audit(["node03"], 9)[0].outcome is Outcome.REQUEUED


def test_one_task_of_an_array_is_requeued_and_never_all(slurm, invoke):
    array = submit(slurm, "--array=1-3", running=3)
    ran = invoke("requeue", array, "--yes")
    assert (ran.code, f"Name one: {array}_" in ran.out) == (1, True)
    assert "--read-only is on" in invoke("requeue", f"{array}_3", "--yes", "--read-only").err
    ran = invoke("requeue", f"{array}_3", "--yes", "--json")  # its own id is the array's
    assert (ran.code, ran.json["nodes"][0]["outcome"]) == (0, "requeued")
    running = slurm.run("squeue", "-h", "-t", "R", "-o", "%i").split()
    assert sorted(running) == [f"{array}_1", f"{array}_2"]


async def test_what_cannot_be_requeued_keeps_running(site, slurm, make_site):
    job = submit(slurm, "--no-requeue")
    refused, unknown = await Requeue(site, [job, "9; rm x"]).apply()
    assert (refused.outcome, "--no-requeue" in refused.detail) == ("refused", True)
    assert (unknown.outcome, "no running job" in unknown.detail) == ("refused", True)
    with servers.stopped(slurm.daemon("slurmctld")):
        hasty = make_site(scheduler={"kind": "slurm", "timeout_s": 0.3})
        assert (await Requeue(hasty, [job]).apply())[0].outcome is Outcome.FAILED
    assert slurm.running_jobs() == [job]


def test_kubernetes_is_pointed_to_eviction(make_site):
    with pytest.raises(InputError, match="--evict"):
        Requeue(make_site(scheduler={"kind": "kubernetes"}), ["7"])


def test_the_preview_counts_only_healthy_free_nodes_and_guesses_no_checkpoint():
    states = {"a": "allocated", "b": "down", "c": "allocated", "d": "idle"}
    nodes = {name: SchedulerNode(name=name, state=state) for name, state in states.items()}
    job = Job("7", "ada", "train", "running", ("a", "b"), started_at=0)
    [note] = room_notes(job, nodes, {"d"})
    assert "wait in the queue for 1 more" in note.text
    assert "up to 30m (8 GPU-hours)" in loss_note(job, 16, 1800, 7200).text
    assert "not known" in (text := loss_note(job, 16, None, 7200).text)
    assert "since its start: 2h" in text
