"""The explain command: what a saved log shows."""

import sys

import click

from gputui.cli.options import Options, pass_options, shared_options
from gputui.cli.output import say, say_json
from gputui.cli.reports import print_finding
from gputui.errors import ExitCode
from gputui.text import counted


@click.command()
@click.argument("file")
@shared_options
@pass_options
def explain(options: Options, file: str) -> None:
    """Say what a saved kernel log shows.

    FILE is the output of dmesg or journalctl -k, or a syslog file, gzipped or not; - is stdin.
    """
    import msgspec

    from gputui import explain as explaining
    from gputui import views

    explanation = explaining.explain(file)
    if options.json:
        say_json(
            {
                "kind": "kernel-log",
                "verdict": explanation.verdict,
                "events": [
                    {"line": line, "last_line": last_line, **msgspec.structs.asdict(message)}
                    for line, last_line, message in explanation.entries
                ],
                "findings": [views.finding_json(f) | {"since": None} for f in explanation.findings],
            }
        )
    else:
        for finding in explanation.findings:
            title = f"{views.SYMBOLS[finding.severity]} {finding.severity}: {finding.summary}"
            print_finding(finding, title)
        faults = sum(finding.is_fault for finding in explanation.findings)
        say(
            f"Kernel log: {counted(len(explanation.entries), 'hardware event')}, "
            f"{counted(faults, 'fault')}: {explanation.verdict}."
        )
    sys.exit(ExitCode.FAILED if explanation.verdict == "fail" else ExitCode.OK)
