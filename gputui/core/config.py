"""TOML files to validated settings."""

import datetime
import io
import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

import platformdirs
from pydantic import (
    Field,
    ValidationError,
    model_validator,
)

from gputui.core import hostlist
from gputui.core.config_errors import setting_advice, syntax_advice
from gputui.core.decoding import ENCODING_ADVICE, decoded
from gputui.core.errors import InputError
from gputui.core.settings.alerts import MetricsSettings, Webhook, checked_address
from gputui.core.settings.checks import CheckSettings, RuleConfig, ScriptCheck
from gputui.core.settings.cluster import FleetSettings, SchedulerSettings, StoreSettings, UiSettings
from gputui.core.settings.plan import (
    Amount,
    CapacitySettings,
    PlanSettings,
    PoolSettings,
    Stage,
    Tranche,
    Week,
    WorkDone,
)
from gputui.core.settings.recovery import AutoSettings, RecoverySettings
from gputui.core.settings.values import Command, LocalPath, Nodes, Program, Section, Text

__all__ = [
    "Amount",
    "AutoSettings",
    "CapacitySettings",
    "CheckSettings",
    "Command",
    "Config",
    "FleetSettings",
    "LocalPath",
    "Nodes",
    "PlanSettings",
    "PoolSettings",
    "Program",
    "RecoverySettings",
    "RuleConfig",
    "SchedulerSettings",
    "ScriptCheck",
    "Section",
    "Stage",
    "StoreSettings",
    "Text",
    "Tranche",
    "UiSettings",
    "Webhook",
    "Week",
    "WorkDone",
    "checked_address",
    "config_files",
    "load",
    "parse_toml",
    "read_text",
    "site_file",
    "user_data_dir",
    "user_file",
]

_MAX_BYTES = 1 << 20


def site_file() -> Path:
    return Path(os.environ.get("GPUTUI_SITE_CONFIG") or "/etc/gputui/config.toml")


def user_file() -> Path:
    return platformdirs.user_config_path("gputui") / "config.toml"


def user_data_dir() -> Path:
    return platformdirs.user_data_path("gputui")


class Config(Section):
    # Not validated, which would build each section's validator a second time at every start.
    fleet: FleetSettings = FleetSettings.model_construct()
    scheduler: SchedulerSettings = SchedulerSettings.model_construct()
    store: StoreSettings = StoreSettings.model_construct()
    ui: UiSettings = UiSettings.model_construct()
    checks: CheckSettings = CheckSettings.model_construct()
    recovery: RecoverySettings = RecoverySettings.model_construct()
    auto: AutoSettings = AutoSettings.model_construct()
    metrics: MetricsSettings = MetricsSettings.model_construct()
    plan: PlanSettings = PlanSettings.model_construct()
    capacity: CapacitySettings = CapacitySettings.model_construct()
    rules: dict[Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,59}$")], RuleConfig] = Field(
        default={}, description="Changes to rules, and new rules, by id"
    )
    racks: dict[Text, Nodes] = Field(
        default={},
        description='Each rack\'s nodes, such as `r01 = "gpu[001-004]"`. They give the heat map, '
        "and tell a hot rack from a hot node. Left out: "
        "[the scheduler's](../schedulers.md#racks).",
    )
    tranches: list[Tranche] = Field(default=[])
    #: Left out of every dump, such as the one that a burn-in stores: addresses are secrets.
    webhooks: list[Webhook] = Field(default=[], exclude=True)

    @model_validator(mode="after")
    def _one_webhook_a_name(self) -> Self:
        names = [webhook.name for webhook in self.webhooks]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"webhooks: two are named {twice}. Give each its own name")
        return self

    @model_validator(mode="after")
    def _one_rack_a_node(self) -> Self:
        rack_of: dict[str, str] = {}
        for rack, nodes in self.racks.items():
            for node in nodes:
                if rack_of.setdefault(node, rack) != rack:
                    raise ValueError(
                        f"racks.{rack}: {node} is in {rack_of[node]} too. Take it out of one"
                    )
        return self

    @model_validator(mode="after")
    def _one_tranche_a_name_and_a_node(self) -> Self:
        tranche_of: dict[str, str] = {}
        for position, tranche in enumerate(self.tranches):
            if any(other.name == tranche.name for other in self.tranches[:position]):
                raise ValueError(f"tranches: two are named {tranche.name}. Rename one")
            for node in tranche.nodes:
                if tranche_of.setdefault(node, tranche.name) != tranche.name:
                    raise ValueError(
                        f"tranches: {node} is in both {tranche_of[node]} and {tranche.name}. "
                        "Take it out of one"
                    )
        return self

    def rack_by_node(self) -> dict[str, str]:
        return {node: rack for rack, nodes in self.racks.items() for node in nodes}

    def nodes_named(self, *tranches_or_ranges: str) -> list[str]:
        tranches = {tranche.name: tranche.nodes for tranche in self.tranches if tranche.nodes}
        ranges = (",".join(tranches.get(word, [word])) for word in tranches_or_ranges)
        return hostlist.expand(",".join(ranges))

    def undelivered(self, today: datetime.date) -> frozenset[str]:
        return frozenset(
            node
            for tranche in self.tranches
            if (tranche.arrival(self.plan.start) or today) > today
            for node in tranche.nodes
        )


def config_files(chosen: Path | None) -> list[Path]:
    """The site's file, and over it the chosen file or the user's own."""
    # One that is there but closed to us is an error, so this looks no further than its name.
    usual = [site_file()] if chosen else [site_file(), user_file()]
    return [path for path in usual if os.path.lexists(path)] + ([chosen] if chosen else [])


def load(files: list[Path]) -> Config:
    config = Config.model_construct()
    for path in files:
        config = _overlaid(config, _read(path))
    return config


def _overlaid(base: Config, top: Config) -> Config:
    changes = {}
    for name in top.model_fields_set:
        value = getattr(top, name)
        if isinstance(value, Section):
            keys = {key: getattr(value, key) for key in value.model_fields_set}
            value = getattr(base, name).model_copy(update=keys)
        changes[name] = base.rules | value if name == "rules" else value
    return base.model_copy(update=changes)


def read_text(path: Path, what: str, encoding: str | None = None, *, has_flag: bool = False) -> str:
    """A small text file. `has_flag` says that --encoding applies to it."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read the {what} {path}: {error.strerror}. Check the path."
        ) from None
    if len(data) > _MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, so it is not a {what}. Check the path.")
    advice = ENCODING_ADVICE if has_flag else "Save it as UTF-8."
    return decoded(io.BytesIO(data), str(path), encoding, advice).read()


def parse_toml(text: str, source: object) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{source} is not valid TOML: {syntax_advice(error, text)}") from None
    except ValueError:
        raise InputError(f"{source} holds a number that is too long. Shorten it.") from None
    except RecursionError:
        raise InputError(f"{source} nests too deeply. Check the path.") from None


def _read(path: Path) -> Config:
    try:
        return Config.model_validate(
            parse_toml(read_text(path, "config"), path), context=path.absolute().parent
        )
    except ValidationError as error:
        raise InputError(f"{path}: {setting_advice(error.errors()[0], Config)}") from None
