"""Commands that take one step from a fault back to service: requeue, reset and reboot."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from gputui.cli import completion
from gputui.cli.acting import ask_about, carry_out, finish
from gputui.cli.options import Options, pass_options, shared_options, yes_option
from gputui.cli.output import warn

if TYPE_CHECKING:
    from gputui.actions.site import Site

_nodes_argument = click.argument(
    "targets", metavar="NODES", nargs=-1, required=True, shell_complete=completion.nodes
)


@click.command()
@click.argument("jobs", metavar="JOB", nargs=-1, required=True)
@yes_option
@shared_options
@pass_options
def requeue(options: Options, jobs: Sequence[str], yes: bool) -> None:
    """Stop a Slurm batch job, and put it back in the queue.

    It first shows whether enough healthy nodes are free, and how much work is lost. Name an
    array's task as 1234_7. It never cancels a job.
    """
    from gputui.actions.requeue import Requeue

    finish(options, carry_out(Requeue(options.site(), jobs), ask=not yes))


@click.command()
@_nodes_argument
@click.option(
    "--gpu",
    "gpus",
    metavar="N",
    type=click.IntRange(0, 63),
    multiple=True,
    help="Reset only this GPU. It can be repeated. An AMD node resets all of its GPUs.",
)
@yes_option
@shared_options
@pass_options
def reset(options: Options, targets: Sequence[str], gpus: Sequence[int], yes: bool) -> None:
    """Reset the GPUs of nodes that have no job.

    It pauses every monitor there meanwhile, and is refused while anything else holds a GPU.
    """
    from gputui.actions.reset import Reset

    site = options.site()
    finish(options, carry_out(Reset(site, _hosts(site, targets), gpus or None), ask=not yes))


@click.command()
@_nodes_argument
@yes_option
@shared_options
@pass_options
def reboot(options: Options, targets: Sequence[str], yes: bool) -> None:
    """Reboot empty nodes that gputui has drained, and wait until they are back.

    They stay drained. Interrupting the wait does not stop a reboot.
    """
    import asyncio

    from gputui.actions.reboot import Reboot
    from gputui.core import hostlist
    from gputui.core.text import duration

    site = options.site()
    action = Reboot(site, _hosts(site, targets))
    if not yes:
        asyncio.run(action.read())
        ask_about(action)
    asyncio.run(action.request())
    if asked := action.under_way:
        longest = duration(site.config.recovery.boot_timeout_s)
        warn(f"Waiting up to {longest} for {hostlist.compress(asked)} to come back.")
    finish(options, asyncio.run(action.wait()))


def _hosts(site: "Site", targets: Sequence[str]) -> dict[str, str]:
    import asyncio

    site.refuse_if_read_only()
    names = site.config.nodes_named(*targets)
    known = {} if site.config.fleet.connect_by == "name" else asyncio.run(site.hosts())
    return {name: known.get(name, name) for name in names}
