"""The flags of `gputui plan`, laid over the config."""

from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import ValidationError

from gputui.core import config
from gputui.core.errors import InputError, did_you_mean
from gputui.core.tables.cells import finite_number, number_of
from gputui.core.tables.dates import Order
from gputui.core.tables.reading import Reading
from gputui.core.tables.source import opened
from gputui.core.text import clean
from gputui.core.times import parse_day
from gputui.history.importing.table_reader import Hints, mapping_of
from gputui.planner.plan import Plan
from gputui.planner.readiness import readiness
from gputui.planner.schedule_import import ScheduleHints, schedule_of

S = TypeVar("S", bound=config.Section)

_MOST_WEEKS = 5200


def overlaid(
    settings: config.Config,
    *,
    tranches: Sequence[str],
    schedule: str | None,
    start: str | None,
    mapped: Sequence[str],
    sheet: str | None,
    order: Order | None,
    **others: Any,
) -> config.Config:
    others |= {"tranches": tranches, "schedule": schedule, "start": start, "mapped": mapped}
    return with_flags(settings, sheet=sheet, order=order, **others)[0]


def with_flags(
    settings: config.Config,
    *,
    tranches: Sequence[str],
    schedule: str | None,
    start: str | None,
    mapped: Sequence[str],
    sheet: str | None,
    order: Order | None,
    encoding: str | None = None,
    year: int | None = None,
    gpus_per_node: int | None = None,
    decimal_comma: bool = False,
    skipped_rows: Sequence[int] = (),
    **numbers: str | None,
) -> tuple[config.Config, Reading | None]:
    """The config, and how the schedule was read."""
    if schedule is None and (year or gpus_per_node or decimal_comma or skipped_rows):
        raise InputError(
            "--year, --gpus-per-node, --decimal-comma and --skip-row are for a file. "
            "Give --schedule FILE."
        )
    wanted = settings.plan
    if start is not None:
        wanted = wanted.model_copy(update={"start": parse_day(start, "--start", "future", order)})
    for key, text in numbers.items():
        if text is not None:
            flag = f"--{key.replace('_', '-')}"
            in_percent = key == "efficiency" and text.endswith("%")
            number = (
                finite_number(text[:-1], flag) / 100 if in_percent else finite_number(text, flag)
            )
            checked = _checked(config.PlanSettings, flag, **{key: number})
            wanted = wanted.model_copy(update={key: getattr(checked, key)})
    given: list[config.Tranche] = []
    reading = None
    if schedule is not None:
        with opened(schedule, encoding) as source:
            given, reading = schedule_of(
                source,
                Hints(mapped=mapping_of(mapped), order=order, sheet=sheet, year=year),
                ScheduleHints(wanted.start, gpus_per_node, decimal_comma, skipped_rows),
            )
    names = (f"t{n}" for n in range(1, 2 * (len(given) + len(tranches)) + 1))
    free = (name for name in names if all(name != tranche.name for tranche in given))
    given = [*given, *(_tranche(text, next(free), order) for text in tranches)]
    update = {"plan": wanted, "tranches": given or settings.tranches}
    return settings.model_copy(update=update), reading


def slipped(plan: Plan, slips: Sequence[str]) -> Plan:
    """With no stage named, those on the critical path move."""
    for slip in slips:
        target, _, weeks = slip.rpartition("=")
        tranches = {tranche.name: tranche for tranche in plan.tranches}
        name, _, stage = (target, "", "") if target in tranches else target.rpartition(".")
        if name not in tranches:
            hint = did_you_mean(name or target, tranches) or " Write it as t3.optics=2."
            raise InputError(f"--slip {clean(slip, 60)} names no tranche.{hint}")
        by, each = finite_number(weeks, "--slip"), tranches[name]
        stages = [s for s in each.stages if s.name == stage]
        stages = stages if stage else list(readiness(each, plan).awaited)
        if abs(by) > _MOST_WEEKS or not stages or any(s.week is None or s.done for s in stages):
            open_stages = ", ".join(
                s.name for s in each.stages if s.week is not None and not s.done
            )
            raise InputError(
                f"--slip {clean(slip, 60)} cannot be tried. Move an open stage of {name} "
                f"({open_stages or 'it has none'}) by up to {_MOST_WEEKS} weeks."
            )
        for moved in stages:
            plan = plan.with_slip(name, moved.name, by)
    return plan


def _tranche(text: str, name: str, order: Order | None) -> config.Tranche:
    flag = f"--tranche {clean(text, 40)}"
    when, *rest = text.split(":")
    if len(rest) not in (1, 2):
        raise InputError(f"{flag} should be WEEK:GPUS, such as 4:128.")
    keys: dict[str, Any] = {
        key: finite_number(value, f"{flag}: {key}")
        for key, value in zip(("gpus", "speed"), rest, strict=False)
    }
    if number_of(when.strip()) is None and sum(map(str.isdigit, when)) >= 4:
        keys["due"] = parse_day(when, f"{flag}: the date", "future", order)
    else:
        keys["week"] = finite_number(when, f"{flag}: week")
    return _checked(config.Tranche, flag, name=name, **keys)


def _checked(section: type[S], flag: str, **keys: object) -> S:
    try:
        return section.model_validate(keys)
    except ValidationError as failure:
        error = failure.errors()[0]
        field = f"{flag}: {error['loc'][0]}" if len(keys) > 1 else flag
        wanted = error["msg"].removeprefix("Input ").replace("a valid integer", "a whole number")
        raise InputError(f"{field} is {error['input']:g}, but {wanted}.") from None
