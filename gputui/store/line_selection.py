"""Which of a period's kernel lines to show when there are too many. The rest are counted."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from msgspec.structs import astuple, replace

from gputui.core.model import KernelEvent
from gputui.node.kernel_messages import kind_of
from gputui.node.thinning import Kind, thin


def selected(events: Iterable[KernelEvent], most: int, *, prefer_first: bool) -> list[KernelEvent]:
    """Of events in order, each kind's newest, and then as many of its first or last as fit."""
    earlier: defaultdict[Kind, deque[KernelEvent]] = defaultdict(lambda: deque(maxlen=most))
    newest: dict[Kind, KernelEvent] = {}
    uncounted = Counter[Kind]()
    for event in events:
        kind = kind_of(*astuple(event.message))
        if kind in newest and not prefer_first:
            earlier[kind].append(newest[kind])
        elif kind in newest and len(earlier[kind]) < most:
            earlier[kind].appendleft(newest[kind])
        newest[kind] = event
        uncounted[kind] += 1 + event.omitted
    # `thin` prefers what comes last.
    pairs = [(kind, event) for kind, own in earlier.items() for event in own]
    kept = thin([*pairs, *newest.items()], lambda pair: pair[0], most)
    kept.sort(key=lambda pair: (pair[1].at, pair[1].sequence))
    for kind, event in kept:
        uncounted[kind] -= 1 + event.omitted
    shown = [
        replace(event, omitted=event.omitted + uncounted.pop(kind))
        if event is newest[kind]
        else event
        for kind, event in kept
    ]
    if shown:  # with more kinds than room, some have no line of their own
        shown[-1] = replace(shown[-1], omitted=shown[-1].omitted + uncounted.total())
    return shown
