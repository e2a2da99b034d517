"""The explain command: what a saved log, or a tool's saved output, shows."""

import itertools
import sys
import textwrap
from typing import TYPE_CHECKING, Any

import click

from gputui.cli import completion
from gputui.cli.options import Options, encoding_option, pass_options, shared_options
from gputui.cli.output import say, say_json, warn

if TYPE_CHECKING:
    from gputui.diagnosis.readers._base import Diagnosis, LocatedFinding

_WIDTH = 80
_EVIDENCE_LINES = 3
_FINDINGS_SHOWN = 40
_INDENT = " " * 6


@click.command()
@click.argument("file", shell_complete=completion.files)
@encoding_option
@shared_options
@pass_options
def explain(options: Options, file: str, encoding: str | None) -> None:
    """Say what a saved log or a tool's output shows: the cause, node and part.

    FILE is a kernel log, a crashed job's log, an nvidia-bug-report, Fabric Manager's log, a capture
    from doctor, or the output of nvidia-smi, ibstat, ibstatus, dcgmi diag, dcgmi health,
    nccl-tests, gpu-burn, rocm-smi, rccl-tests or rvs. It may be gzipped; - is stdin.
    """
    from gputui.diagnosis.explain import diagnose

    worst, *others = diagnose(file, encoding)
    if options.json:
        say_json(document(worst) | {"others": [document(other) for other in others]})
        if others:
            warn("The file holds more than one kind of output. See `others` for the rest.")
    else:
        show(worst)
        for other in others:
            say()
            show(other)
    sys.exit(worst.verdict.exit_code)


def document(diagnosis: "Diagnosis") -> dict[str, Any]:
    import msgspec

    from gputui.monitoring import fleet_status

    return {
        "kind": diagnosis.kind,
        "summary": diagnosis.summary,
        **msgspec.to_builtins(dict(diagnosis.details)),
        "verdict": diagnosis.verdict,
        "cause": diagnosis.cause,
        "findings": [
            fleet_status.finding_json(each) | {"since": None} for each in diagnosis.findings
        ],
        "notes": diagnosis.notes,
    }


def show(diagnosis: "Diagnosis") -> None:
    shown = diagnosis.findings[:_FINDINGS_SHOWN]
    for _, alike in itertools.groupby(shown, lambda finding: (finding.rule, finding.action)):
        _show_alike(list(alike))
    if more := len(diagnosis.findings) - len(shown):
        say(f"… and {more:,} more, none more severe. --json lists all.")
    cause = f" ({diagnosis.cause})" if diagnosis.cause not in (None, "unknown") else ""
    _wrapped(f"{diagnosis.kind}: {diagnosis.verdict}{cause}: {diagnosis.summary.rstrip('.')}.")
    for note in diagnosis.notes:
        _wrapped(note, "  ", "  ")


def _show_alike(findings: list["LocatedFinding"]) -> None:
    """What they have in common is said once, after the last."""
    from gputui.core.model import Remedy
    from gputui.monitoring import fleet_status

    last = findings[-1]
    same_evidence = all(finding.evidence == last.evidence for finding in findings)
    for finding in findings:
        rank = None if finding.rank is None else f"rank {finding.rank}"
        where = ", ".join(filter(None, (finding.node, rank)))
        title = ": ".join(filter(None, (finding.severity, where, finding.summary)))
        _wrapped(f"{fleet_status.SYMBOLS[finding.severity]} {title}", tone=finding.severity)
        for line in finding.evidence if finding is last or not same_evidence else ():
            _wrapped(line, _INDENT, _INDENT + "  ", max_lines=_EVIDENCE_LINES)
    if last.action != Remedy.NONE.advice:
        _wrapped(f"→ {last.action}", _INDENT, _INDENT + "  ")


def _wrapped(
    text: str, first: str = "", rest: str = "  ", tone: str = "", max_lines: int | None = None
) -> None:
    wrapper = textwrap.TextWrapper(
        _WIDTH, first, rest, break_on_hyphens=False, max_lines=max_lines, placeholder=" …"
    )
    for line in wrapper.wrap(text):
        say(line, tone=tone)
