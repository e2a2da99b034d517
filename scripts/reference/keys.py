"""Each screen's keys, from its bindings."""

import pkgutil
from collections.abc import Iterator

from textual.binding import Binding

from .markdown import table

#: A heading, and the class under `gputui.ui` whose keys it lists.
_SCREENS = {
    "Everywhere": "app:GputuiApp",
    "In a table": "widgets.table:Table",
    "On a node, in the fleet or on its own screen": "base_screen:ActingScreen",
    "Fleet": "fleet.screen:FleetScreen",
    "Node": "node.screen:NodeScreen",
    "Replay": "node.replay_screen:ReplayScreen",
    "Jobs": "jobs.screen:JobsScreen",
    "Burn-in": "burnin.screen:BurninScreen",
    "Run": "burnin.run_screen:RunScreen",
    "Recovery": "burnin.recovery_screen:RecoveryScreen",
    "History": "history.screen:HistoryScreen",
    "Incident": "history.details:IncidentScreen",
    "Timeline": "timeline.screen:TimelineScreen",
    "Tranche": "timeline.tranche_screen:TrancheScreen",
    "Capacity": "capacity.screen:CapacityScreen",
}
_KEY_NAMES = {"escape": "esc", "question_mark": "?", "slash": "/"}


def keys() -> Iterator[str]:
    for heading, name in _SCREENS.items():
        bindings = vars(pkgutil.resolve_name(f"gputui.ui.{name}"))["BINDINGS"]
        yield f"## {heading}"
        yield table(("Key", "Does"), ((_names(b), b.tooltip) for b in bindings if b.tooltip))


def _names(binding: Binding) -> str:
    names = [binding.key_display] if binding.key_display else binding.key.split(",")
    return " or ".join(f"`{_KEY_NAMES.get(name, name)}`" for name in names)
