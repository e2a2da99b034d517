"""A job is judged with its nodes: which of their findings concern it, and what each node costs."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec import structs

from gputui.core import hostlist
from gputui.core.model import Finding, Remedy, Severity
from gputui.core.text import counted
from gputui.diagnosis.jobs import blame
from gputui.diagnosis.jobs.model import Bottleneck, JobDiagnosis, JobReport, Suspect
from gputui.diagnosis.node import Node

_NODES_LISTED = 6
# The share of a job's time that a suspect is taken to cost when no loss was measured.
_ASSUMED_LOSS = {Severity.CRITICAL: 1.0, Severity.WARNING: 0.1}


def on_node(
    node: Node, job_id: str, gpus: Collection[int], *, all_known: bool
) -> Iterator[Suspect]:
    """`gpus` are those that the job is seen to use there. With `all_known` it uses no other."""
    states = [gpu.state for gpu in node.health.gpus] if node.health else []

    def may_be_its_own(gpu: int) -> bool:
        lists_no_process = gpu >= len(states) or states[gpu] != "ok"
        is_anothers = bool(job_id) and node.last_job_on(gpu) not in (None, job_id)
        return gpu in gpus or (not all_known and not is_anothers and (not gpus or lists_no_process))

    for finding in node.findings:
        concerns_jobs = finding.is_fault and (finding.advises_drain or blame.can_slow(finding))
        if concerns_jobs and (finding.gpu is None or may_be_its_own(finding.gpu)):
            yield Suspect(node.name, finding.gpu, finding)


def gravest_first(suspects: Iterable[Suspect]) -> tuple[Suspect, ...]:
    def gravity(suspect: Suspect) -> tuple[int, bool, float]:
        finding = suspect.finding
        return finding.severity.rank, not finding.advises_drain, finding.since

    return tuple(sorted(suspects, key=gravity))


def lines(suspects: Iterable[Suspect]) -> list[str]:
    """Each node once, with its gravest finding."""
    by_node: dict[str, Finding] = {}
    for suspect in suspects:
        by_node.setdefault(suspect.node, suspect.finding)
    listed = [f"{node}: {finding.summary}" for node, finding in by_node.items()]
    if others := list(by_node)[_NODES_LISTED:]:
        listed[_NODES_LISTED:] = [f"also suspect: {hostlist.compress(others)}"]
    return listed


def drain_advice(suspects: Iterable[Suspect]) -> str:
    """Empty if no finding advises a drain."""
    nodes = hostlist.compress({each.node for each in suspects if each.finding.advises_drain})
    return nodes and f"Drain {nodes}, then `gputui requeue` the job."


def _drain_remedy(suspects: Iterable[Suspect]) -> Remedy:
    return next(each.finding.remedy for each in suspects if each.finding.advises_drain)


def with_suspects(report: JobReport, suspects: tuple[Suspect, ...]) -> JobReport:
    """The verdict and its culprit stay, and every suspect is named beside them."""
    verdict = report.verdict
    if not suspects:
        return report
    said = "\n".join(verdict.evidence)
    missing = [line for line in lines(suspects) if line not in said]
    blamed = verdict.culprit.node if verdict.culprit and verdict.advises_drain else None
    others = {s.node for s in suspects if s.finding.advises_drain and s.node != blamed}
    action = verdict.action
    if others and verdict.bound is not Bottleneck.NODE_FAULT:
        names = hostlist.compress(others)
        if blamed:
            action += f" Drain {names} too, or the job may land there again."
        elif verdict.remedy is Remedy.NONE:
            action = drain_advice(suspects)
            verdict = structs.replace(verdict, remedy=_drain_remedy(suspects))
        else:
            missing.insert(0, f"apart from this, {names} needs a drain for its own finding")
    verdict = structs.replace(verdict, evidence=(*verdict.evidence, *missing), action=action)
    return structs.replace(report, verdict=verdict, suspects=suspects)


def with_unseen(report: JobReport, unseen: Collection[str], nodes: int) -> JobReport:
    if not unseen or report.state == "unknown":
        return structs.replace(report, unseen_nodes=tuple(unseen))
    verdict: JobDiagnosis = structs.replace(
        report.verdict,
        summary=f"{report.verdict.summary} (seen on {nodes - len(unseen)} of "
        f"{counted(nodes, 'node')})",
        evidence=(*report.verdict.evidence, f"not seen: {hostlist.compress(unseen)}"),
    )
    return structs.replace(report, verdict=verdict, unseen_nodes=tuple(unseen))


def with_unseen_gpus(report: JobReport, seen: int, total: int, noun: str) -> JobReport:
    """For a job whose known nodes all answer, but of which some GPUs or ranks give no readings."""
    if report.state != "running" or report.unseen_nodes or report.suspects or not 0 < seen < total:
        return report
    summary = f"{report.verdict.summary} (seen on {seen:,} of {counted(total, noun)})"
    verdict = structs.replace(report.verdict, summary=summary)
    return structs.replace(report, verdict=verdict, unseen_gpus=total - seen)


def cost_by_node(reports: Iterable[JobReport]) -> Mapping[str, float]:
    """The GPU-hours a day that each suspect node costs its jobs, measured or else assumed."""
    costs: defaultdict[str, float] = defaultdict(float)
    for report in reports:
        lead, shares = report.lead_suspect, {}
        for suspect in reversed(report.suspects):
            shares[suspect.node] = _ASSUMED_LOSS[suspect.finding.severity]
        culprit = report.verdict.culprit
        is_measured = report.verdict.bound is Bottleneck.NODE_FAULT or (
            culprit is not None and culprit.explained_by is not None
        )
        if lead and is_measured and report.verdict.lost and not report.ended_at:
            shares[lead.node] = report.verdict.lost
        for node, share in shares.items():
            costs[node] += share * report.gpus * 24
    return costs
