"""What the Markdown and the HTML report both hold, in their order."""

from collections.abc import Iterator
from dataclasses import dataclass

from gputui.burnin.reports import figures, hardware, run_summary
from gputui.burnin.reports.distributions import Distribution, distributions
from gputui.burnin.reports.matrix import SLOW_SHARE, Matrix, matrices
from gputui.burnin.reports.run_summary import SIGNS, Table
from gputui.core.check_results import CheckVerdict, RunRecord, node_verdicts
from gputui.core.text import counted

# As many as fit across a page.
_STEP_COLUMNS = 14


@dataclass(frozen=True)
class Contents:
    #: What is read before signing.
    findings: list[Table]
    #: The sentence above the signatures.
    statement: str
    appendix: list[Table]
    matrices: list[Matrix]
    distributions: list[Distribution]


def contents(record: RunRecord) -> Contents:
    judged, pairs = figures.judged_figures(record), matrices(record)
    spreads = distributions(record.results)
    summary = run_summary.tables(record)  # the table of steps is the last
    findings = [
        *summary[:-1],
        figures.missed(record, judged),
        hardware.versions(record),
        figures.thresholds(record, judged),
    ]
    appendix = [
        *summary[-1:],
        *_verdicts(record),
        *map(_slowest_pairs, pairs),
        figures.metrics(record, spreads, judged),
        *figures.node_figures(record, judged),
        hardware.serials(record),
    ]
    return Contents(
        [table for table in findings if table.rows],
        _statement(record),
        [table for table in appendix if table.rows],
        pairs,
        spreads,
    )


def _statement(record: RunRecord) -> str:
    run = record.run
    tally = ", ".join(f"{len(g.nodes):,} {g.title.lower()}" for g in run_summary.groups(record))
    return (
        f"We have read this report and its appendix, on burn-in {run.id} of "
        f"{counted(len(run.nodes), 'node')}: {tally}."
    )


def _verdicts(record: RunRecord) -> Iterator[Table]:
    verdicts = node_verdicts(record.run, record.results)
    nodes = [node for node in verdicts if verdicts[node] is not CheckVerdict.PASS]
    nodes.sort(key=lambda node: verdicts[node].rank)
    signs = {(r.node, r.step): run_summary.sign_of(r) for r in run_summary.every_result(record)}
    key = ", ".join(f"{sign} {verdict}" for verdict, sign in SIGNS.items())
    key += f", {run_summary.SKIPPED_SIGN} skipped" * any(r.skipped for r in record.results)
    names = [step.name for step in record.run.steps]
    for first in range(0, len(names), _STEP_COLUMNS):
        steps = names[first : first + _STEP_COLUMNS]
        yield Table(
            "Nodes that did not pass" + " (continued)" * bool(first),
            ("Node", *steps),
            [(node, *(signs[node, step] for step in steps)) for node in nodes],
            f"{key}. Every other node passed every step.",
        )


def _slowest_pairs(matrix: Matrix) -> Table:
    slow = [pair for pair in matrix.slowest if matrix.share(pair) < SLOW_SHARE]
    return Table(
        f"{matrix.step}: {matrix.summary}",
        ("Slowest pairs", "Bus bandwidth"),
        [(f"{p.first} and {p.second}", matrix.reading(p)) for p in slow or matrix.slowest[:1]],
    )
