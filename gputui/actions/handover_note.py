"""A note for the next shift. It is an entry in the audit log, so it has an author and a time."""

from gputui.actions import audit
from gputui.actions.site import Site
from gputui.core.errors import InputError
from gputui.core.text import clean
from gputui.store.last_seen import NOTE_ACTION
from gputui.store.records import FLEET

MAX_NOTE = 1000


def checked_note(text: str) -> str:
    """The note on one line."""
    note = " ".join(clean(text, len(text)).split())
    if not note:
        raise InputError("The note is empty. Write what the next shift must know, or leave it out.")
    if len(note) > MAX_NOTE:
        raise InputError(f"The note has {len(note):,} characters. Cut it to {MAX_NOTE:,}.")
    return note


def leave_note(site: Site, text: str) -> None:
    site.refuse_if_read_only()
    site.store.add_audit([audit.recorded(NOTE_ACTION, FLEET, checked_note(text))])
