"""Handover notes, and what happened since you last looked: a banner, and the full list."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen

from gputui.actions.site import operator_name
from gputui.core.errors import GputuiError
from gputui.core.text import DAY_S, clean, duration
from gputui.monitoring import since_last_look
from gputui.monitoring.since_last_look import RecentEvents
from gputui.ui.widgets.canvas import Canvas
from gputui.ui.widgets.lines import Line, wrapped

if TYPE_CHECKING:
    from gputui.monitoring.monitor import Monitor
    from gputui.store.last_seen import HandoverNote
    from gputui.store.store import Store

# With no recorder, what the nodes logged in a gap comes in only as they connect.
_CATCHING_UP_S = (2, 3, 5, 10, 20, 20)
_NOTE_EVERY_S = 60
_MOST_ROWS = 200
_NOTE_LINES = 3
_FIRST_USE_NOTES_S = 7 * DAY_S


class Since:
    def __init__(self, store: "Store | Callable[[], Store]") -> None:
        self._open_store = store if callable(store) else lambda: store
        self._operator = operator_name()
        self._read = False
        #: None on first use, and if nothing has happened.
        self.news: RecentEvents | None = None
        self.dismissed = False
        #: The handover notes of the last day, and older ones that are new to you. Oldest first.
        self.notes: list[HandoverNote] = []
        self._hidden_note: HandoverNote | None = None
        self._last_look_at = time.time() - _FIRST_USE_NOTES_S
        self._has_last_look = asyncio.Event()

    async def run(self, redraw: Callable[[], None]) -> None:
        """Until it is cancelled."""
        store, opened_at = self._open_store(), time.time()
        with contextlib.suppress(GputuiError):  # the monitor reports a failing database
            last = await asyncio.to_thread(store.last_seen.last, self._operator)
            self._read = last is None
            self._last_look_at = last.at if last else self._last_look_at
            self._has_last_look.set()
            for pause_s in _CATCHING_UP_S if last else ():
                assert last is not None
                found = await asyncio.to_thread(
                    since_last_look.gather, store, self._operator, last, opened_at
                )
                found = found._replace(notes=())  # they have a line of their own
                self.news, self._read = found if found.eventful else None, True
                redraw()
                await asyncio.sleep(pause_s)
        self._has_last_look.set()
        while True:
            await self.note_look()
            await asyncio.sleep(_NOTE_EVERY_S)

    async def follow_notes(self, monitor: "Monitor", on_new: Callable[[bool], None]) -> None:
        """Until it is cancelled. `on_new` is given whether the note came while the UI was open."""
        await self._has_last_look.wait()
        since, read_at = min(self._last_look_at, time.time() - DAY_S), None
        while True:
            if (revision := monitor.revision) != read_at:
                with contextlib.suppress(GputuiError):
                    notes = await asyncio.to_thread(self._open_store().last_seen.notes, since)
                    if notes != self.notes:
                        self.notes = notes
                        on_new(read_at is not None)
                    read_at = revision
            await monitor.next_tick()

    def dismiss(self) -> None:
        self.dismissed |= self.news is not None
        self._hidden_note = self.notes[-1] if self.notes else None

    def listing(self) -> RecentEvents | None:
        """The events with the notes, if there is any of either."""
        if self.news is None and not self.notes:
            return None
        news = self.news or RecentEvents(self._last_look_at, time.time(), [], [], [], [], [])
        return news._replace(notes=self.notes)

    async def note_look(self) -> None:
        """Records this visit, but only once the events are read, or they would never be shown."""
        if self._read:
            last_seen = self._open_store().last_seen
            with contextlib.suppress(GputuiError):
                await asyncio.to_thread(
                    lambda: last_seen.save(self._operator, last_seen.as_of(time.time()))
                )

    def banner(self, width: int, height: int) -> list[Line]:
        return self._note_banner(width) + self._news_banner(width)

    def _note_banner(self, width: int) -> list[Line]:
        if not self.notes or (note := self.notes[-1]) == self._hidden_note:
            return []
        age = time.time() - note.at
        when = f"{duration(age)} ago" if age >= 60 else "just now"
        text = clean(f"Note from {note.operator}, {when}: ") + clean(note.text)
        lines = wrapped(text, "text", width, (" ◆ ", "accent"))
        hint = "Press i for all of it, esc to hide."
        if len(lines) > _NOTE_LINES:
            return [*lines[: _NOTE_LINES - 1], [(f"   … {hint}", "muted")]]
        if len(self.notes) > 1:
            lines.append([("   Press i for earlier notes, esc to hide.", "muted")])
        return lines

    def _news_banner(self, width: int) -> list[Line]:
        if self.news is None or self.dismissed:
            return []
        title, summary = since_last_look.title(self.news), since_last_look.summary(self.news)
        text = f"{title}: {summary}. " + "Press i for the list, esc to hide.".replace(" ", "\u00a0")
        return wrapped(text, "accent", width, (" ◆ ", "accent"))[:3]


class SinceScreen(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,i,w", "dismiss")]

    def __init__(self, found: RecentEvents) -> None:
        super().__init__()
        self._news = found

    def compose(self) -> ComposeResult:
        with VerticalScroll(id="dialog") as dialog:
            only_notes = not self._news._replace(notes=()).eventful
            dialog.border_title = "Handover" if only_notes else since_last_look.title(self._news)
            dialog.border_subtitle = "↑↓ scroll · esc close"
            yield Canvas(self._draw, id="body")

    def _draw(self, width: int, height: int) -> list[Line]:
        lines: list[Line] = []
        for heading, rows in since_last_look.sections(self._news):
            lines += [[], [(heading, "text bold")]]
            if earlier := rows[:-_MOST_ROWS]:
                lines.append([(f"  {len(earlier):,} earlier: `gputui since TIME`", "muted")])
            for first, *rest in rows[-_MOST_ROWS:]:
                lead = (f"  {first}  " if rest else "  ", "muted")
                lines += wrapped("  ".join(rest) or first, "", width, lead)
        return lines[1:]
