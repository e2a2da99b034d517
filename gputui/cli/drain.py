"""Commands that change a node: drain, undrain, pause and unpause."""

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from gputui.cli import completion
from gputui.cli.acting import ask_about, carry_out, finish, print_results
from gputui.cli.options import Options, pass_options, shared_options, yes_option
from gputui.cli.repairs import offer_burn_in, offer_collect

if TYPE_CHECKING:
    from gputui.actions.site import Site

_nodes_argument = click.argument(
    "targets", metavar="NODES", nargs=-1, required=True, shell_complete=completion.nodes
)


@click.command()
@_nodes_argument
@click.option("--reason", required=True, metavar="TEXT", help="Why, for whoever looks next.")
@yes_option
@click.option("--force", is_flag=True, help="Overwrite a reason that is there already.")
@click.option("--beyond-limit", is_flag=True, help="Override the limit on gputui's drains.")
@click.option("--evict", is_flag=True, help="In Kubernetes, evict the nodes' GPU pods too.")
@shared_options
@pass_options
def drain(
    options: Options,
    targets: Sequence[str],
    reason: str,
    yes: bool,
    force: bool,
    beyond_limit: bool,
    evict: bool,
) -> None:
    """Keep new jobs off nodes. Running jobs go on, unless you evict them."""
    from gputui.actions.drain import Drain
    from gputui.actions.drain_policy import Overrides
    from gputui.core.model import Outcome
    from gputui.planner.drain_cost import cost_to_run

    site = options.site()
    action = Drain(
        site,
        dict.fromkeys(site.config.nodes_named(*targets), reason),
        Overrides(force, beyond_limit),
        evict=evict,
        cost_to_run=functools.partial(cost_to_run, site),
    )
    results = carry_out(action, ask=not yes)
    code = print_results(options, results, action.evictions)
    if not options.json and (drained := [r.name for r in results if r.outcome is Outcome.DRAINED]):
        offer_collect(site, drained, may_ask=not yes)
    sys.exit(code)


@click.command()
@_nodes_argument
@click.option("--reason", default="", metavar="TEXT", help="What was fixed, for the audit log.")
@yes_option
@click.option(
    "--force", is_flag=True, help="Undo someone else's drain, or skip the burn-in after repair."
)
@shared_options
@pass_options
def undrain(options: Options, targets: Sequence[str], reason: str, yes: bool, force: bool) -> None:
    """Return drained nodes to service."""
    import asyncio

    from gputui.actions.drain_policy import Overrides
    from gputui.actions.undrain import Undrain
    from gputui.core.model import Outcome, Result

    site, testing = options.site(), []
    action = Undrain(site, site.config.nodes_named(*targets), Overrides(force), reason)
    if not yes:
        asyncio.run(action.read())
        if not force and (untested := action.untested) and (run := offer_burn_in(site, untested)):
            why = f"burn-in {run} has started; undrain it once that passes"
            testing = [Result(name, Outcome.REFUSED, why) for name in untested]
            action.nodes = [name for name in action.nodes if name not in untested]
        ask_about(action)
    finish(options, carry_out(action) + testing)


@click.command()
@_nodes_argument
@click.option("--reason", default="", metavar="TEXT", help="Why; every operator sees it.")
@yes_option
@shared_options
@pass_options
def pause(options: Options, targets: Sequence[str], reason: str, yes: bool) -> None:
    """Let go of nodes' GPUs, so that they can be reset.

    Every gputui that shares this database stops reading them within a few seconds, until you run
    `gputui unpause`.
    """
    from gputui.actions.pause import Pause

    site = options.site()
    action = Pause(site, site.config.nodes_named(*targets), reason)
    require_known_nodes(site, action.nodes, action.verb)
    finish(options, carry_out(action, ask=not yes))


@click.command()
@_nodes_argument
@click.option("-y", "--yes", is_flag=True, expose_value=False, hidden=True)
@shared_options
@pass_options
def unpause(options: Options, targets: Sequence[str]) -> None:
    """Watch paused nodes' GPUs again."""
    from gputui.actions.pause import Unpause

    site = options.site()
    finish(options, carry_out(Unpause(site, site.config.nodes_named(*targets))))


def require_known_nodes(site: "Site", names: Sequence[str], verb: str) -> None:
    import asyncio

    asyncio.run(site.require_known_nodes(names, verb))


# Released names.
refuse_strangers = require_known_nodes
