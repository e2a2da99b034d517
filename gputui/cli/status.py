"""Commands that change nothing: status and audit."""

import sys
import time
from typing import TYPE_CHECKING

import click

from gputui.cli.options import Options, pass_options, shared_options
from gputui.cli.output import aligned, say, say_json
from gputui.cli.watch import watched, window_option
from gputui.core.text import counted, timestamp

if TYPE_CHECKING:
    from gputui.core.model import Finding
    from gputui.monitoring.monitor import Monitor


@click.command()
@window_option("How long to watch. A GPU that is hotter or slower than its peers needs 35.")
@shared_options
@pass_options
def status(options: Options, window: float) -> None:
    """Watch the fleet for a moment, and say what is wrong."""
    from gputui.monitoring import fleet_status

    monitor, now = watched(options, window), time.time()
    if options.json:
        say_json(
            {
                "fleet": monitor.site.config.fleet.name,
                "nodes": [
                    fleet_status.node_json(node, monitor.window, now) for node in monitor.nodes
                ],
                "notices": [
                    fleet_status.finding_json(notice, monitor.ack_of_notice(notice))
                    for notice in monitor.notices
                ],
            }
        )
    else:
        _print_status(monitor, now)
    sys.exit(fleet_status.exit_code(monitor.nodes, monitor.notices))


def _print_status(monitor: "Monitor", now: float) -> None:
    from gputui.core import hostlist
    from gputui.core.model import State
    from gputui.core.repair_state import described
    from gputui.monitoring import fleet_status

    # Nodes with the same findings, such as all those behind a dead jump host, are printed once.
    alike: dict[object, list[str]] = {}
    for node in sorted(monitor.nodes, key=fleet_status.urgency):
        scheduled = node.scheduled if node.scheduled and node.scheduled.reason else None
        note = f" ({scheduled.label}: {scheduled.reason})" if scheduled else ""
        note += f", {described(node.repair, now)}" if node.repair else ""
        if recovery := fleet_status.open_recovery(node):
            note += f", {fleet_status.recovery_in_brief(recovery)}"
        findings = tuple((f.summary, f.action, f.evidence, node.ack_of(f)) for f in node.findings)
        alike.setdefault((node.state, note, findings), []).append(node.name)
    for (state, note, _), names in alike.items():  # type: ignore[misc]
        say(f"{fleet_status.SYMBOLS[state]} {hostlist.compress(names)}  {state}{note}", tone=state)  # type: ignore[has-type]
        node = monitor.by_name[names[0]]
        for finding in node.findings:
            print_finding(finding, f"    {fleet_status.dated(finding, now)}")
            if ack := node.ack_of(finding):
                say(f"      {fleet_status.acknowledgement(ack)}")
    for notice in monitor.notices:
        print_finding(notice, f"{fleet_status.SYMBOLS[notice.severity]} {notice.summary}")
        if ack := monitor.ack_of_notice(notice):
            say(f"      {fleet_status.acknowledgement(ack)}")
    tally = fleet_status.tally(monitor.nodes, monitor.window)
    states = ", ".join(f"{tally.states[state]:,} {state}" for state in State if tally.states[state])
    name = f"{name}: " if (name := monitor.site.config.fleet.name) else ""
    say()
    say(
        f"{name}{counted(len(monitor.nodes), 'node')}: {states}. "
        f"{tally.gpus_answering:,} of {counted(tally.gpus, 'GPU')} answer."
    )


def print_finding(finding: "Finding", title: str) -> None:
    from gputui.core.model import Remedy

    say(title, tone="" if title.startswith(" ") else finding.severity)
    for line in finding.evidence:
        say(f"      {line}")
    if finding.action != Remedy.NONE.advice:
        say(f"      → {finding.action}")


@click.command()
@click.option(
    "--limit", default=100, type=click.IntRange(1, 10**9), show_default=True, help="The newest N."
)
@shared_options
@pass_options
def audit(options: Options, limit: int) -> None:
    """List who drained, undrained, paused or trusted what, and why."""
    import msgspec

    site = options.site()
    entries = site.store.audit(site.config.fleet.nodes if options.nodes else None, limit)
    if options.json:
        say_json({"entries": [msgspec.to_builtins(e) | {"at": timestamp(e.at)} for e in entries]})
        return
    if not entries:
        say(f"Nothing is on record in {site.database_path}.")
        return
    rows = [("TIME", "OPERATOR", "ACTION", "NODE", "OUTCOME", "WHY")]
    for entry in entries:
        action = " ".join((entry.action, *entry.overrides))
        why = " ".join(filter(None, (entry.reason, entry.detail and f"[{entry.detail}]")))
        rows.append((timestamp(entry.at), entry.operator, action, entry.node, entry.outcome, why))
    for line in aligned(rows):
        say(line)
