"""`gputui recover` and `gputui auto`."""

import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import click

from gputui.cli import completion
from gputui.cli.acting import ask_about, carry_out, show_preview
from gputui.cli.options import Options, pass_options, shared_options, yes_option
from gputui.cli.output import aligned, say, say_json, warn
from gputui.cli.watch import watched
from gputui.core.errors import ExitCode, GputuiError
from gputui.core.text import timestamp

if TYPE_CHECKING:
    from gputui.core.recovery_records import NodeRecovery
    from gputui.store.store import Store

_POLL_S = 0.25
_WINDOW_S = 3.0
_WINDOW_TICKS = 3


@click.command()
@click.argument(
    "targets", metavar="NODES", nargs=-1, required=True, shell_complete=completion.nodes
)
@click.option("--requeue", is_flag=True, help="Requeue their jobs, or evict their pods.")
@yes_option
@click.option("--wait", is_flag=True, help="Show each step until it ends.")
@click.option("--force", is_flag=True, help="Take over a node that someone else has drained.")
@click.option("--beyond-limit", is_flag=True, help="Override the limit on gputui's drains.")
@shared_options
@pass_options
def recover(
    options: Options,
    targets: Sequence[str],
    requeue: bool,
    yes: bool,
    wait: bool,
    force: bool,
    beyond_limit: bool,
) -> None:
    """Drain faulty nodes, reset or reboot them, test them and return them to service.

    It waits for their jobs to end unless you requeue them, and never cancels one. The recovery is
    a run of its own, and goes on after you log out. Run this again to resume an interrupted one.
    """
    import asyncio
    import dataclasses

    from gputui.actions.drain_policy import Overrides
    from gputui.recovery.recover import REQUEUE, Recover

    site = options.site()
    site.refuse_if_read_only()
    site.require_scheduler()
    names = site.config.nodes_named(*targets)
    asyncio.run(site.require_known_nodes(names, Recover.verb))
    window_s = min(_WINDOW_S, _WINDOW_TICKS * site.config.fleet.interval_s)
    monitor = watched(dataclasses.replace(options, nodes=tuple(names)), window_s)
    chosen = [*Overrides(force, beyond_limit).options, *[REQUEUE] * requeue]
    action = Recover(site, monitor.nodes, monitor.hosts, chosen)
    asyncio.run(action.read())
    (show_preview if yes else ask_about)(action)
    carry_out(action)
    conclude_recovery(options, site.store, action.run_id, action.left_out, wait=wait)


def conclude_recovery(
    options: Options,
    store: "Store",
    run_id: int | None,
    left_out: Sequence["NodeRecovery"] = (),
    *,
    wait: bool,
) -> NoReturn:
    if wait and run_id is not None:
        _follow(store, run_id)
    sys.exit(_show(options, store, run_id, left_out))


def _follow(store: "Store", run_id: int) -> None:
    shown: set[object] = set()
    try:
        while True:
            is_active = store.runs.get(run_id).active
            for recovery in store.recoveries.of_run(run_id):
                for place, step in enumerate(recovery.steps):
                    if (key := (recovery.node, place, step.state, step.detail)) not in shown:
                        shown.add(key)
                        warn(f"{recovery.node}  {step.name:<7}  {step.detail or '…'}")
            if not is_active:
                return
            time.sleep(_POLL_S)
    except KeyboardInterrupt:
        return


def _show(
    options: Options, store: "Store", run_id: int | None, left_out: Sequence["NodeRecovery"]
) -> ExitCode:
    from gputui.core.recovery_records import RecoveryOutcome

    if run_id and not store.path.exists():
        raise GputuiError(
            f"{store.path} was deleted, so recovery {run_id} has stopped. Its nodes stay drained: "
            "run `gputui recover` on them again."
        )
    run = store.runs.get(run_id) if run_id else None
    nodes = [*(store.recoveries.of_run(run.id) if run else ()), *left_out]
    if options.json:
        state = run.state if run else "refused"
        say_json({"id": run_id, "state": state, "nodes": list(map(recovery_json, nodes))})
    else:
        rows = [
            (each.node, each.outcome, each.detail)
            if each.outcome
            else (each.node, f"at {each.steps[-1].name}", each.steps[-1].detail)
            for each in nodes
        ]
        for line in aligned(rows):
            say(line)
        if run and run.active:
            say(f"Recovery {run.id} is under way. `gputui burnin show {run.id} --wait` follows it.")
        elif run and run.state == "interrupted":
            go_on = f"Recovery {run.id} was interrupted. `gputui burnin resume {run.id}` goes on."
            say(f"{run.note} {go_on}".lstrip())
    outcomes = {each.outcome for each in nodes}
    if outcomes - {RecoveryOutcome.RECOVERED, RecoveryOutcome.UNKNOWN, None}:
        return ExitCode.FAILED
    is_unknown = RecoveryOutcome.UNKNOWN in outcomes or (run and run.state == "interrupted")
    return ExitCode.UNKNOWN if is_unknown else ExitCode.OK


def recovery_json(recovery: "NodeRecovery") -> dict[str, Any]:
    fault = recovery.case.fault
    return {
        "name": recovery.node,
        "outcome": recovery.outcome or "unknown",
        "detail": recovery.detail,
        "rule": fault and fault.rule,
        "remedy": fault and fault.remedy,
        "steps": [
            {
                "name": step.name,
                "state": step.state,
                "detail": step.detail,
                "started_at": timestamp(step.started_at),
                "ended_at": step.ended_at and timestamp(step.ended_at),
            }
            for step in recovery.steps
        ],
    }


@click.group()
@shared_options
def auto() -> None:
    """See what the recorder does by itself, and reset its breaker."""


@auto.command()
@click.option(
    "--limit", default=100, type=click.IntRange(1, 10**6), show_default=True, help="The newest N."
)
@shared_options
@pass_options
def status(options: Options, limit: int) -> None:
    """Show the mode, the breaker, and what has been done."""
    _show_auto(options, limit)


@auto.command()
@click.option("-y", "--yes", is_flag=True, expose_value=False, hidden=True)
@shared_options
@pass_options
def reset(options: Options) -> None:
    """Let automation act again after its breaker has tripped.

    Nodes that shared the fault which tripped it are left to you.
    """
    from gputui.recovery.breaker import ResetBreaker

    [result] = carry_out(ResetBreaker(options.site()))
    if options.json:
        _show_auto(options, 100)
    else:
        say(result.detail)


def _show_auto(options: Options, limit: int) -> None:
    import msgspec

    site = options.site()
    state, acts = site.store.automation.state(time.time()), site.store.automation.newest_acts(limit)
    mode, trip = state.mode or site.config.auto.mode, state.trip
    if options.json:
        say_json(
            {
                "mode": mode,
                "recorder_running": state.mode is not None,
                "tripped": trip is not None,
                "trip": trip and {"at": timestamp(trip.at), "reason": trip.reason},
                "actions": [msgspec.structs.asdict(a) | {"at": timestamp(a.at)} for a in acts],
            }
        )
        return
    absent = ", but no recorder is running" * (state.mode is None and mode != "off")
    say(f"Mode: {mode}{absent}.")
    if trip:
        say(f"The breaker tripped at {timestamp(trip.at)}: {trip.reason}.", tone="critical")
        say("Find the cause, then run `gputui auto reset`.")
    rows = [
        (timestamp(act.at), act.node, act.rule, act.action + " (dry run)" * act.dry_run)
        for act in acts
    ]
    for line in aligned([("TIME", "NODE", "RULE", "ACTION"), *rows]) if rows else ["No act yet."]:
        say(line)
