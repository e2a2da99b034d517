"""How a recovery is described."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gputui.actions.action import Note
from gputui.actions.reset_policy import gpus_named
from gputui.burnin.suites import Suite
from gputui.core import hostlist
from gputui.core.artifacts import Artifact
from gputui.core.config import Config
from gputui.core.model import Job, Remedy
from gputui.core.recovery_records import RecoveryCase, StepName
from gputui.core.text import counted, duration
from gputui.recovery import chain

_MOST_PLANS = 3
_MOST_JOBS = 3


def plans(cases: Mapping[str, RecoveryCase], suite: Suite, requeue: bool) -> list[list[Note]]:
    """A paragraph for each group of nodes that take the same steps."""
    alike = defaultdict(list)
    for name, case in cases.items():
        alike[_plan(case, suite, requeue)].append(name)
    blocks = []
    for plan, names in list(alike.items())[:_MOST_PLANS]:
        fault = cases[names[0]].fault
        what = fault.summary if fault else "drained, and shows no fault now"
        such_as = f"such as {names[0]}, " * (len(names) > 1)
        blocks.append([Note(f"{hostlist.compress(names)}: {such_as}{what}", "accent"), *plan])
    if more := sum(map(len, list(alike.values())[_MOST_PLANS:])):
        blocks.append([Note(f"And {counted(more, 'more node')}, each with its own steps.")])
    return blocks


def _plan(case: RecoveryCase, suite: Suite, requeue: bool) -> tuple[Note, ...]:
    steps = chain.planned_steps(case, requeue)
    takes = duration(sum(step.expected_s for step in suite.progress(1)))
    words = {
        StepName.DRAIN: "Drain",
        StepName.COLLECT: "collect evidence",
        StepName.JOBS: "requeue its jobs" if requeue else "wait for its jobs",
        StepName.RESET: f"reset {gpus_named(case.gpus)}",
        StepName.REBOOT: "reboot",
        StepName.VERIFY: "look for faults",
        StepName.CHECK: f"run {suite.name} ({takes})",
        StepName.UNDRAIN: "undrain, on probation",
    }
    line = Note(" → ".join(words[step] for step in steps) + ".")
    if case.beyond_recovery:
        return line, Note(f"It then stays drained for repair: {case.beyond_recovery}.", "warning")
    if StepName.RESET in steps:
        return line, Note("If the reset does not fix it, it is rebooted once.", "warning")
    if case.fault and case.fault.remedy is Remedy.DRAIN:
        return line, Note("A reboot is not known to fix this. It is tried once.", "warning")
    return line, Note("If a fault is left, it stays drained for repair.", "muted")


def need_of_torch(suite: Suite, config: Config) -> list[Note]:
    """Only a load could prove that torch works there, and its GPUs are faulty now."""
    says_where = config.fleet.check_python or config.checks.prefix
    if says_where or not any(step.check.needs_torch for step in suite.steps):
        return []
    text = (
        f"{suite.name} needs torch with CUDA or ROCm in the node's python3, or the node "
        "stays drained. To use another Python, set check_python under [fleet]."
    )
    return [Note(text, "warning")]


def evidence(node: str, items: Sequence[Artifact]) -> str:
    stored = sum(item.state == "stored" for item in items)
    hint = f"; `gputui audit -w {node}` has the details" * (stored < len(items))
    return f"{stored} of {len(items)} items{hint}"


def jobs_named(jobs: Sequence[Job]) -> str:
    shown = ", ".join(f"{job.queue_id or job.id} ({job.user})" for job in jobs[:_MOST_JOBS])
    more = f" and {len(jobs) - _MOST_JOBS:,} more" * (len(jobs) > _MOST_JOBS)
    return f"job{'s' * (len(jobs) > 1)} {shown}{more}"


def effect_on_jobs(
    jobs: Sequence[Job] | None, evicts: bool, requeue: bool, how_to_requeue: str, waits: bool
) -> list[Note]:
    if jobs is None:
        return [Note("Its jobs cannot all be listed, and a reboot needs that.", "warning")]
    if not jobs:
        return [Note("No job is running there.")]
    if requeue:
        moves = "Evicts, within their budgets," if evicts else "Requeues"
        lost = "Work since the last checkpoint is lost."
        moved = [job for job in jobs if evicts or job.can_requeue]
        notes = [Note(f"{moves} {jobs_named(moved)}. {lost}", "warning")] if moved else []
        if staying := [job for job in jobs if job not in moved]:
            text = f"Waits for {jobs_named(staying)} to end, which may not be requeued."
            notes.append(Note(text, "warning"))
        return notes
    verb = "evict" if evicts else "requeue"
    if not waits:
        return [Note(f"Leaves {jobs_named(jobs)} running. {how_to_requeue} to {verb} instead.")]
    return [Note(f"Waits for {jobs_named(jobs)} to end. {how_to_requeue} to {verb} instead.")]
