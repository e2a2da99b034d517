"""An action's preview as a dialog, with a key for each of its options."""

from collections.abc import Sequence
from typing import TypeVar

from textual import events

from gputui.actions.action import Action, Option, Preview
from gputui.core.errors import GputuiError
from gputui.ui.widgets.dialogs import Dialog, Paragraph

T = TypeVar("T")


class PreviewDialog(Dialog[T]):
    """Its nodes are fixed when it opens."""

    def __init__(self, action: Action) -> None:
        super().__init__(action.question(action.nodes), action.verb)
        self.action = action
        self._reading: Paragraph | None = None

    @property
    def preview(self) -> Preview:
        return self.action.preview(Option.by_key)

    def answer(self) -> T:
        raise NotImplementedError

    def on_mount(self) -> None:
        self.run_worker(self._read())

    def paragraphs(self) -> Sequence[Paragraph]:
        blocks = [[self._reading] if self._reading else [], *self.preview.blocks]
        return [paragraph for block in blocks if block for paragraph in (("", ""), *block)]

    def keys(self) -> list[tuple[str, str]]:
        yes, no = super().keys()
        chosen = self.action.chosen
        options = [
            (each.key, each.label + ": on" * (each in chosen)) for each in self.preview.options
        ]
        return [yes, *options, no]

    def on_key(self, event: events.Key) -> None:
        for option in self.preview.options:
            if event.key == option.key:
                self.action.toggle(option)
                self.redraw()

    def action_confirm(self) -> None:
        if self.preview.is_refused:
            self.redraw("That is refused, for the reason above.")
        else:
            self.close(self.answer())

    async def _read(self) -> None:
        self._reading = ("Asking the scheduler…", "muted")
        try:
            await self.action.read()
            self._reading = None
        except GputuiError as error:
            self._reading = (str(error), "critical")
        self.redraw()


class ActionDialog(PreviewDialog[Action]):
    def answer(self) -> Action:
        return self.action

    def redraw(self, hint: str = "") -> None:
        self._heading = self.action.question(self.preview.changes or self.action.nodes)
        super().redraw(hint)
