"""Commands that open the UI."""

import contextlib
import os
import sys
from typing import TYPE_CHECKING

import click

from gputui.cli.options import Options, pass_options, shared_options
from gputui.core.errors import InputError
from gputui.core.text import locale_is_utf8

if TYPE_CHECKING:
    from gputui.actions.site import Site

_NO_PLUG_INS = "PYDANTIC_DISABLE_PLUGINS"
_DEMO_AMD_NODES = 4


@pass_options
def live(options: Options) -> None:
    # Or pydantic reads every installed package's metadata before the first paint.
    with contextlib.ExitStack() as restore:
        if _NO_PLUG_INS not in os.environ:
            os.environ[_NO_PLUG_INS] = "__all__"
            restore.callback(os.environ.pop, _NO_PLUG_INS)
        site = options.site()
    _open(site, options, is_real=True)


@click.command()
@click.option(
    "--size",
    default=48,
    type=click.IntRange(1, 16384),
    show_default=True,
    help="How many NVIDIA nodes.",
)
@click.option(
    "--amd",
    "amd_nodes",
    type=click.IntRange(0, 16),
    help=f"How many AMD nodes besides. Left out: {_DEMO_AMD_NODES}, or with --size none.",
)
@shared_options
@pass_options
def demo(options: Options, size: int, amd_nodes: int | None = None) -> None:
    """Open the UI on a simulated fleet, where things start to fail within a minute.

    It touches no real node, scheduler or database, and reads no config.
    """
    from gputui.demo.launch import simulated_site

    need_terminal()
    if amd_nodes is None:
        source = click.get_current_context().get_parameter_source("size")
        amd_nodes = _DEMO_AMD_NODES if source is click.core.ParameterSource.DEFAULT else 0
    with simulated_site(
        size, read_only=options.read_only, replays_after_s=1.5, amd_nodes=amd_nodes
    ) as site:
        _open(site, options)


def _open(site: "Site", options: Options, *, is_real: bool = False) -> None:
    import asyncio

    from gputui.monitoring.monitor import Monitor

    hosts = asyncio.run(site.hosts())
    monitor = Monitor(site, hosts, defer_store=True, follow_fleet=is_real, attach=is_real)
    need_terminal()
    from gputui.ui.app import run

    sys.exit(run(monitor, ascii_only=options.ascii or not locale_is_utf8()))


def need_terminal(instead: str = "gputui status") -> None:
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty() and sys.stderr.isatty()):
        raise InputError(f"The UI needs a terminal. In a script or a pipe, use `{instead}`.")
