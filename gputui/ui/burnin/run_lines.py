"""Runs, tranches and results in words."""

from gputui.burnin.reports import run_summary
from gputui.burnin.suites import estimate
from gputui.core import hostlist
from gputui.core.check_results import CheckResult, CheckVerdict, Run, StepProgress
from gputui.core.config import Tranche
from gputui.core.text import UNKNOWN, clean, counted, duration, figure
from gputui.ui.burnin.run_loader import Digest
from gputui.ui.widgets.lines import Column, Line, Span, clipped, joined, spread, wrapped

INKS = {
    CheckVerdict.FAIL: "critical",
    CheckVerdict.ERROR: "warning",
    CheckVerdict.INCOMPLETE: "unknown",
    CheckVerdict.PASS: "ok",
}
RUNNING: Span = ("●", "accent")

_STATE_INKS = {"waiting": "accent", "running": "accent", "interrupted": "warning"}
_TRANCHE_COLUMNS = (Column("TRANCHE", 12), Column("NODES", 5, True), Column("RANGE", 22))
_RUN_COLUMNS = (Column("RUN", 4), Column("TARGET", 16), Column("SUITE", 12), Column("STATE", 11))
_BAR_WIDTH = 12


def sign(verdict: CheckVerdict) -> Span:
    return run_summary.SIGNS[verdict], INKS[verdict]


def result_sign(result: CheckResult) -> Span:
    return run_summary.sign_of(result), "muted" if result.skipped else INKS[result.verdict]


def under_way(run: Run, step: StepProgress) -> bool:
    return run.state == "running" and step.started_at is not None and step.ended_at is None


def _heading(columns: tuple[Column, ...], last: str) -> Line:
    return [*(column.cell(column.title, "muted") for column in columns), (last, "muted")]


TRANCHE_HEADING = _heading(_TRANCHE_COLUMNS, "LATEST RUN")
RUN_HEADING = _heading(_RUN_COLUMNS, "PROGRESS")


def tranche_row(tranche: Tranche, latest: Run | None) -> Line:
    name, count, names = _TRANCHE_COLUMNS
    line = [
        name.cell(tranche.name, "text bold"),
        count.cell(f"{len(tranche.nodes):,}" if tranche.nodes else UNKNOWN),
        names.cell(hostlist.compress(tranche.nodes) or "no nodes named yet", "muted"),
    ]
    if latest is None:
        return [*line, ("none", "muted")]
    return [*line, (f"{latest.id} {clean(latest.suite)}, ", ""), _state(latest)]


def run_row(run: Run, now: float) -> Line:
    number, target, suite, state = _RUN_COLUMNS
    held = f"{len(run.held):,} still drained" if run.held else ""
    past = [(f"{duration(now - run.started_at)} ago", "muted"), (held, "accent")]
    return [
        number.cell(str(run.id), "text bold"),
        target.cell(clean(run.target)),
        suite.cell(_what(run)),
        state.cell(*_state(run)),
        *(
            _progress(run, now)
            if run.active and run.kind != "recovery"
            else joined([*past, (run.operator, "muted")])
        ),
    ]


def title(run: Run) -> str:
    return clean(f"Run {run.id}: {_what(run)} on {run.target}", 60)


def _what(run: Run) -> str:
    return clean(run.suite) if run.kind == "burn-in" else run.kind.replace("-", " ")


def progress_line(digest: Digest, now: float, width: int) -> Line:
    """How far the run is, and what it has found."""
    run = digest.run
    counts = [
        (f"{run_summary.SIGNS[verdict]} {count:,} {verdict}", f"{INKS[verdict]} bold")
        for verdict in CheckVerdict
        # Until the last step, every node that has not failed is incomplete.
        if (count := digest.tally[verdict])
        and not (run.active and verdict is CheckVerdict.INCOMPLETE)
    ]
    left: Line = [_state(run), ("  ", "")]
    if run.state == "running":
        to_do = (n for n, step in enumerate(run.steps, 1) if step.ended_at is None)
        place = f" · step {next(to_do, len(run.steps))} of {len(run.steps)}"
        left += [*_progress(run, now), (place, "muted")]
    elif run.ended_at and not run.note:
        left.append((f"took {duration(run.ended_at - run.started_at)}", "muted"))
    if run.held and not run.active:
        left.append((f" · {counted(len(run.held), 'node')} still drained", "accent"))
    if run.note:
        left.append((f"  {clean(run.note)}", "warning"))
    return spread(left, joined(counts, "  "), width)


def result_lines(digest: Digest, node: str, step: StepProgress, width: int) -> list[Line]:
    result = digest.results.get((node, step.name))
    if result is None:
        if not under_way(digest.run, step):
            return [[(f"Not run. It takes about {estimate(step.expected_s)}.", "muted")]]
        share = "" if step.fraction is None else f", {step.fraction:.0%} done"
        return [[RUNNING, (f" Running{share}. It takes about {estimate(step.expected_s)}.", "")]]
    mark, ink = result_sign(result)
    lines = wrapped(clean(result.summary), "text bold", width, (f"{mark} ", ink))
    for fault in result.faults:
        serial = run_summary.identity(digest.record, node, fault.gpu).serial
        words = run_summary.part(digest.record, fault) + (f", serial {serial}" if serial else "")
        words += "" if result.summary.startswith(fault.summary) else f": {fault.summary}"
        lines += wrapped(clean(words), "", width, ("  → ", "accent"))
    figures = [f"{name} {figure(value)}" for name, value in result.metrics.items()]
    if about := " · ".join(filter(None, (result.device, *figures))):
        lines += wrapped(clean(about), "muted", width, ("  ", ""))
    return [clipped(line, width) for line in lines]


def _state(run: Run) -> Span:
    return run.state, _STATE_INKS.get(run.state, "text")


def _progress(run: Run, now: float) -> Line:
    left_s = run.seconds_left(now)
    spent_s = sum((step.ended_at or now) - step.started_at for step in run.steps if step.started_at)
    filled = min(_BAR_WIDTH - 1, int(_BAR_WIDTH * spent_s / (spent_s + left_s or 1)))
    return [
        ("█" * filled, "accent"),
        ("░" * (_BAR_WIDTH - filled), "faint"),
        (f" {estimate(left_s)} left" if left_s >= 1 else " overdue", ""),
    ]


# Released names.
standing = progress_line
