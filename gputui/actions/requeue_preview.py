"""Whether a requeued job can start again, and what it loses, in words."""

from collections.abc import Collection, Mapping

from gputui.actions.action import Note
from gputui.core import hostlist
from gputui.core.model import Job, SchedulerNode
from gputui.core.text import counted, duration
from gputui.fleet.schedulers.protocol import gpu_nodes


def room_notes(job: Job, nodes: Mapping[str, SchedulerNode], faulty: Collection[str]) -> list[Note]:
    healthy = [name for name in gpu_nodes(nodes) if nodes[name].in_service and name not in faulty]
    own = set(job.nodes)
    kept = sum(name in own for name in healthy)
    idle = sum(name not in own and _is_free(nodes[name]) for name in healthy)
    room = (
        f"It needs {counted(len(own), 'node')}: {kept:,} of its own and "
        f"{counted(idle, 'idle one')} are healthy and in service"
    )
    if (short := len(own) - kept - idle) > 0:
        notes = [Note(f"{room}. It will wait in the queue for {short:,} more.", "warning")]
    else:
        notes = [Note(f"{room}. That is enough, if its partition and its priority allow.")]
    serving = (n for n in own if n in faulty and n in nodes and nodes[n].in_service)
    if names := hostlist.compress(serving):
        text = f"{names}: faulty and not drained, so the job may start there again. Drain it first."
        notes.insert(0, Note(text, "critical"))
    return notes


def loss_note(job: Job, gpus: int, checkpoint_every_s: float | None, now: float) -> Note:
    """The hook measures how far apart checkpoints are, which is the most that can be lost."""
    ran_s = None if job.started_at is None else max(0.0, now - job.started_at)
    if checkpoint_every_s is not None:
        lost_s = checkpoint_every_s if ran_s is None else min(checkpoint_every_s, ran_s)
        return Note(f"It loses the work since its last checkpoint: up to {_work(lost_s, gpus)}.")
    text = "The work lost is not known, since no checkpoint of it was timed."
    if ran_s is not None:
        text += f" At most it is all since its start: {_work(ran_s, gpus)}."
    return Note(text, "warning")


def _is_free(node: SchedulerNode) -> bool:
    return node.state == "idle" and not node.busy and "reserved" not in node.flags


def _work(seconds: float, gpus: int) -> str:
    gpu_hours = round(seconds * gpus / 3600)
    return duration(seconds) + f" ({counted(gpu_hours, 'GPU-hour')})" * (gpu_hours > 0)
