"""Every command, and its line in `--help`. Its module is imported only when it is asked for."""

import importlib
from collections.abc import Iterator, Mapping

import click

_COMMANDS = {
    "ack": ("acks", "Acknowledge findings for the whole team."),
    "alerts": ("alerts", "Test the webhooks that `gputui record` sends alerts to."),
    "audit": ("status", "List who drained, undrained, paused or trusted what, and why."),
    "auto": ("recover", "See what the recorder does by itself, and reset its breaker."),
    "burnin": ("burnin", "Accept hardware: run a suite of checks, and report."),
    "capacity": ("capacity", "Size pools, checkpoints, dataloaders and contracts."),
    "check": ("burnin", "Run one check on the nodes given with -w."),
    "collect": ("repairs", "Store a node's evidence for a warranty claim, before a reboot."),
    "completion": ("completion", "Print the script that completes commands, flags and nodes."),
    "demo": ("launch", "Open the UI on a simulated fleet."),
    "doctor": ("setup", "Test each step, from SSH to the GPUs to the scheduler."),
    "drain": ("drain", "Keep new jobs off nodes."),
    "explain": ("explain", "Say what a saved log or a tool's output shows."),
    "handover": ("handover", "Print one page for the next shift, to paste into a chat."),
    "history": ("history", "Say what has failed, and whether a batch or the site is to blame."),
    "hook": ("timing", "Write the timing hook to a folder, for jobs without gputui."),
    "init": ("setup", "Write a commented config to start from."),
    "jobs": ("jobs", "Say what slows each job down, and whether a node is to blame."),
    "pause": ("drain", "Let go of nodes' GPUs, so that they can be reset."),
    "plan": ("plan", "Project the run's finish from its tranches."),
    "reboot": ("recovery_actions", "Reboot drained, empty nodes, and wait for them."),
    "record": ("record", "Keep recording the fleet, with no screen."),
    "recover": ("recover", "Reset or reboot faulty nodes, test them and return them."),
    "repair": ("repairs", "Follow nodes from repair back to service."),
    "replay": ("replay", "Show a node's panels as they were."),
    "report": ("report", "Say where the GPU-hours went, and which nodes are lemons."),
    "requeue": ("recovery_actions", "Stop a job, and put it back in the queue."),
    "reset": ("recovery_actions", "Reset the GPUs of nodes that have no job."),
    "run": ("timing", "Run a PyTorch job as it is, and time its steps."),
    "since": ("acks", "Say what has happened since you last looked."),
    "stacks": ("why", "Dump a job's stacks with py-spy, and show the odd rank out."),
    "status": ("status", "Watch the fleet for a moment, and say what is wrong."),
    "trust": ("setup", "Show new nodes' host keys, and accept them in one step."),
    "unack": ("acks", "Remove acknowledgements and silences."),
    "undrain": ("drain", "Return drained nodes to service."),
    "unpause": ("drain", "Watch paused nodes' GPUs again."),
    "why": ("why", "Say why a job ended, and whether it is safe to resubmit."),
}


class _Commands(Mapping[str, click.Command]):
    def __getitem__(self, name: str) -> click.Command:
        module, summary = _COMMANDS[name]
        command: click.Command = getattr(importlib.import_module(f"gputui.cli.{module}"), name)
        command.short_help = summary
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)


class LazyGroup(click.Group):
    def __init__(self, **settings: object) -> None:
        super().__init__(**settings, commands=_Commands())  # type: ignore[arg-type]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])
