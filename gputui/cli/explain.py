"""The explain command: what a saved log, or a tool's saved output, shows."""

import sys
from typing import TYPE_CHECKING, Any

import click

from gputui.cli import completion
from gputui.cli.options import Options, pass_options, shared_options
from gputui.cli.output import aligned, say, say_json, warn
from gputui.cli.reports import print_finding
from gputui.text import UNKNOWN, counted

if TYPE_CHECKING:
    from gputui.burnin.dcgm_output import DcgmOutput
    from gputui.burnin.nccl_output import NcclOutput
    from gputui.explain import Explanation, KernelLog

_DCGM_ADVICE = {
    "hardware": "The hardware is to blame. Drain the node, and run the test again to confirm it.",
    "configuration": "Nothing here blames the hardware. Mend the set-up, and run it again.",
}


@click.command()
@click.argument("file", shell_complete=completion.files)
@shared_options
@pass_options
def explain(options: Options, file: str) -> None:
    """Say what a saved kernel log, dcgmi diag or nccl-tests run shows.

    FILE is the output of dmesg, journalctl -k, dcgmi diag (a table or JSON) or an nccl-tests
    program, or a syslog file, gzipped or not; - is stdin.
    """
    from gputui import explain as explaining

    worst, *others = explaining.explain(file)
    if options.json:
        say_json(_document(worst) | {"others": [_document(other) for other in others]})
        if others:
            warn("The file holds more than one kind of output. See `others` for the rest.")
    else:
        for explanation in (worst, *others):
            _print(explanation)
    sys.exit(worst.verdict.exit_code)


def _document(explanation: "Explanation") -> dict[str, Any]:
    import msgspec

    from gputui import views
    from gputui.burnin.dcgm_output import DcgmOutput
    from gputui.explain import KernelLog

    if not isinstance(explanation, KernelLog):
        kind = "dcgm" if isinstance(explanation, DcgmOutput) else "nccl-tests"
        return {"kind": kind, **msgspec.to_builtins(explanation)}
    return {
        "kind": "kernel-log",
        "verdict": explanation.verdict,
        "events": [
            {"line": line, "last_line": last_line, **msgspec.structs.asdict(message)}
            for line, last_line, message in explanation.entries
        ],
        "findings": [views.finding_json(f) | {"since": None} for f in explanation.findings],
    }


def _print(explanation: "Explanation") -> None:
    from gputui.burnin.dcgm_output import DcgmOutput
    from gputui.explain import KernelLog

    if isinstance(explanation, KernelLog):
        _print_kernel_log(explanation)
    elif isinstance(explanation, DcgmOutput):
        _print_dcgm(explanation)
    else:
        _print_nccl(explanation)


def _print_kernel_log(log: "KernelLog") -> None:
    from gputui import views

    for finding in log.findings:
        title = f"{views.SYMBOLS[finding.severity]} {finding.severity}: {finding.summary}"
        print_finding(finding, title)
    faults = sum(finding.is_fault for finding in log.findings)
    say(
        f"Kernel log: {counted(len(log.entries), 'hardware event')}, "
        f"{counted(faults, 'fault')}: {log.verdict}."
    )


def _print_dcgm(output: "DcgmOutput") -> None:
    # What is said of every GPU but for its number is said once.
    alike: dict[tuple[str, str, str], list[int | None]] = {}
    for failure in output.failures:
        message = failure.message.removeprefix(f"GPU {failure.gpu} ")
        key = failure.test, failure.component or "configuration", message
        alike.setdefault(key, []).append(failure.gpu)
    for (test, blamed, message), gpus in alike.items():
        where = "" if None in gpus else f" on GPU {', '.join(map(str, gpus))}"
        say(f"✖ {test} failed{where} ({blamed})", tone="critical")
        say(f"      {message or 'It gave no message.'}")
    if output.skipped:
        say(f"? Skipped: {', '.join(output.skipped)}", tone="unknown")
    summary = counted(len(output.failures), "failure") if output.failures else output.summary
    say(f"dcgmi diag: {output.verdict}: {summary.rstrip('.')}.")
    if output.cause:
        say(f"→ {_DCGM_ADVICE[output.cause]}")


def _print_nccl(output: "NcclOutput") -> None:
    figures = (
        ("Ranks", output.ranks, ""),
        ("Nodes", output.nodes, ""),
        ("Peak bus bandwidth", output.peak_busbw_gbs, " GB/s"),
        ("Mean over all sizes", output.avg_busbw_gbs, " GB/s"),
        ("Wrong values", output.wrong, ""),
        ("Out of bounds", output.out_of_bounds, ""),
    )
    rows = [(name, UNKNOWN if n is None else f"{round(n, 2):,}{unit}") for name, n, unit in figures]
    for line in aligned(rows):
        say(line)
    say(f"nccl-tests: {output.verdict}: {output.summary}.")
    if output.verdict == "pass":
        say("→ Speed is not judged here. Hold the peak against that of like nodes.")
