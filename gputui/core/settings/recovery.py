"""`[recovery]` and `[auto]`."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, ValidationInfo

from gputui.core.settings.values import Command, Section, Text
from gputui.core.vendors import NVIDIA, VENDORS, Vendor

AutoMode = Literal["off", "dry-run", "drain", "recover"]


def _beside_config(suite: str, info: ValidationInfo) -> str:
    is_file = suite.endswith(".toml") or "/" in suite
    return str(Path(info.context or ".") / os.path.expanduser(suite)) if is_file else suite  # noqa: PTH111


SuiteName = Annotated[Text, AfterValidator(_beside_config)]


def _known_vendors(commands: dict[str, list[str]]) -> dict[str, list[str]]:
    if unknown := sorted(commands.keys() - VENDORS.keys()):
        raise ValueError(f"{unknown[0][:40]!r} is no vendor; write {' or '.join(VENDORS)}")
    return commands


CommandByVendor = Annotated[
    dict[str, Annotated[list[Text], Field(min_length=1)]], AfterValidator(_known_vendors)
]


class RecoverySettings(Section):
    """How a GPU is reset, a node is rebooted, and a recovered node is tested."""

    reboot_command: Command = Field(
        default=[],
        description="Runs on the bastion, with the node's name appended. Left out: the scheduler "
        "reboots the node, with Slurm's `RebootProgram`.",
    )
    reset_command: list[Text] = Field(
        default=list(NVIDIA.reset.command),
        min_length=1,
        description="Runs on the node, with the GPUs appended as one comma-separated list, or on "
        "AMD's as `all`. Left at this default, an AMD node runs `sudo -n amd-smi reset -G -g`.",
    )
    reset_commands: CommandByVendor = Field(
        default={},
        description="By vendor, `nvidia` or `amd`: replaces `reset_command` on that vendor's nodes",
    )
    suite: SuiteName = Field(
        default="after-recovery",
        description="The suite, or the file of one, that a node must pass to return to service",
    )
    command_timeout_s: float = Field(
        default=120, ge=0.1, le=3600, description="The time allowed for either command"
    )
    boot_timeout_s: float = Field(
        default=1200,
        ge=1,
        le=86_400,
        description="How long a node may take to answer again after a reboot",
    )

    def reset_command_for(self, vendor: Vendor) -> list[str]:
        is_default = tuple(self.reset_command) == NVIDIA.reset.command
        usual = list(vendor.reset.command) if is_default else self.reset_command
        return self.reset_commands.get(vendor.name, usual)


class AutoSettings(Section):
    """What `gputui record` does by itself. No other command acts on this section."""

    mode: AutoMode = Field(
        default="off",
        description="`dry-run` says what it would have done, `drain` drains and collects "
        "evidence, and `recover` goes all the way",
    )
    rules: list[Text] = Field(
        default=[], description="Rules to act on besides the certain ones, such as `driver-hung`"
    )
    max_per_hour: int = Field(
        default=4,
        ge=1,
        le=10_000,
        description="The most nodes that it drains in an hour. One more trips the breaker.",
    )
    requeue: bool = Field(
        default=False,
        description="A recovery requeues its node's jobs, or evicts its pods, and does not wait "
        "for them to end",
    )
    idle_check_days: float | None = Field(
        default=None,
        gt=0,
        le=3650,
        description="An idle node is tested when its last check is this old. Left out: never.",
    )
    idle_check_suite: SuiteName | None = Field(
        default=None, description="The suite for that. Left out: `suite` of `[recovery]`."
    )
    idle_check_nodes: int = Field(
        default=2, ge=1, le=64, description="How many idle nodes are tested at a time"
    )
