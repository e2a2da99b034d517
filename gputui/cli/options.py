"""The options that every command takes, before or after its name."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gputui.cli import completion
from gputui.core.errors import InputError

if TYPE_CHECKING:
    from gputui.actions.site import Site

F = TypeVar("F", bound=Callable[..., Any])


@dataclass
class Options:
    config: str | None = None
    db: str | None = None
    nodes: tuple[str, ...] = ()
    ssh_config: str | None = None
    transport: str | None = None
    read_only: bool = False
    json: bool = False
    ascii: bool = False

    @property
    def config_file(self) -> Path | None:
        return _path(self.config, "--config", "GPUTUI_CONFIG")

    @property
    def database(self) -> Path | None:
        return _path(self.db, "--db", "GPUTUI_DB")

    def site(self) -> "Site":
        """The config, with these options laid over it. It is closed when the command ends."""
        from gputui.actions.site import Site
        from gputui.core import config

        settings = config.load(config.config_files(self.config_file))
        fleet: dict[str, object] = {}
        if self.nodes:
            fleet["nodes"] = settings.nodes_named(*self.nodes)
        if ssh_config := _path(self.ssh_config, "--ssh-config"):
            fleet["ssh_config"] = ssh_config
        if self.transport:
            fleet["transport"] = self.transport
        store = settings.store.model_copy(update={"path": self.database or settings.store.path})
        changes = {"fleet": settings.fleet.model_copy(update=fleet), "store": store}
        site = Site(settings.model_copy(update=changes), self.read_only)
        if settings.rules:
            site.rule_settings  # noqa: B018 (a mistake in [rules] shows before any work is done)
        self.ascii |= settings.ui.ascii
        click.get_current_context().call_on_close(site.close)
        return site


def _path(given: str | None, flag: str, variable: str = "") -> Path | None:
    if given == "":
        raise InputError(f"{flag} is empty. Give it a file, or leave it out.")
    text = given or os.environ.get(variable)
    return Path(os.path.expanduser(text)).absolute() if text else None  # noqa: PTH111


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    options = context.ensure_object(Options)
    if value not in (None, False, ()):
        setattr(options, str(option.name), value)


def shared_options(command: F) -> F:
    file = {"metavar": "FILE", "shell_complete": completion.files}
    options: list[tuple[str, str, dict[str, Any]]] = [
        (
            "-w --nodes",
            "The nodes to watch, such as 'gpu[001-112]', or a tranche. [default: the scheduler's]",
            {"metavar": "RANGE", "multiple": True, "shell_complete": completion.nodes},
        ),
        ("-F --ssh-config", "Use this in place of ~/.ssh/config.", file),
        (
            "--transport",
            "The built-in SSH client, or the system's. auto chooses for each host.",
            {"type": click.Choice(["auto", "asyncssh", "ssh"])},
        ),
        ("--config", "gputui's config. [env: GPUTUI_CONFIG]", file),
        ("--db", "The database. [env: GPUTUI_DB]", file),
        ("--read-only", "Refuse every action that changes something.", {"is_flag": True}),
        ("--json", "Print JSON.", {"is_flag": True}),
        (
            "--ascii",
            "Draw with ASCII alone. [default: if the locale is not UTF-8]",
            {"is_flag": True},
        ),
    ]
    for flags, text, settings in reversed(options):
        command = click.option(
            *flags.split(), help=text, expose_value=False, callback=_remember, **settings
        )(command)
    return command


pass_options = click.make_pass_decorator(Options, ensure=True)


def _checked_encoding(context: click.Context, option: click.Parameter, name: str | None) -> object:
    from gputui.core.decoding import codec_name

    return None if name is None else codec_name(name)


encoding_option = click.option(
    "--encoding",
    metavar="NAME",
    callback=_checked_encoding,
    help="The file's encoding, such as shift_jis. [default: UTF-8, UTF-16 or Windows-1252]",
)
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask.")
