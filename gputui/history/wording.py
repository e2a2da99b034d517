"""Each statistic in words: the conclusion, then the figures, then what to do."""

import math
import shlex
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from gputui.core import hostlist
from gputui.core.history_records import Incident
from gputui.core.text import DAY_S, UNKNOWN, counted, duration, figure, minute
from gputui.history import sufficiency
from gputui.history.analysis import Analysis
from gputui.history.batch_or_site import BatchOrSite, Suspect
from gputui.history.lifetimes import AgeBand
from gputui.history.statistics import Rate, Ratio

#: With more suspects than this, the best is probably just the luckiest, so compare with all.
_FEW = 3
_NAMED = 3
_IMPORT_INVENTORY = "Import one with `gputui history import FILE`."
_KEEP_RECORDING = (
    "Keep recording, choose a longer period, or import older records with "
    "`gputui history import FILE`."
)
#: Explains the blanks in a table of rates and trends.
TOO_LITTLE_DATA = (
    f"{UNKNOWN}: not enough data yet. A rate needs {sufficiency.LEAST_SERVICE_DAYS} days of "
    f"service over {sufficiency.LEAST_PERIOD_DAYS} days or more. A trend needs "
    f"{sufficiency.LEAST_TREND_DAYS} days, and {sufficiency.LEAST_FOR_STEADY} incidents to be "
    "called steady."
)


class Statement(NamedTuple):
    topic: str
    sentence: str
    action: str = ""
    alarming: bool = False


class _Excess(NamedTuple):
    sentence: str
    figures: str


def day(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d}"


def span(seconds: float) -> str:
    units = (("years", 365 * DAY_S), ("days", DAY_S), ("hours", 3600), ("minutes", 60))
    name, size = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    return f"{figure(seconds / size)} {name}"


def jobs_hit(incident: Incident, most: int = 8) -> str:
    """Empty if none is on record."""
    jobs = incident.jobs
    more = f" and {len(jobs) - most:,} more" * (len(jobs) > most)
    labels = ", ".join(job.label for job in jobs[:most])
    return f"hit {'jobs' if jobs[1:] else 'job'} {labels}{more}" if jobs else ""


def lasted(incident: Incident) -> str:
    if incident.ended_at is None:
        return "open" if incident.open else UNKNOWN
    return duration(incident.ended_at - incident.started_at)


def interval(rate: Rate | None) -> str:
    if rate is None:
        return UNKNOWN
    return f"{figure(rate.per_1000_days)} ({figure(rate.low)}–{figure(rate.high)})"


def times(ratio: Ratio | None) -> str:
    if ratio is None:
        return UNKNOWN
    if ratio.low is None or ratio.high is None:
        return "no failure" if ratio.value == 0 else "the only failures"
    return f"{figure(ratio.value)}× ({figure(ratio.low)}–{figure(ratio.high)})"


def ages(band: AgeBand) -> str:
    if band.from_days < 365:
        return f"days {band.from_days:.0f}–{band.to_days:.0f}"
    return f"year {band.from_days // 365 + 1:.0f}{'' if band.to_days else ' on'}"


def statements(review: Analysis) -> list[Statement]:
    """The verdict on batches and racks comes first."""
    if review.incidents == 0:
        return [_no_incidents(review)]
    found = (
        _verdict(review),
        _too_new(review),
        _offenders(review),
        _rate(review),
        _time_between(review),
        _repairs(review),
        _age(review),
        _shared(review),
    )
    return [statement for statement in found if statement]


def needed(unit: str) -> str:
    """What a rate or a comparison takes."""
    return (
        f"{sufficiency.LEAST_PERIOD_DAYS} days and {sufficiency.LEAST_SERVICE_DAYS} {unit}-days "
        "of service"
    )


def _not_enough(shortfall: sufficiency.Shortfall, unit: str) -> str:
    return (
        "There is not enough data yet for rates, trends or blame. They need at least "
        f"{needed(unit)}; so far there are {span(shortfall.period_days * DAY_S)} and "
        f"{math.floor(shortfall.service_days * 10) / 10:,g} {unit}-days."
    )


def _no_incidents(analysis: Analysis) -> Statement:
    if analysis.shortfall:
        sentence = f"No incident in this period. {_not_enough(analysis.shortfall, analysis.unit)}"
        return Statement("Rate", sentence, _KEEP_RECORDING)
    if analysis.incident_rate is None:
        return Statement(
            "Rate",
            "No incident is on record, and there is no inventory.",
            "Import a failure log and an inventory with `gputui history import FILE`.",
        )
    rate, unit = analysis.incident_rate, analysis.unit
    return Statement(
        "Rate",
        f"No incident in {figure(rate.exposure_days)} {unit}-days. "
        f"The true rate may still be up to {figure(rate.high)} per 1,000 {unit}-days.",
    )


