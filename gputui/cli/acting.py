"""How a command carries out an action: show its preview, ask, apply it, and print the results."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from gputui.cli.options import Options
from gputui.cli.output import aligned, confirm, say, say_json, warn
from gputui.core.errors import ExitCode

if TYPE_CHECKING:
    from gputui.actions.action import Action
    from gputui.core.model import Result


def carry_out(action: "Action", *, ask: bool = False) -> list["Result"]:
    import asyncio

    from gputui.store.locks import on_lock_wait

    on_lock_wait.set(warn)
    if ask:
        asyncio.run(action.read())
        ask_about(action)
    return asyncio.run(action.apply())


def ask_about(action: "Action") -> None:
    """Returns on a yes, or if the action would change nothing."""
    if changes := show_preview(action):
        confirm(action.question(changes))


def show_preview(action: "Action") -> Sequence[str]:
    """Returns the nodes that would change. With none, it leaves the reasons to the results."""
    from gputui.actions.action import Option

    preview = action.preview(Option.by_flag)
    for block in preview.blocks if preview.changes else ():
        for note in block:
            warn(note.text)
    return preview.changes


def finish(options: Options, results: Sequence["Result"]) -> NoReturn:
    sys.exit(print_results(options, results))


def print_results(
    options: Options, results: Sequence["Result"], evictions: Sequence["Result"] | None = None
) -> ExitCode:
    """`evictions` are the last of `results`. JSON lists them separately."""
    import msgspec

    from gputui.actions.action import exit_code_of

    if options.json:
        of_pods = {} if evictions is None else {"evictions": evictions}
        of_nodes = results[: len(results) - len(evictions or ())]
        say_json(msgspec.to_builtins({"nodes": of_nodes, **of_pods}))
    else:
        lines = aligned([(result.name, result.outcome, result.detail) for result in results])
        for result, line in zip(results, lines, strict=True):
            failed = exit_code_of([result]) is ExitCode.FAILED
            say(line, tone="critical" if failed else result.outcome)
    return exit_code_of(results)
