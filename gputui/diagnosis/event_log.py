"""A node's recent kernel events: each once, and no kind able to crowd out another."""

from collections.abc import Iterator

from gputui.diagnosis.kernel_lines import slot_of
from gputui.model import ECHO_WITHIN_S, KernelEvent

_EVENTS_PER_KIND = 20
_MAX_KINDS = 200


class EventLog:
    def __init__(self) -> None:
        self._kinds: dict[object, list[KernelEvent]] = {}

    def __iter__(self) -> Iterator[KernelEvent]:
        events = (event for kind in self._kinds.values() for event in kind)
        return iter(sorted(events, key=lambda event: (event.at, event.sequence)))

    def add(self, event: KernelEvent) -> bool:
        """False for one that is here already, heard again after a reconnect or in another way."""
        message = event.message
        key = message.kind, message.code, slot_of(message.pci)
        alike = self._kinds.pop(key, [])
        is_new = not any(_same(event, other) for other in alike)
        if is_new:
            alike = sorted([*alike, event], key=lambda other: other.at)[-_EVENTS_PER_KIND:]
        self._kinds[key] = alike
        if len(self._kinds) > _MAX_KINDS:
            del self._kinds[next(iter(self._kinds))]
        return is_new


def _same(one: KernelEvent, other: KernelEvent) -> bool:
    if one.source == other.source:
        return one.sequence == other.sequence
    return abs(one.at - other.at) <= ECHO_WITHIN_S
