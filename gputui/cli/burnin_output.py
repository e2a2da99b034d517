"""How the commands show runs: progress, results and the list of checks."""

import asyncio
import shutil
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import click
import msgspec

from gputui.burnin.catalogue import checks
from gputui.burnin.reports.run_summary import outcome_of, sign_of
from gputui.burnin.suites import estimate
from gputui.cli.options import Options
from gputui.cli.output import aligned, say, say_json, warn
from gputui.core import hostlist
from gputui.core.check_results import CheckResult, CheckVerdict, Run, node_verdicts, releasable
from gputui.core.config import Config
from gputui.core.errors import InputError, did_you_mean
from gputui.core.repair_state import steps_after_failed_checks
from gputui.core.text import clean, timestamp
from gputui.store.runs import RunStore

if TYPE_CHECKING:
    from gputui.burnin.control import Proposal, RunControl
    from gputui.burnin.readiness import Problem

_POLL_S = 0.25
_BAR_WIDTH = 24
# With more nodes than this, those that passed a step share one line.
_NODES_IN_FULL = 8
_TONES = dict(zip(CheckVerdict, ("critical", "warning", "unknown", "ok"), strict=True))


def preflight(control: "RunControl", proposal: "Proposal") -> list["Problem"]:
    from gputui.burnin.readiness import described

    warn("Asking the nodes what they have…")
    problems = control.problems(proposal, asyncio.run(control.ask_nodes(proposal)))
    for line, _ in described(proposal.suite, problems):
        warn(line)
    return problems


def follow(runs: RunStore, run_id: int) -> None:
    """Shows progress until the run ends: a bar on a terminal, or else a line for each step."""
    message = ""
    while (run := runs.get(run_id)).active:
        place, step = next(((n, s) for n, s in enumerate(run.steps) if not s.ended_at), (0, None))
        doing = run.note or (f"{place + 1}/{len(run.steps)} {step.name}" if step else "cleaning up")
        if sys.stderr.isatty():
            left_s = run.seconds_left(time.time())
            spent_s = sum(
                (s.ended_at or time.time()) - s.started_at for s in run.steps if s.started_at
            )
            filled = round(_BAR_WIDTH * spent_s / (spent_s + left_s or 1))
            line = f"[{'#' * filled:-<{_BAR_WIDTH}}] {clean(doing)}, about {estimate(left_s)} left"
            click.echo(
                f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", err=True, nl=False
            )
        elif doing != message:
            warn(f"Run {run_id}: {doing}")
        message = doing
        time.sleep(_POLL_S)
    if sys.stderr.isatty():
        click.echo("\r\x1b[K", err=True, nl=False)


def conclude(options: Options, runs: RunStore, run_id: int) -> NoReturn:
    sys.exit(min(show(options, runs, run_id), key=lambda verdict: verdict.rank).exit_code)


def show(options: Options, runs: RunStore, run_id: int) -> set[CheckVerdict]:
    run, results = runs.get(run_id), runs.results(run_id)
    if options.json:
        listed = [
            msgspec.to_builtins(r, str_keys=True) | {"verdict": outcome_of(r)} for r in results
        ]
        say_json(run_json(run, results) | {"results": listed})
    else:
        for step in run.steps:
            _print_step(step.name, [result for result in results if result.step == step.name])
        _print_status(runs, run, results)
    return set(node_verdicts(run, results).values())


def run_json(run: Run, results: list[CheckResult]) -> dict[str, Any]:
    def dated(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {
            key: fields[key] and timestamp(fields[key]) for key in ("started_at", "ended_at")
        }

    fields, held = dated(msgspec.to_builtins(run)), set(run.held)
    del fields["held"]
    return fields | {
        "steps": [dated(step) for step in fields["steps"]],
        "nodes": [
            {"name": node, "verdict": verdict, "held": node in held}
            for node, verdict in node_verdicts(run, results).items()
        ],
    }


def tally(run: Run, results: list[CheckResult]) -> str:
    counts = Counter(node_verdicts(run, results).values())
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in CheckVerdict if counts[verdict])


def show_raw(options: Options, runs: RunStore, run_id: int, node: str, step: str) -> None:
    run = runs.get(run_id)
    for word, choices in ((node, run.nodes), (step, [each.name for each in run.steps])):
        if word not in choices:
            raise InputError(f"Run {run_id} has no {word!r}.{did_you_mean(word, choices)}")
    output = runs.output(run_id, step, node)
    if options.json:
        say_json({"output": output})
        return
    for line in output.splitlines() or ["This step ran no command there."]:
        say(line)


def list_checks(options: Options, config: Config) -> None:
    found = checks(config)
    settings = {
        name: [
            {"name": key, "default": field.default, "description": field.description or ""}
            for key, field in check.settings.model_fields.items()
        ]
        for name, check in found.items()
    }
    if options.json:
        listed = [
            {"name": n, "summary": c.summary, "settings": settings[n]} for n, c in found.items()
        ]
        say_json({"checks": listed})
        return
    for name, check in found.items():
        say(f"{name}: {check.summary}", tone="ok")
        rows = [
            (
                f"    {s['name']}" + ("" if s["default"] is None else f"={s['default']}"),
                s["description"],
            )
            for s in settings[name]
        ]
        for line in aligned(rows):
            say(line)


def _print_step(name: str, results: Sequence[CheckResult]) -> None:
    alike: dict[tuple[CheckVerdict, str], list[CheckResult]] = {}
    for result in sorted(results, key=lambda result: result.verdict.rank):
        passed = result.verdict is CheckVerdict.PASS and not result.skipped
        brief = passed and len(results) > _NODES_IN_FULL
        on = f" [on {result.device}]" if result.device else ""
        alike.setdefault((result.verdict, on if brief else f": {result.summary}{on}"), []).append(
            result
        )
    for (verdict, words), group in alike.items():
        sign, outcome, tone = sign_of(group[0]), outcome_of(group[0]), _TONES[verdict]
        say(
            f"{sign} {name}  {hostlist.compress(r.node for r in group)}  {outcome}{words}",
            tone=tone,
        )
        for fault in group[0].faults[1:]:
            say(f"      {fault.summary}")


def _print_status(runs: RunStore, run: Run, results: list[CheckResult]) -> None:
    fleet = f"{run.fleet}: " if run.fleet else ""
    say(f"{fleet}Run {run.id} is {run.state}. Nodes: {tally(run, results)}.")
    if run.note:
        say(run.note)
    if run.state == "interrupted":
        say(f"Its process has ended. `gputui burnin resume {run.id}` continues it.")
    elif passed := not run.active and releasable(run, results):
        failed = runs.failed_checks(passed)
        if names := hostlist.compress(node for node in passed if node not in failed):
            say(f"{names} passed: `gputui burnin release {run.id}` undrains them.")
        for node, lacking in failed.items():
            say(f"{node} stays drained: {steps_after_failed_checks(node, lacking)}")
