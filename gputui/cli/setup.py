"""Commands for a first run: init, doctor and trust."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gputui.cli import completion
from gputui.cli.acting import carry_out, finish, show_preview
from gputui.cli.options import Options, pass_options, shared_options, yes_option
from gputui.cli.output import say, say_json
from gputui.core.errors import ExitCode, GputuiError
from gputui.core.text import counted

if TYPE_CHECKING:
    from gputui.core.starter_config import Cluster

_MARKS = {"ok": ("✔", "ok"), "note": ("·", ""), "broken": ("✖", "critical")}


@click.command()
@shared_options
@pass_options
def init(options: Options) -> None:
    """Write a commented config to start from.

    It goes to --config, or else to your own config folder, and never over a file that is there.
    It has every section. What the scheduler says is filled in, such as the racks, and so is what
    you give with -w, -F, --transport and --db.
    """
    from gputui.core import config, hostlist, starter_config

    path = options.config_file or config.user_file()
    nodes = hostlist.expand(",".join(options.nodes)) if options.nodes else None
    starter_config.refuse_to_overwrite(path)
    cluster, problem = _ask_cluster(nodes)
    given = nodes, options.ssh_config, options.transport, options.database
    starter_config.write(path, *given, cluster)
    if options.json:
        say_json({"config": str(path), "found": cluster and cluster._asdict(), "problem": problem})
        return
    if cluster is None:
        say(f"Nothing was filled in from the cluster. {problem}")
    else:
        names = f": {hostlist.abridged(cluster.nodes, 100)}" if cluster.nodes else ""
        say(f"Found {cluster.scheduler}, with {counted(len(cluster.nodes), 'node')}{names}.")
        racks, source = counted(len(cluster.racks), "rack"), cluster.rack_source
        say(f"Found {racks} in {source}." if cluster.racks else f"No rack was written: {source}.")
    say(f"Wrote {path}. Edit it, then run `gputui doctor`.")


def _ask_cluster(nodes: list[str] | None) -> "tuple[Cluster | None, str | None]":
    """Through the site's config, if there is one. Without an answer, it says why."""
    import asyncio

    from gputui.actions.site import Site
    from gputui.actions.survey import survey
    from gputui.core import config

    try:
        settings = config.load([config.site_file()] if config.site_file().exists() else [])
        fleet = settings.fleet.model_copy(update={"nodes": nodes or settings.fleet.nodes})
        cluster = asyncio.run(survey(Site(settings.model_copy(update={"fleet": fleet}))))
    except (GputuiError, PermissionError) as error:
        return None, str(error)
    return cluster, None if cluster else "There is no scheduler here."


@click.command()
@click.option(
    "--capture",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also save one node's raw answers, with identifiers scrubbed, for `gputui explain`.",
)
@shared_options
@pass_options
def doctor(options: Options, capture: Path | None = None) -> None:
    """Test each step, from SSH to the GPUs to the scheduler."""
    import asyncio

    from gputui.core.config import config_files
    from gputui.monitoring.capture import save_capture
    from gputui.monitoring.doctor import DoctorStep, examine

    site = options.site()
    captured = capture and asyncio.run(save_capture(site, capture))
    steps = asyncio.run(examine(site, config_files(options.config_file)))
    if captured:
        advice = f"Read it before you share it. `gputui explain {capture}` replays it."
        steps.append(DoctorStep("capture", "ok", f"saved to {capture}", advice, captured))
    broken = sum(step.verdict == "broken" for step in steps)
    if options.json:
        say_json({"ok": not broken, "steps": [step._asdict() for step in steps]})
    else:
        for step in steps:
            mark, tone = _MARKS[step.verdict]
            about = f"{step.nodes and step.nodes + ': '}{step.detail}"
            say(f"{mark} {step.title or step.link:<11} {about}", tone=tone)
            if step.fix:
                say(f"{'':<14}→ {step.fix}")
        say()
        say(f"{counted(broken, 'thing')} to fix." if broken else "Everything works.")
    sys.exit(ExitCode.FAILED if broken else ExitCode.OK)


@click.command()
@click.argument("targets", metavar="[TRANCHE_OR_NODES]", nargs=-1, shell_complete=completion.nodes)
@yes_option
@shared_options
@pass_options
def trust(options: Options, targets: Sequence[str], yes: bool) -> None:
    """Show new nodes' host keys, and accept them in one step.

    With no argument it looks at the whole fleet. A key that has changed is never accepted.
    """
    import asyncio

    from gputui.actions.trust import Trust, offers_in, without_offer
    from gputui.core.model import Result
    from gputui.fleet.keyscan import scan_host_keys

    options.nodes = tuple(targets) or options.nodes
    site = options.site()
    site.refuse_if_read_only()
    hosts = asyncio.run(site.hosts())
    results: dict[str, Result] = {}
    # Nodes show their keys only once the jump host ahead of them is trusted: hence the rounds.
    while True:
        problems = asyncio.run(scan_host_keys(hosts, site.ssh))
        if not (new := [each for each in offers_in(problems.values()) if each.host not in results]):
            break
        action = Trust(site, new)
        if yes:
            show_preview(action)  # so that a script's log holds the fingerprints
        results |= {result.name: result for result in carry_out(action, ask=not yes)}
    for name, problem in problems.items():
        results.setdefault(hosts[name], without_offer(name, problem))
    finish(options, list(results.values()))
