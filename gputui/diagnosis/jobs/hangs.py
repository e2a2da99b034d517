"""Detects a hung job, and works out which ranks the others are waiting for."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from gputui.core import hostlist
from gputui.core.model import Finding, Remedy
from gputui.core.text import clean
from gputui.diagnosis.jobs import blame
from gputui.diagnosis.jobs.model import Bottleneck, Culprit, JobDiagnosis, JobKey
from gputui.diagnosis.jobs.probes import RasEvidence
from gputui.diagnosis.jobs.ranks import RankReport
from gputui.diagnosis.jobs.wording import ranks, seconds
from gputui.diagnosis.rules.notices import JOB_HUNG

HUNG = JOB_HUNG

_TIMEOUT_S = 60
# When some rank is seen to wait for another, a long pause is less likely to be work.
_TIMEOUT_WITH_WAITS_S = 30
_TIMEOUT_STEPS = 10
_TIMEOUT_BEFORE_STEPS_S = 900
_TIMEOUT_IN_CHECKPOINT_S = 600
_TIMEOUT_IN_EVALUATION_S = 1800
_FROZEN_AFTER_S = 10
_MAX_WORLD = 1 << 17


class Hang(NamedTuple):
    finding: Finding
    verdict: JobDiagnosis


def hang_of(
    key: JobKey, heard: Sequence[RankReport], unheard: Sequence[RankReport], faults: blame.Faults
) -> Hang | None:
    """`unheard` were last seen running on nodes that no longer answer."""
    if any(r.told.quiet_s <= _TIMEOUT_WITH_WAITS_S and r.running for r in heard):
        return None
    if not (running := [reading for reading in heard if reading.running]):
        return None
    newest = min(running, key=lambda reading: reading.told.quiet_s)
    quiet_s = newest.told.quiet_s
    if quiet_s <= _timeout_s(heard, running, unheard):
        return None

    absent = {"on a node that does not answer": [*unheard]} | _blocking_ranks(heard, running)
    absent = {why: readings for why, readings in absent.items() if readings}
    suspects = list({id(r): r for readings in absent.values() for r in readings}.values())
    evidence = [f"{_who(readings)}: {why}" for why, readings in absent.items()]
    gone = {id(reading) for reading in suspects}
    if waiting := [reading for reading in running if id(reading) not in gone]:
        evidence.append(f"{_who(waiting)}: stopped{_where(waiting)}")
    if missing := _missing([*heard, *unheard]):
        evidence.append(f"{ranks(missing)}: never arrived, or on a node that is not watched")

    culprit = _culprit(suspects, running, faults)
    if culprit and culprit.explained_by:
        evidence.append(f"{culprit.node}: {culprit.explained_by.summary}")
        remedy = culprit.explained_by.remedy
        action = f"Drain {culprit.node}, and restart the job from its last checkpoint."
    elif unheard:
        silent = hostlist.compress({reading.rank.node for reading in unheard})
        remedy = Remedy.TELL_SITE
        action = f"Find out why there is no answer from {silent}, and restart the job elsewhere."
    else:
        remedy = Remedy.TELL_OWNER
        action = f"Do not drain: no finding explains it. See {_where_to_look(suspects)}, "
        if all(map(_may_be_working, suspects or running)):
            evidence.append("a long evaluation or upload looks the same: see GPUTUI_HUNG_AFTER_S")
            action += "and restart the job if it is stuck."
        else:
            action += "and restart the job."
    held_by = f", waiting for {ranks(r.rank.number for r in suspects)}" if suspects else ""
    summary = f"hung for {seconds(quiet_s)}{held_by}"
    finding = HUNG.advising(remedy, action).finding(
        f"job {key.label} is hung{held_by}",
        newest.quiet_since,
        *evidence,
        device=f"{key.label} of {key.user}",
    )
    verdict = JobDiagnosis(
        bound=Bottleneck.UNATTRIBUTED,
        summary=summary,
        action=action,
        remedy=remedy,
        evidence=tuple(evidence),
        lost=1.0,
        culprit=culprit,
    )
    return Hang(finding, verdict)


def with_ras(hang: Hang, ras: RasEvidence) -> Hang | None:
    """None if its collectives go on. RAS names the awaited rank only if the timings do not."""
    finding, verdict = hang
    if ras.progressing:
        return None
    if verdict.culprit:
        return hang
    evidence = (*ras.lines, *verdict.evidence)
    return Hang(
        finding.but(summary=finding.summary + ras.waiting_for, evidence=evidence),
        structs.replace(
            verdict,
            summary=verdict.summary + ras.waiting_for,
            evidence=evidence,
            culprit=ras.culprit,
        ),
    )


def _timeout_s(
    reporting: Sequence[RankReport],
    running: Sequence[RankReport],
    unreachable: Sequence[RankReport],
) -> float:
    if unreachable or any(reading.told.state in ("died", "failed") for reading in reporting):
        return _TIMEOUT_WITH_WAITS_S
    return max(_usual_timeout_s(running), *(r.told.hung_after_s or 0 for r in running))


def _usual_timeout_s(running: Sequence[RankReport]) -> float:
    if any(r.told.phase == "evaluation" and not r.told.error for r in running):
        return _TIMEOUT_IN_EVALUATION_S
    if any(reading.told.phase == "checkpoint" for reading in running):
        stalls_s = [r.told.checkpoint.stall_s for r in running if r.told.checkpoint]
        return max(_TIMEOUT_IN_CHECKPOINT_S, 3 * max(stalls_s, default=0))
    step_s = max((reading.pace.step_s for reading in running if reading.pace), default=None)
    if step_s is None:
        return _TIMEOUT_BEFORE_STEPS_S
    waits = any(reading.told.phase == "collective" for reading in running)
    return max(_TIMEOUT_WITH_WAITS_S if waits else _TIMEOUT_S, _TIMEOUT_STEPS * step_s)


def _blocking_ranks(
    reporting: Sequence[RankReport], running: Sequence[RankReport]
) -> dict[str, list[RankReport]]:
    """The ranks that keep the others waiting, grouped by symptom."""
    absent = _gpu_errors(reporting) | _dead_ranks(reporting)
    if any(reading.told.error for reading in running):
        return absent
    frozen = [reading for reading in running if reading.told.silent_s > _FROZEN_AFTER_S]
    if 0 < len(frozen) < len(running):
        return absent | {"frozen; its process writes nothing": frozen}
    if any(reading.told.phase == "collective" for reading in running):
        outside = [reading for reading in running if reading.told.phase != "collective"]
        return absent | {
            "ended while the others went on": [r for r in reporting if r.told.state == "ended"],
            f"never reached the collective; stopped{_where(outside)}": outside,
        }
    # With NCCL a rank waits on its GPU, which is not timed. The others wait for the one behind.
    most_steps = max(reading.told.steps for reading in running)
    behind = [r for r in running if r.told.steps < most_steps or r.told.phase is not None]
    if 2 * len(behind) <= len(running):
        absent[f"behind the others; stopped{_where(behind)}"] = behind
    return absent


def _may_be_working(reading: RankReport) -> bool:
    """Work with no step, batch or copy in it looks the same as a hang."""
    timings = reading.told
    is_well = reading.running and not timings.error and timings.silent_s <= _FROZEN_AFTER_S
    return is_well and timings.phase in (None, "evaluation")


def _missing(readings: Sequence[RankReport]) -> set[int]:
    world = max(reading.told.world or 0 for reading in readings)
    return set(range(min(world, _MAX_WORLD))) - {reading.told.rank for reading in readings}


def _culprit(
    suspects: Sequence[RankReport], running: Sequence[RankReport], faults: blame.Faults
) -> Culprit | None:
    for rank in (reading.rank for reading in suspects or running):
        if fault := blame.stopping(rank, faults):
            return Culprit(rank.number, rank.node, rank.gpu, "absent", fault)
    if not suspects:
        return None
    rank = suspects[0].rank
    return Culprit(rank.number, rank.node, rank.gpu, "absent")


def _where_to_look(suspects: Sequence[RankReport]) -> str:
    if not suspects:
        return "its log"
    first = suspects[0]
    if first.running and first.told.pid and not first.told.error:
        return f"`py-spy dump -p {first.told.pid}` on {first.rank.node}"
    return f"the log of rank {first.rank.number}"


def with_casualties(verdict: JobDiagnosis, heard: Sequence[RankReport], over: bool) -> JobDiagnosis:
    """Adds ranks that died, failed or had a GPU error. In an ended job they decide the advice."""
    troubled = [r for r in heard if r.told.state != "running" or r.told.error]
    gone, errors = _dead_ranks(troubled), _gpu_errors(troubled)
    evidence = [f"{_who(readings)}: {why}" for why, readings in (errors | gone).items() if readings]
    if not evidence:
        return verdict
    verdict = structs.replace(verdict, evidence=(*evidence, *verdict.evidence))
    if not over:
        return verdict
    stopped = itertools.chain(*(errors or gone).values())
    first = min(stopped, key=lambda reading: reading.quiet_since).rank
    which = "whose GPU returned an error" if errors else "the first to stop"
    action = f"See the log of rank {first.number}, {which}, and {first.node}'s findings."
    if not (errors or gone["failed"]):  # a signal leaves no last line, whoever sent it
        action += " A job that was cancelled looks the same."
    return structs.replace(verdict, action=action, remedy=Remedy.TELL_OWNER)


def _dead_ranks(reporting: Sequence[RankReport]) -> dict[str, list[RankReport]]:
    return {state: [r for r in reporting if r.told.state == state] for state in ("died", "failed")}


def _gpu_errors(reporting: Sequence[RankReport]) -> dict[str, list[RankReport]]:
    """The job's own code can cause such an error, so it is no reason to drain."""
    failed = [reading for reading in reporting if reading.told.error]
    if not failed:
        return {}
    first = min(failed, key=lambda reading: reading.quiet_since).told.error or ""
    return {f"its GPU returned an error: {clean(first)}": failed}


def _who(readings: Sequence[RankReport]) -> str:
    nodes = hostlist.compress({reading.rank.node for reading in readings})
    return f"{ranks(reading.rank.number for reading in readings)} on {nodes}"


def _where(readings: Sequence[RankReport]) -> str:
    steps = min((reading.told.steps for reading in readings), default=0)
    phases = {reading.told.phase for reading in readings}
    inside = {
        "collective": " in a collective",
        "dataloader": " in the dataloader",
        "checkpoint": " in a checkpoint",
        "pcie": " in a copy",
        "evaluation": " in an evaluation",
    }.get(phases.pop() or "" if len(phases) == 1 else "", "")
    return f"{inside} after step {steps:,}"
