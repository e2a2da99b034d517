"""Reports of a run, and the calculations that they share with the screen. All of it is pure."""

from collections.abc import Callable

from gputui.burnin.reports import junit, markdown, page, spreadsheet
from gputui.burnin.reports.order import NO_ORDER, Order
from gputui.core.check_results import RunRecord
from gputui.core.errors import InputError, did_you_mean

_WRITERS: dict[str, Callable[[RunRecord, Order], str]] = {
    "md": markdown.render,
    "csv": spreadsheet.render,
    "junit": junit.render,
    "html": page.render,
}
FORMATS = tuple(_WRITERS)


def render(record: RunRecord, format: str, order: Order = NO_ORDER) -> str:
    if format not in _WRITERS:
        raise InputError(
            f"There is no report format {format!r}.{did_you_mean(format, FORMATS)} "
            f"The formats are {', '.join(FORMATS)}."
        )
    return _WRITERS[format](record, order)
