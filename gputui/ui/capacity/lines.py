"""A calculator's sheet, drawn: its inputs, its tables, and its card among the six."""

from collections.abc import Sequence

from gputui.core.text import clean
from gputui.planner.capacity.inputs import Input
from gputui.planner.capacity.sheet import SIGNS, Mark, Sheet, Table, shown
from gputui.ui.widgets.lines import Line, clipped, fit, on_paper, padded, width_of, wrapped

LABEL, VALUE, UNIT, ORIGIN = 12, 8, 8, 8
INPUT_WIDTH = 1 + LABEL + VALUE + 1 + UNIT + ORIGIN
_LEAST_BAR, _MOST_BAR = 6, 36
_COLUMNS_KEPT = 3
_ORIGIN_INKS = {"measured": "ok", "given": "accent", "assumed": "muted"}
_ROW_INKS: dict[Mark, tuple[str, str]] = {
    "": ("", "load"),
    "chosen": ("text bold", "accent"),
    "trouble": ("warning", "warning"),
}


def headline(sheet: Sheet, width: int, ink: str = "text bold") -> list[Line]:
    lead = ("▲ ", "warning bold") if sheet.trouble else ("", "")
    return wrapped(clean(sheet.headline), ink, width, lead)


def input_row(each: Input, width: int, *, chosen: bool, typed: str | None) -> Line:
    """With where its value comes from, if there is room."""
    field, (_, origin, source) = each
    pool = field.key.rpartition(".")[0]
    label = f"{_short(pool)} {field.label}".lstrip()
    value = shown(each) if typed is None else f"{typed[1 - VALUE :]}_"
    room = min(max(LABEL, len(label)), LABEL + VALUE - len(value))
    value = value.rjust(LABEL + VALUE - room)
    line: Line = [
        ("❯" if chosen else " ", "accent"),
        (fit(label, room), "" if chosen else "muted"),
        (value, "text bold" if typed is None else "accent bold reverse"),
        (f" {field.unit:{UNIT}}", "muted"),
        (f"{origin:{ORIGIN}}", _ORIGIN_INKS[origin]),
    ]
    line = padded(line + [(f"  {clean(source)}", "muted")] * (width > INPUT_WIDTH + 12), width)
    return on_paper(line, "cursor") if chosen else line


def table(each: Table, width: int) -> list[Line]:
    cells = [[clean(cell) for cell in row] for row in each.aligned()]
    kept = len(cells[0])
    while kept > _COLUMNS_KEPT and 2 + len("  ".join(cells[0][:kept])) > width:
        kept -= 1
    heading, *texts = ("  ".join(row[:kept]) for row in cells)
    room = min(_MOST_BAR, width - 4 - len(heading))
    title: Line = [(each.title, "accent bold"), (" ", "")]
    lines: list[Line] = [[*title, ("─" * (width - width_of(title)), "faint")]]
    note = wrapped(clean(each.note), "" if each.note_leads else "muted", width, ("  ", "")) * bool(
        each.note
    )
    lines += [*note * each.note_leads, [(f"  {heading}", "muted")]]
    for row, text in zip(each.rows, texts, strict=True):
        ink, bar_ink = _ROW_INKS[row.mark]
        bar = _bar(row.bar, room, bar_ink) if row.bar is not None and room >= _LEAST_BAR else []
        lines.append(clipped([(f"{SIGNS[row.mark]} ", bar_ink), (text, ink), *bar], width))
    return lines + note * (not each.note_leads)


def side_by_side(columns: Sequence[Sequence[Line]], width: int) -> list[Line]:
    return [
        [span for column in columns for span in padded(column[y] if y < len(column) else [], width)]
        for y in range(max(map(len, columns)))
    ]


def _short(pool: str) -> str:
    """H100, of NVIDIA H100 80GB HBM3, and MI300X, of AMD Instinct MI300X."""
    words = clean(pool).replace("-", " ").split() or [""]
    return next((word for word in words if any(map(str.isdigit, word))), words[-1])[:6]


def _bar(share: float, room: int, ink: str) -> Line:
    cells = max(share > 0, round(share * room))
    return [("  " + "■" * cells, ink), ("·" * (room - cells), "faint")]