def _verdict(analysis: Analysis) -> Statement:
    blame = analysis.blame
    if analysis.shortfall:
        return Statement("Verdict", _not_enough(analysis.shortfall, analysis.unit), _KEEP_RECORDING)
    if not analysis.exposure_days:
        return Statement(
            "Verdict",
            "Batches and racks cannot be compared without an inventory.",
            _IMPORT_INVENTORY,
        )
    if blame.cause == "no-evidence" and analysis.incident_rate is None:
        return Statement(
            "Verdict",
            "Batches and racks cannot be compared: no incident matches the inventory.",
            "Import an inventory that has the log's nodes or serials, and covers its dates.",
        )
    if analysis.too_new and max(len(blame.batches), len(blame.racks)) < 2:
        return Statement("Verdict", "Batches and racks cannot be compared yet.", _KEEP_RECORDING)
    if blame.cause == "no-evidence":
        return Statement("Verdict", *_no_evidence(blame))
    excesses = [*_excess("batch", blame.batches), *_excess("rack", blame.racks)]
    sentences = [each.sentence for each in excesses]
    figures = "; ".join(each.figures for each in excesses if each.figures)
    actions = [
        f"Look at {lemon.node} first: it has {lemon.incidents} of {lemon.suspect}'s incidents."
        for lemon in analysis.lemons[:1]
    ]
    if blame.cause == "cannot-separate":
        sentences.append("Either may be the cause, because each batch has racks of its own.")
        actions.append("Swap some parts between those racks and others, or mix the next delivery.")
    if blame.cause in ("batch", "both"):
        actions.append(f"Make a warranty claim: `{_warranty_command(blame.batches[0])}`.")
    if blame.cause in ("site", "both"):
        actions.append(f"Inspect the cooling, power and cabling of rack {blame.racks[0].name}.")
    if figures:
        sentences.append(f"Ratios, with 95% intervals: {figures}.")
    return Statement("Verdict", " ".join(sentences), " ".join(actions), alarming=True)


def _too_new(analysis: Analysis) -> Statement | None:
    if analysis.shortfall or not (names := analysis.too_new):
        return None
    more = f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
    return Statement(
        "Too new",
        f"There is not enough data yet to compare {', '.join(names[:_NAMED])}{more}. "
        f"That needs {needed('part')}.",
    )


def _warranty_command(batch: Suspect) -> str:
    return f"gputui history warranty --batch {shlex.quote(batch.name)}"


def _no_evidence(blame: BatchOrSite) -> tuple[str, str]:
    if max(len(blame.batches), len(blame.racks)) < 2:
        return (
            "There are not two batches or two racks to compare.",
            "Add batch and rack columns to the inventory.",
        )
    worst = [
        f"{kind} {suspects[0].name} at {times(ratio)}"
        for kind, suspects in (("batch", blame.batches), ("rack", blame.racks))
        if suspects and (ratio := suspects[0].against_rest) and ratio.low is not None
    ]
    highest = f" The highest {'are' if worst[1:] else 'is'} {' and '.join(worst)}." * bool(worst)
    return (
        f"No batch or rack fails more often than chance explains.{highest}",
        "Keep watching: this does not prove that they are healthy.",
    )


def _excess(kind: str, suspects: list[Suspect]) -> Iterator[_Excess]:
    """The worst batch or rack, if any is blamed."""
    blamed = [suspect for suspect in suspects if suspect.blamed]
    if not blamed:
        return
    worst = blamed[0]
    name, ratio, others = f"{kind.title()} {worst.name}", worst.against_rest, "the others"
    if len(suspects) <= _FEW and worst.against_best and worst.against_best.low:
        ratio, others = worst.against_best, f"{kind} {worst.best}"
    names = ", ".join(suspect.name for suspect in blamed[1 : 1 + _NAMED])
    more = f" and {len(blamed) - 1 - _NAMED} more" if len(blamed) > 1 + _NAMED else ""
    also = f" Also high: {names}{more}." * bool(names)
    if ratio is None or math.isinf(ratio.value):
        failures = counted(worst.failures, "failure")
        yield _Excess(f"{name} has {failures}, and {others} have none.{also}", "")
    else:
        yield _Excess(
            f"{name} fails about {_rounded(ratio.value)} times as often as {others}.{also}",
            f"{worst.name} {times(ratio)}",
        )


