"""A recovery in words: a row for each node, and one node's steps."""

from collections import Counter
from collections.abc import Iterable

from gputui.core.recovery_records import (
    NodeRecovery,
    RecoveryOutcome,
    RecoveryStep,
    StepName,
    StepState,
)
from gputui.core.text import clean, duration
from gputui.monitoring.fleet_status import recovery_in_brief
from gputui.recovery import chain
from gputui.ui.burnin import run_lines
from gputui.ui.burnin.run_loader import Digest
from gputui.ui.widgets.lines import Line, Span, clipped, fit, joined, spread, wrapped

_TO_COME: Span = ("·", "muted")
_INTERRUPTED: Span = ("▲", "warning")
_SIGNS: dict[StepState, Span] = {
    StepState.RUNNING: run_lines.RUNNING,
    StepState.DONE: ("✔", "ok"),
    StepState.SKIPPED: ("–", "muted"),
    StepState.REFUSED: ("▲", "warning"),
    StepState.FAILED: ("▲", "warning"),
    StepState.FAULTY: ("✖", "critical"),
    StepState.UNKNOWN: ("?", "unknown"),
}
_OUTCOME_SIGNS = {
    RecoveryOutcome.RECOVERED: _SIGNS[StepState.DONE],
    RecoveryOutcome.NEEDS_REPAIR: _SIGNS[StepState.FAULTY],
    RecoveryOutcome.REFUSED: _SIGNS[StepState.REFUSED],
    RecoveryOutcome.FAILED: _SIGNS[StepState.FAILED],
    RecoveryOutcome.UNKNOWN: _SIGNS[StepState.UNKNOWN],
}
_PURPOSES = {
    StepName.DRAIN: "keep new jobs off it",
    StepName.COLLECT: "store the evidence for a claim",
    StepName.JOBS: "wait for its jobs to end",
    StepName.RESET: "reset the GPUs that need it",
    StepName.REBOOT: "reboot it, and wait for the new boot",
    StepName.VERIFY: "see whether the fault has gone",
    StepName.CHECK: "test it under load",
    StepName.UNDRAIN: "return it to service, on probation",
}
_NAME_WIDTH = 9
_TIME_WIDTH = 5
# From this width a node's row names its steps.
_ROOMY_WIDTH = 130


def tally(digest: Digest) -> Line:
    counts = Counter(map(_state, digest.recoveries))
    return joined(
        [(f"{sign} {n:,} {word}", f"{ink} bold") for ((sign, ink), word), n in counts.items()], "  "
    )


