"""Suites: TOML files that list checks and their settings, validated before a run starts."""

import importlib.resources
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gputui.burnin.catalogue import check_named
from gputui.burnin.check import Check, Settings
from gputui.core.check_results import StepProgress
from gputui.core.config import Config, parse_toml, read_text
from gputui.core.errors import InputError, did_you_mean
from gputui.core.text import clean

_MAX_STEPS = 100
_STEP_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,39}", re.ASCII)


@dataclass(frozen=True)
class Step:
    name: str
    check: Check[Any]
    settings: Settings


@dataclass(frozen=True)
class Suite:
    name: str
    description: str
    text: str
    steps: tuple[Step, ...]

    def progress(self, nodes: int) -> tuple[StepProgress, ...]:
        """Its steps before they begin, on that many nodes."""
        return tuple(
            StepProgress(step.name, step.check.name, step.check.expected_s(step.settings, nodes))
            for step in self.steps
        )


def estimate(seconds: float) -> str:
    """An expected duration, as every command and screen words it: "45s", "12m" or "2h 54m"."""
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m" if seconds >= 60 else f"{max(0, int(seconds))}s"


def suite_names(config: Config) -> list[str]:
    return sorted(_files(config), key=lambda name: (name != "quick", name))


def load_suite(name_or_file: str, config: Config, encoding: str | None = None) -> Suite:
    files = _files(config)
    if name_or_file in files:
        path = files[name_or_file]
    elif name_or_file.endswith(".toml") or "/" in name_or_file:
        path = Path(name_or_file)
    else:
        fix = (
            did_you_mean(name_or_file, files) or f" Choose from: {', '.join(suite_names(config))}."
        )
        raise InputError(f"There is no suite {name_or_file[:40]!r}.{fix}")
    text = read_text(path, "suite", encoding, has_flag=True)
    return parse_suite(clean(path.stem), text, config, source=path)


def single_check(name: str, settings: Mapping[str, str], config: Config) -> Suite:
    step = _step({"check": name}, settings, config)
    given = step.settings.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}"
        for key, value in {"check": name, **given}.items()
    ]
    return Suite(name, step.check.summary, "\n".join(["[[steps]]", *lines, ""]), (step,))


def parse_suite(name: str, text: str, config: Config, source: object = "The suite") -> Suite:
    document = parse_toml(text, source)
    description, tables = document.pop("description", ""), document.pop("steps", None)
    for key in document:
        fix = did_you_mean(key, ("steps", "description")) or " Put it under a [[steps]]."
        raise InputError(f"{source}: {clean(key, 40)} is not a key of a suite.{fix}")
    if not (
        isinstance(tables, list)
        and 0 < len(tables) <= _MAX_STEPS
        and all(isinstance(t, dict) for t in tables)
    ):
        raise InputError(
            f'{source}: give it 1 to {_MAX_STEPS} of [[steps]], each with check = "…".'
        )
    steps: list[Step] = []
    for number, table in enumerate(tables, start=1):
        own = {key: table.pop(key) for key in ("check", "name") if key in table}
        try:
            steps.append(_step(own, table, config))
        except InputError as error:
            raise InputError(f"{source}, step {number}: {error}") from None
        if any(step.name == steps[-1].name for step in steps[:-1]):
            raise InputError(
                f'{source}, step {number}: {steps[-1].name} is there twice. Add name = "…".'
            )
    return Suite(name, clean(str(description)), text, tuple(steps))


def _step(own: Mapping[str, object], given: Mapping[str, object], config: Config) -> Step:
    if not isinstance(check_name := own.get("check"), str):
        raise InputError('It names no check. Add check = "…".')
    check, name = check_named(check_name, config), str(own.get("name", check_name))
    if not _STEP_NAME.fullmatch(name):
        raise InputError(
            f"{name[:50]!r} is not a valid step name. Use letters, digits, '.' and '-'."
        )
    known = check.settings.model_fields
    for key in given.keys() - known.keys():
        choices = f" It has: {', '.join(known)}." if known else " It has none."
        raise InputError(
            f"{check_name} has no setting {key[:40]!r}.{did_you_mean(key, known) or choices}"
        )
    try:
        return Step(name, check, check.settings.model_validate(given))
    except ValidationError as error:
        problem = error.errors()[0]
        advice = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        where = "".join(
            f"{key} is {clean(str(given.get(str(key))), 40)}, but " for key in problem["loc"][:1]
        )
        raise InputError(f"{check_name}: {where}{advice.rstrip('.')}.") from None


def _files(config: Config) -> dict[str, Path]:
    """Suite files by name. A site's own suite overrides a built-in one of the same name."""
    shipped = Path(str(importlib.resources.files("gputui.fixtures"))) / "suites"
    folders = filter(None, (shipped, config.checks.suites_dir))
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.toml"))}