def _rounded(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 2.5 else f"{round(ratio, 1 if ratio >= 1.05 else 2):g}"


def _offenders(analysis: Analysis) -> Statement | None:
    if analysis.incident_rate is None:
        return None
    if not analysis.offenders:
        return Statement("Offenders", f"No {analysis.unit} fails more often than chance explains.")
    worst, count = analysis.offenders[0], len(analysis.offenders)
    return Statement(
        "Offenders",
        f"{counted(count, analysis.unit)} {'fail' if count > 1 else 'fails'} more often than "
        f"chance explains. {worst.node} has {counted(worst.incidents, 'incident')}, where "
        f"{figure(worst.expected)} would be expected.",
        f"Keep {'them' if count > 1 else 'it'} out of large jobs until repaired and burnt in.",
        alarming=True,
    )


def _rate(analysis: Analysis) -> Statement:
    merged = (
        f"{counted(analysis.faults, 'fault')} in all: a node's faults within "
        f"{span(analysis.merge_within_s)} of each other count as one incident."
    )
    incidents, rate, faults = analysis.incidents, analysis.incident_rate, analysis.fault_rate
    if rate is None or faults is None or analysis.period is None:
        why = "There is no rate, because the time in service is unknown."
        if analysis.shortfall:
            why = f"There is no rate yet: it needs {needed(analysis.unit)}."
        return Statement("Rate", f"{counted(incidents, 'incident')}. {why} {merged}")
    since, until = analysis.period
    first, last = analysis.first_incident_at or since, analysis.last_incident_at or until
    action = ""
    if outside := incidents - rate.events:
        action = (
            f"The rates leave out {counted(outside, 'incident')} on hardware that the inventory "
            "does not list at that date."
        )
    elif rate.events >= 20 and first - since > (until - since) / 4:
        action = f"None came before {day(first)}. If the records begin then, count from that day."
    elif rate.events >= 20 and until - last > (until - since) / 4:
        action = (
            f"None came after {day(last)}. If the records end then, count until that day, "
            "or rates, trends and ages will mislead."
        )
    days = f"{analysis.unit}-days"
    return Statement(
        "Rate",
        f"{figure(rate.per_1000_days)} incidents per 1,000 {days} (95% interval "
        f"{figure(rate.low)}–{figure(rate.high)}): {rate.events:,} in "
        f"{figure(rate.exposure_days)} {days}. {merged} "
        f"Unmerged, the rate is {faults.per_1000_days:.4g}.",
        action,
    )


def _time_between(analysis: Analysis) -> Statement | None:
    rate = analysis.incident_rate
    if rate is None or not rate.events or analysis.period is None:
        return None
    each, least, most = (1000 * DAY_S / r for r in (rate.per_1000_days, rate.high, rate.low))
    fleet = (analysis.period[1] - analysis.period[0]) / rate.events
    return Statement(
        "Between",
        f"The fleet has an incident every {span(fleet)}, and each {analysis.unit} every "
        f"{span(each)} ({span(least)} to {span(most)}).",
        "Use the fleet's figure to choose checkpoint intervals and the number of spares.",
    )


def _repairs(analysis: Analysis) -> Statement | None:
    if not analysis.timed_repairs:
        return None
    if (repairs := analysis.repairs) is None:
        return Statement(
            "Repair",
            f"There is not enough data yet for repair times: {analysis.timed_repairs} of the "
            f"{sufficiency.LEAST_REPAIRS} faults with a known end that they need.",
        )
    skewed = repairs.mean_s > 2 * repairs.median_s
    return Statement(
        "Repair",
        f"Half of the faults ended within {span(repairs.median_s)}, and 9 in 10 within "
        f"{span(repairs.p90_s)}. The mean is {span(repairs.mean_s)}, over "
        f"{counted(repairs.faults, 'fault')} with a known end.",
        "A few slow repairs cause most of the downtime. Speed those up first." if skewed else "",
    )


def _age(analysis: Analysis) -> Statement | None:
    bands = analysis.by_age
    if len(bands) < 2:
        return None
    worst = max(bands, key=lambda band: band.rate.low)
    best = min(bands, key=lambda band: band.rate.high)
    if worst.rate.low <= best.rate.high:
        return Statement("Age", "The failure rate does not clearly change with age.")
    young = worst.from_days < best.from_days
    return Statement(
        "Age",
        f"{'Young' if young else 'Old'} parts fail more often. Per 1,000 part-days: "
        f"{interval(worst.rate)} in {ages(worst)}, and {interval(best.rate)} in {ages(best)}.",
        ("Burn in for longer." if young else "Plan for replacements.")
        + " A batch can look bad only because of its age.",
    )


def _shared(analysis: Analysis) -> Statement | None:
    if not analysis.shared_events:
        return None
    largest = analysis.shared_events[0]
    nodes = hostlist.compress(largest.nodes)
    return Statement(
        "Shared",
        f"The most nodes to fail together was {len(largest.nodes)}, on "
        f"{minute(largest.started_at)} UTC ({largest.component}"
        f"{f': {nodes}' if len(nodes) <= 40 else ''}).",
        "Look for what they share: power, cooling, a switch or a job.",
    )
