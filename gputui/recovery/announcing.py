"""Says what a recovery or automation did. Recorders pass it on to their logs and webhooks."""

import time

from gputui.actions import audit
from gputui.core.model import Announcement
from gputui.store.store import Store


def announce(store: Store, node: str, action: str, text: str, *, attention: bool = False) -> None:
    """For an act that its own action has audited."""
    store.announcements.add(Announcement(time.time(), node, action, text, attention))


def record(store: Store, node: str, action: str, text: str, *, attention: bool = False) -> None:
    """Audits it too."""
    store.add_audit([audit.recorded(action, node, text)])
    announce(store, node, action, text, attention=attention)
