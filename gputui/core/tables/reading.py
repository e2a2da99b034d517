"""How a file was read: the columns that were used, and all that was left out."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gputui.core.text import clean, counted

_NAMED = 8
_MOST_ROWS_IN_JSON = 1000


class LeftOut(NamedTuple):
    """Rows that were left out for one reason."""

    reason: str
    rows: list[int]
    #: What the first few of them say.
    texts: list[str]

    def sentence(self) -> str:
        quoted = [f"{row} ({text!r})" for row, text in zip(self.rows, self.texts, strict=False)]
        rows = some([*quoted, *map(str, self.rows[len(quoted) :])])
        return f"Left out {counted(len(self.rows), 'row')} ({self.reason}): {rows}."


@dataclass
class Reading:
    #: The header that each column was read from.
    columns: dict[str, str] = field(default_factory=dict)
    columns_left_out: list[str] = field(default_factory=list)
    rows_left_out: list[LeftOut] = field(default_factory=list)
    #: All that was left out or assumed, in sentences.
    notes: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        used = ", ".join(f"{clean(h, 80)!r} as {name}" for name, h in self.columns.items())
        return [f"Read {used}."] * bool(used) + self.notes

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {
            "rows_left_out": [
                {"reason": reason, "count": len(rows), "rows": rows[:_MOST_ROWS_IN_JSON]}
                for reason, rows, _ in self.rows_left_out
            ]
        }


def some(names: Iterable[str], most: int = _NAMED) -> str:
    listed = list(names)
    more = f" and {len(listed) - most:,} more" if listed[most:] else ""
    return ", ".join(listed[:most]) + more
