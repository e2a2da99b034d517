"""A run's nodes against its steps, worst first. It draws only the rows in view."""

from collections.abc import Sequence
from dataclasses import dataclass

from gputui.core.check_results import CheckVerdict, StepProgress
from gputui.core.text import clean
from gputui.ui.burnin import run_lines
from gputui.ui.burnin.run_loader import Digest
from gputui.ui.widgets.lines import Line, Span, Viewport, clipped, fit, on_paper

_MAX_NAME = 20
_MIN_CELL = 4
_ROOM_FOR_WHY = 16


@dataclass
class GridCursor:
    #: None stays on the top row. Once moved, the cursor follows its node.
    node: str | None = None
    #: None stays on what matters most: the node's worst step, or the one under way.
    step: int | None = None

    def row(self, digest: Digest) -> int:
        return digest.nodes.index(self.node) if self.node else 0

    def column(self, digest: Digest) -> int:
        if self.step is not None:
            return self.step
        steps = digest.run.steps
        worst = digest.worst.get(digest.nodes[self.row(digest)])
        if worst and worst.verdict is not CheckVerdict.PASS:
            return [step.name for step in steps].index(worst.step)
        return next((n for n, step in enumerate(steps) if step.ended_at is None), 0)

    def cell(self, digest: Digest) -> tuple[str, StepProgress]:
        return digest.nodes[self.row(digest)], digest.run.steps[self.column(digest)]

    def move(self, digest: Digest, across: int, down: int) -> None:
        if across:
            self.step = max(0, min(self.column(digest) + across, len(digest.run.steps) - 1))
        self.node = digest.nodes[max(0, min(self.row(digest) + down, len(digest.nodes) - 1))]


class RunGrid:
    def __init__(self) -> None:
        self._rows = Viewport()
        self._columns = Viewport()

    def draw(
        self, digest: Digest, cursor: GridCursor | None, width: int, height: int
    ) -> list[Line]:
        steps = digest.run.steps
        row, column = (cursor.row(digest), cursor.column(digest)) if cursor else (-1, -1)
        name_width = min(_MAX_NAME, max(len("NODE"), *map(len, digest.nodes)))
        room = width - name_width - 7
        widths = _cell_widths(steps, room)
        shown = self._columns.around(column, len(steps), max(1, room // min(widths)))
        cells = [(steps[n], widths[n], n == column) for n in shown]
        why_width = room - sum(widths[n] for n in shown)
        lines = _heading(cells, name_width, why_width)
        rows = self._rows.around(row, len(digest.nodes), max(1, height - len(lines)))
        for y in rows:
            node, here = digest.nodes[y], y == row
            mark, ink = _node_sign(digest, node)
            line: Line = [("❯ " if here else "  ", "accent"), (f"{mark} ", ink)]
            line.append((fit(node, name_width) + " ", "text bold" if here else ""))
            for step, cell_width, chosen in cells:
                line += _cell(digest, node, step, cell_width, here and chosen)
            line.append((" " + fit(_why(digest, node, why_width), why_width), ink))
            line = on_paper(line, "cursor") if here else line
            lines.append([*line, self._rows.thumb(y)])
        return [clipped(line, width) for line in lines]


def _cell_widths(steps: Sequence[StepProgress], room: int) -> list[int]:
    whole = [max(_MIN_CELL, len(step.name) + 2) for step in steps]
    if sum(whole) <= room:
        return whole
    # Names then take two rows by turns, and so each may be as wide as two cells.
    staggered = max(whole) // 2 + 1
    return [max(_MIN_CELL, min(staggered, room // (len(steps) + 1)))] * len(steps)


def _heading(
    cells: Sequence[tuple[StepProgress, int, bool]], name_width: int, why_width: int
) -> list[Line]:
    depth = 1 if all(len(step.name) < width for step, width, _ in cells) else 2
    lines: list[Line] = []
    for y in range(depth):
        line: Line = [("    " + fit("NODE" * (y == depth - 1), name_width + 2), "muted")]
        line.append((" " * cells[0][1] * y, ""))
        for step, width, chosen in cells[y::depth]:
            ink = "accent bold" if chosen else "muted"
            line.append((fit(clean(step.name), width * depth - 1) + " ", ink))
        lines.append(line)
    if depth == 1 and why_width >= _ROOM_FOR_WHY:
        lines[0].append(("WHY", "muted"))
    return lines


def _node_sign(digest: Digest, node: str) -> Span:
    worst = digest.worst.get(node)
    if digest.run.active and (worst is None or worst.verdict is CheckVerdict.PASS):
        return " ", ""
    return run_lines.sign(digest.verdicts[node])


def _cell(digest: Digest, node: str, step: StepProgress, width: int, chosen: bool) -> Line:
    if result := digest.results.get((node, step.name)):
        mark, ink = run_lines.result_sign(result)
    else:
        mark, ink = run_lines.RUNNING if run_lines.under_way(digest.run, step) else ("·", "muted")
    before, after = "[]" if chosen else "  "
    return [(before, "accent bold"), (mark, ink), (after.ljust(width - 2), "accent bold")]


def _why(digest: Digest, node: str, width: int) -> str:
    worst = digest.worst.get(node)
    if worst is None or worst.verdict is CheckVerdict.PASS or width < _ROOM_FOR_WHY:
        return ""
    return clean(worst.summary)
