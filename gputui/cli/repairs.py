"""`gputui repair` and `gputui collect`, and the offers that lead to them."""

import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from gputui.cli import completion
from gputui.cli.acting import carry_out, finish
from gputui.cli.options import Options, pass_options, shared_options
from gputui.cli.output import agrees, aligned, say, say_json, warn
from gputui.core.errors import ExitCode, GputuiError
from gputui.core.text import timestamp

if TYPE_CHECKING:
    from gputui.actions.evidence import CollectResult
    from gputui.actions.site import Site

_nodes_argument = click.argument(
    "targets", metavar="NODES", nargs=-1, required=True, shell_complete=completion.nodes
)
_ignored_yes_option = click.option("-y", "--yes", is_flag=True, expose_value=False, hidden=True)


@click.group()
@shared_options
def repair() -> None:
    """Follow nodes from repair, through burn-in and probation, back into service."""


@repair.command()
@_nodes_argument
@click.option("--ticket", required=True, metavar="TEXT", help="Its number or its link.")
@_ignored_yes_option
@shared_options
@pass_options
def start(options: Options, targets: Sequence[str], ticket: str) -> None:
    """Record that drained nodes are in repair."""

    from gputui.actions.repairs import SendToRepair

    site = options.site()
    finish(options, carry_out(SendToRepair(site, site.config.nodes_named(*targets), ticket)))


@repair.command()
@_nodes_argument
@click.option("--note", default="", metavar="TEXT", help="What was done, for a warranty claim.")
@_ignored_yes_option
@shared_options
@pass_options
def back(options: Options, targets: Sequence[str], note: str) -> None:
    """Record that nodes are back. They stay drained until they pass a burn-in."""

    from gputui.actions.repairs import BackFromRepair
    from gputui.core.model import Outcome
    from gputui.core.repair_state import burn_in_command

    site = options.site()
    results = carry_out(BackFromRepair(site, site.config.nodes_named(*targets), note))
    if returned := [result.name for result in results if result.outcome is Outcome.RECORDED]:
        warn(f"Next: {burn_in_command(returned)}")
    finish(options, results)


@repair.command("list")
@click.option("--all", "everything", is_flag=True, help="List past repairs too.")
@shared_options
@pass_options
def list_(options: Options, everything: bool) -> None:
    """List the nodes that are in repair, back or on probation."""
    from gputui.core import repair_state
    from gputui.monitoring import fleet_status

    site, now = options.site(), time.time()
    in_progress = {status.repair.id for status in site.store.repairs.in_progress(now).values()}
    statuses = [
        repair_state.repair_status(each, now)
        for each in site.store.repairs.of(site.config.fleet.nodes if options.nodes else None)
        if everything or each.id in in_progress
    ]
    if options.json:
        say_json({"repairs": [fleet_status.repair_json(status, now) for status in statuses]})
    elif not statuses:
        say("No repair is on record." if everything else "No repair is under way.")
    else:
        rows = [
            (
                *(s.repair.node, s.stage, timestamp(s.repair.started_at)),
                *(repair_state.described(s, now), repair_state.next_command(s) or ""),
            )
            for s in statuses
        ]
        for line in aligned([("NODE", "STAGE", "BEGAN", "STATUS", "NEXT"), *rows]):
            say(line)


@click.command()
@_nodes_argument
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(1, 3600),
    default=300,
    show_default=True,
    help="How long NVIDIA's nvidia-bug-report.sh may take.",
)
@_ignored_yes_option
@shared_options
@pass_options
def collect(options: Options, targets: Sequence[str], timeout: int) -> None:
    """Store a node's evidence for a warranty claim, before a reboot destroys it.

    That is the chassis serial, the GPU slots, and the vendor's own: nvidia-bug-report.sh's output
    and nvidia-smi -q, or amd-smi's output and the RAS files in sysfs.
    """
    import msgspec

    from gputui.core.model import Outcome

    site = options.site()
    site.refuse_if_read_only()
    collected = _collect(site, site.config.nodes_named(*targets), timeout)
    if options.json:
        nodes = [
            msgspec.to_builtins(result)
            | {
                "items": [
                    e._asdict() | {"at": timestamp(e.at), "state": e.state} for e in artifacts
                ]
            }
            for result, artifacts in collected
        ]
        say_json({"nodes": nodes})
    else:
        _print_collected(collected)
    if any(each.result.outcome is Outcome.FAILED for each in collected):
        sys.exit(ExitCode.FAILED)
    whole = all(artifact.state == "stored" for each in collected for artifact in each.artifacts)
    sys.exit(ExitCode.OK if whole else ExitCode.UNKNOWN)


def offer_collect(site: "Site", nodes: Sequence[str], *, may_ask: bool) -> None:
    """Called after a drain. It never changes the drain's exit code."""
    from gputui.actions.evidence import REPORT_WITHIN_S
    from gputui.core import hostlist

    names = hostlist.compress(nodes)
    if not (may_ask and sys.stdin and sys.stdin.isatty()):
        quoted = repr(names) if "[" in names else names
        warn(f"A reboot destroys the warranty evidence. `gputui collect {quoted}` stores it.")
    elif agrees(f"A reboot destroys the warranty evidence. Collect it from {names} now?"):
        try:
            _print_collected(_collect(site, nodes, REPORT_WITHIN_S))
        except GputuiError as error:
            warn(str(error))


def offer_burn_in(site: "Site", nodes: Sequence[str]) -> int | None:
    """Offered in place of an undrain. Returns the run's id, if the operator starts it."""
    import asyncio

    from gputui.burnin.control import RunControl
    from gputui.burnin.suites import load_suite
    from gputui.cli import burnin_output
    from gputui.core import hostlist
    from gputui.core.repair_state import SUITE

    names, control = hostlist.compress(nodes), RunControl(site)
    try:
        proposal = asyncio.run(control.propose(names, load_suite(SUITE, site.config)))
    except GputuiError as error:
        warn(f"The {SUITE} burn-in cannot start. {error}")
        return None
    warn(f"{names}: back from repair, with no burn-in passed.")
    burnin_output.preflight(control, proposal)
    if agrees(f"Start the {SUITE} burn-in first (about {proposal.takes})?"):
        return asyncio.run(control.start(proposal))
    return None


def _collect(site: "Site", nodes: Sequence[str], within_s: float) -> list["CollectResult"]:
    import asyncio

    from gputui.actions import evidence
    from gputui.core import hostlist

    fleet = asyncio.run(site.hosts()) if site.config.fleet.connect_by != "name" else {}
    warn(f"Collecting from {hostlist.compress(nodes)}. The bug report can take minutes.")
    action = evidence.Collect(site, {node: fleet.get(node, node) for node in nodes}, within_s)
    carry_out(action)
    return action.collected


def _print_collected(collected: Sequence["CollectResult"]) -> None:
    for result, artifacts in collected:
        if not artifacts:
            say(f"{result.name}  {result.outcome}  {result.detail}", tone="critical")
            continue
        say(result.name + "  SIMULATED" * artifacts[0].simulated)
        rows = [
            (f"  {e.item}", e.state, f"{e.size:,} bytes" if e.size else "", e.problem or e.origin)
            for e in artifacts
        ]
        for artifact, line in zip(artifacts, aligned(rows), strict=True):
            say(line, tone="" if artifact.state == "stored" else "warning")
        if any(artifact.size for artifact in artifacts):
            say(f"  → `gputui history warranty {result.name}` writes them to a zip.")
