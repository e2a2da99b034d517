"""Prints docs/reference.md: every command's help."""

import inspect
from collections.abc import Iterator

import click

from gputui.cli import gputui

_TOP = """# Command reference

`make reference` writes this page from `--help`. [Commands](commands.md) has the JSON. The options
of `gputui` itself go before or after a command's name too, and are listed once."""


def lines(context: click.Context) -> Iterator[str]:
    command = context.command
    usage = [piece for piece in command.collect_usage_pieces(context) if piece != "[OPTIONS]"]
    yield from ("", f"## `{' '.join([context.command_path, *usage])}`", "")
    yield inspect.cleandoc(command.help or "").replace("\b\n", "")
    shared = [option.opts for option in gputui.params] if context.parent else []
    own = (p for p in command.params if isinstance(p, click.Option) and p.opts not in shared)
    records = (option.get_help_record(context) for option in own)
    if options := [[cell.replace("|", "\\|") for cell in record] for record in records if record]:
        yield from ("", "| Option | Meaning |", "|---|---|")
        yield from (f"| `{flags}` | {meaning} |" for flags, meaning in options)
    for name, each in command.commands.items() if isinstance(command, click.Group) else ():
        yield from lines(click.Context(each, context, name))


if __name__ == "__main__":
    print(_TOP, *lines(click.Context(gputui, info_name="gputui")), sep="\n")