def node_rows(digest: Digest, shown: Iterable[int], width: int) -> list[Line]:
    names = min(width // 3, max(len(each.node) for each in digest.recoveries))
    return [
        clipped(_node_row(digest.recoveries[y], digest.requeue, names, width), width) for y in shown
    ]


def steps(
    digest: Digest, recovery: NodeRecovery, now: float, width: int, height: int, *, can_act: bool
) -> list[Line]:
    """To fit `height`, each step gets one line, then the gaps go, and then the first lines."""
    fault = recovery.case.fault
    summary = clean(fault.summary) if fault else "none, but it was drained"
    cause = clipped([("Fault: ", "muted"), (summary, "text bold")], width)
    ending = _ending(digest, recovery, width, can_act)
    for roomy in (True, False):
        lines = [cause, []]
        for step in recovery.steps:
            lines += _step_lines(digest, recovery, step, now, width, roomy)
        lines += [
            clipped([*_lead(_TO_COME, name, "muted"), (_purpose(digest, name), "muted")], width)
            for name in chain.steps_to_come(recovery, digest.requeue)
        ]
        lines += [[], *ending]
        if len(lines) <= height:
            return lines
    return [line for line in lines if line][-height:]


def _state(recovery: NodeRecovery) -> tuple[Span, str]:
    if recovery.outcome:
        return _OUTCOME_SIGNS[recovery.outcome], recovery.outcome.replace("-", " ")
    return (_INTERRUPTED, "interrupted") if recovery.interrupted else (run_lines.RUNNING, "running")


def _sign(recovery: NodeRecovery, step: RecoveryStep) -> Span:
    stopped = recovery.interrupted and step.state is StepState.RUNNING
    return _INTERRUPTED if stopped else _SIGNS[step.state]


def _node_row(recovery: NodeRecovery, requeue: bool, names: int, width: int) -> Line:
    marks = [(_sign(recovery, step), step.name) for step in recovery.steps]
    marks += [(_TO_COME, name) for name in chain.steps_to_come(recovery, requeue)]
    if width >= _ROOMY_WIDTH:
        strip = [(f"{sign} {name:<8}", ink) for (sign, ink), name in marks]
    else:
        strip = [(f"{sign} ", ink) for (sign, ink), _ in marks]
    gap = " " * len(strip[0][0]) * (len(StepName) - len(strip)) if strip else ""
    words = clean(recovery_in_brief(recovery))
    return [(fit(recovery.node, names) + "  ", "text bold"), *strip, (gap, ""), (words, "muted")]


def _lead(sign: Span, name: str, ink: str) -> Line:
    return [sign, (f" {name:<{_NAME_WIDTH}}", ink)]


def _purpose(digest: Digest, name: StepName) -> str:
    return "requeue its jobs" if name is StepName.JOBS and digest.requeue else _PURPOSES[name]


def _step_lines(
    digest: Digest, recovery: NodeRecovery, step: RecoveryStep, now: float, width: int, roomy: bool
) -> list[Line]:
    running = step.state is StepState.RUNNING and not recovery.interrupted
    lead = _lead(_sign(recovery, step), step.name, "accent bold" if running else "text")
    indent: Span = (" " * (_NAME_WIDTH + 2), "")
    room = width - len(indent[0]) - _TIME_WIDTH
    text = clean(step.detail) or _purpose(digest, step.name)
    ink = "muted" if step.state in (StepState.DONE, StepState.SKIPPED) else "text"
    first, *others = wrapped(text, ink, room) if roomy else [clipped([(text, ink)], room)]
    if step.name is StepName.CHECK:
        checks = _checks(digest, recovery.node, now, running)
        if roomy:
            others += [clipped([*mark, (words, "muted")], room) for mark, words in checks]
        elif running:
            first = clipped([span for mark, _ in checks for span in mark], room)
    ended_at = now if running else step.ended_at
    took = (
        [(duration(ended_at - step.started_at), "accent" if running else "muted")]
        if ended_at
        else []
    )
    return [spread([*lead, *first], took, width), *([indent, *line] for line in others)]


def _checks(digest: Digest, node: str, now: float, running: bool) -> list[tuple[Line, str]]:
    """Each step of the suite: its sign and name, and what it found or how far it is."""
    checks = []
    names = max((len(step.name) for step in digest.run.steps), default=0)
    for step in digest.run.steps:
        sign, words = _TO_COME, f"about {duration(step.expected_s)}"
        if result := digest.results.get((node, step.name)):
            sign, words = run_lines.result_sign(result), clean(result.summary)
        elif running and step.started_at and run_lines.under_way(digest.run, step):
            sign, words = run_lines.RUNNING, f"{duration(now - step.started_at)} of {words}"
        checks.append(([sign, (f" {clean(step.name):<{names}}  ", "text")], words))
    return checks


def _ending(digest: Digest, recovery: NodeRecovery, width: int, can_act: bool) -> list[Line]:
    if recovery.under_way:
        return wrapped("It goes on if you leave this screen, or quit.", "muted", width)
    (sign, ink), _ = _state(recovery)
    words = clean(recovery_in_brief(recovery)).rstrip(".")
    lines = wrapped(f"{words[:1].upper()}{words[1:]}.", f"{ink} bold", width, (f"{sign} ", ink))
    if recovery.outcome is RecoveryOutcome.RECOVERED:
        advice = "If this fault is back within a week, the next recovery ends in a repair."
    elif not can_act:
        return lines
    elif recovery.interrupted:
        advice = f"{clean(digest.run.note)} Press R to go on, or x to cancel.".lstrip()
    elif recovery.outcome is RecoveryOutcome.NEEDS_REPAIR:
        advice = "It stays drained. Press r to send it to repair."
    else:
        advice = "Deal with the cause, and press v to start again."
    return lines + wrapped(advice, "", width, ("  → ", "accent"))
