"""The cluster as this operator reaches it: its config, its database and its scheduler."""

import functools
import os
import pwd
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gputui.core.config import Config, user_data_dir
from gputui.core.errors import GputuiError, InputError, did_you_mean
from gputui.core.model import SchedulerNode
from gputui.core.text import clean
from gputui.fleet.messages import SshSettings
from gputui.fleet.schedulers import scheduler_for
from gputui.fleet.schedulers.protocol import (
    NotConfiguredError,
    Scheduler,
    SchedulerError,
    gpu_nodes,
)
from gputui.fleet.schedulers.slurm import Slurm

if TYPE_CHECKING:
    from gputui.diagnosis.rule_settings import RuleSettings
    from gputui.store.store import Store


#: Follows the user's name on whatever the recorder does by itself.
AUTO = "/auto"
#: Set in a task or a process that acts with nobody at the keys.
is_unattended = ContextVar("is_unattended", default=False)


def operator_name() -> str:
    """Who is acting: the user, or the recorder's automation under that user's account."""
    return user_name() + AUTO * is_unattended.get()


def user_name() -> str:
    """Under sudo, the name of whoever ran sudo."""
    if os.getuid() == 0 and (behind_sudo := os.environ.get("SUDO_USER")):
        return clean(behind_sudo, 64)
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid{os.getuid()}"


@dataclass
class Site:
    config: Config
    read_only: bool = False

    @functools.cached_property
    def scheduler(self) -> Scheduler | None:
        return scheduler_for(self.config.scheduler)

    @functools.cached_property
    def store(self) -> "Store":
        from gputui.store.store import Store  # the UI paints before it needs this

        return Store(self.database_path)

    @functools.cached_property
    def rule_settings(self) -> "RuleSettings":
        from gputui.diagnosis import catalogue  # most commands need no rule, and no numpy

        return catalogue.rule_settings(self.config.rules)

    @property
    def database_path(self) -> Path:
        return self.config.store.path or user_data_dir() / "gputui.db"

    @property
    def ssh(self) -> SshSettings:
        file = self.config.fleet.ssh_config
        if file is not None and not (os.access(file, os.R_OK) and not file.is_dir()):
            raise InputError(f"Cannot read the SSH config {file}. Check the path given to -F.")
        own_known_hosts = str(user_data_dir() / "known_hosts")
        return SshSettings(
            str(file) if file else None, own_known_hosts, self.config.fleet.transport
        )

    def rack_by_node(self) -> dict[str, str]:
        """The config's racks, or else those that a monitor last had from the scheduler."""
        return self.config.rack_by_node() or self.store.racks.by_node()

    def require_scheduler(self) -> Scheduler:
        if self.scheduler is None:
            raise GputuiError(
                "There is no scheduler here to drain in. Set kind under [scheduler] to "
                '"slurm", "kubernetes" or "command".'
            )
        return self.scheduler

    async def require_known_nodes(self, names: Sequence[str], verb: str) -> None:
        try:
            fleet = list(await self.hosts())
        except GputuiError:
            return  # the fleet cannot be listed, so accept any name
        if unknown := sorted(set(names) - set(fleet)):
            raise InputError(
                f"{unknown[0]} is not in the fleet.{did_you_mean(unknown[0], fleet)} "
                f"To {verb} it anyway, name it with -w too."
            )

    def refuse_if_read_only(self) -> None:
        if self.read_only:
            raise GputuiError("Nothing was changed: --read-only is on. Run it without that flag.")

    def scheduler_is_unconfigured(self, error: SchedulerError) -> bool:
        """Its commands were found, but nobody has set them up or asked for them."""
        found = self.config.scheduler.kind == "auto" and isinstance(self.scheduler, Slurm)
        return found and isinstance(error, NotConfiguredError)

    async def hosts(self) -> dict[str, str]:
        """Each node of the fleet, and the name by which ssh reaches it."""
        fleet, settings = self.config.fleet, self.config.scheduler
        if fleet.nodes is not None and fleet.connect_by == "name":
            return {name: name for name in fleet.nodes}
        if self.scheduler is None:
            raise InputError(
                "There is no scheduler here to list the nodes. Name them, as in "
                "`gputui -w 'gpu[001-112]'`, or look around first with `gputui demo`."
                if fleet.nodes is None
                else f'connect_by = "{fleet.connect_by}" needs a scheduler, and there is none. '
                "Remove it from [fleet]."
            )
        try:
            listed = await self.scheduler.nodes()
        except SchedulerError as error:
            unset = settings.kind == "command" and not settings.nodes_command
            kind = InputError if unset or self.scheduler_is_unconfigured(error) else GputuiError
            raise kind(f"{error} Or name the nodes with -w.") from None
        if not (hosts := self.hosts_in(listed)):
            raise GputuiError("The scheduler lists no node. Name the nodes with -w.")
        return hosts

    def hosts_in(self, listed: Mapping[str, SchedulerNode]) -> dict[str, str]:
        """As `hosts`, from a listing of the scheduler's."""
        fleet = self.config.fleet
        names = fleet.nodes or gpu_nodes(listed)
        return {name: getattr(listed.get(name), fleet.connect_by, None) or name for name in names}

    def close(self) -> None:
        if "store" in vars(self):
            self.store.close()

    merely_lacks_scheduler = scheduler_is_unconfigured  # its released name
