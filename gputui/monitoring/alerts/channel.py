"""One webhook, served by however many recorders share the database."""

import contextlib
import time
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec.structs import replace

from gputui.core.config import Webhook
from gputui.core.errors import GputuiError
from gputui.core.model import Ack, Severity
from gputui.monitoring.alerts import delivery_state, pagerduty, webhook_client
from gputui.monitoring.alerts.delivery_state import DeliveryState
from gputui.monitoring.alerts.model import Act, DeliveryFailure, Message
from gputui.monitoring.alerts.scanner import AlertSnapshot
from gputui.store.records import FaultKey
from gputui.store.store import Store

# Recorders agree through the database on who sends. If it is down this long, each sends anyway.
ALONE_AFTER_S = 60
_MOST_ACTS = 20
# With the pause after each round, this keeps to PagerDuty's 120 events a minute.
_MOST_EVENTS = 10


def decoded(stored: bytes | None) -> DeliveryState:
    try:
        return msgspec.json.decode(stored or b"{}", type=DeliveryState)
    except msgspec.DecodeError:  # starting afresh costs a repeated message at worst
        return DeliveryState()


class Channel:
    def __init__(
        self, webhook: Webhook, store: Store, fleet: str | None, began_at: float | None = None
    ) -> None:
        """A new webhook is sent the announcements from `began_at` on: by default, from now."""
        self._began_at = time.time() if began_at is None else began_at
        self._announced: int | None = None
        self.webhook = webhook
        self.state = DeliveryState()
        #: This process's posts.
        self.sent = self.failures = 0
        self._store = store
        self._acks: dict[FaultKey, Ack] = {}
        self._fleet = fleet
        self._revision = 0
        #: Since when `state` has held changes that could not be stored.
        self._unstored_since: float | None = None

    ledger = property(  # its released name
        lambda self: self.state, lambda self, value: setattr(self, "state", value)
    )

    def serve(self, view: AlertSnapshot) -> tuple[Message, DeliveryFailure | None] | None:
        """Blocks on the database and the network. Returns what it tried to send, if anything."""
        began = time.monotonic()
        least, repeats = Severity(self.webhook.severity), self.webhook.kind == "alertmanager"
        pages = self.webhook.kind == "pagerduty"
        message: Message | None = None
        with contextlib.suppress(GputuiError):  # then keep the last ones read
            self._acks = self._store.acks.active(view.now)

        def observe_and_claim(before: DeliveryState) -> DeliveryState:
            nonlocal message
            before, acts = self._pending_acts(before)
            seen = delivery_state.with_causes(before, view, acts)
            if pages:
                before, seen = pagerduty.storms_folded(before, seen, least, self._acks)
            after = delivery_state.observed(before, seen, least, self._acks, acts)
            since, message = self._unstored_since, None
            if since is None or view.now - since >= ALONE_AFTER_S:
                message = delivery_state.due(
                    after, view.now, repeats=repeats, acts=acts, acknowledges=pages
                )
            return after if message is None else delivery_state.claimed(after, view.now)

        def clock() -> float:
            return view.now + time.monotonic() - began

        self._update(observe_and_claim, view.now)
        if message is None:
            return None
        if pages:
            return self._post_events(message, clock)
        return message, self._post(message, clock)

    def _pending_acts(self, state: DeliveryState) -> tuple[DeliveryState, list[Act]]:
        announcements = self._store.announcements
        try:
            # An older recorder drops the field when it writes, so this one remembers it too.
            known = [each for each in (state.announced, self._announced) if each is not None]
            self._announced = max(known) if known else announcements.last_id_before(self._began_at)
            acts = announcements.after(self._announced, _MOST_ACTS)
        except GputuiError:
            return state, []
        return replace(state, announced=self._announced), [Act(*each) for each in acts.items()]

    def _post(
        self, message: Message, clock: Callable[[], float], *, keep_claim: bool = False
    ) -> DeliveryFailure | None:
        """Sends it, and stores the outcome."""
        failure = webhook_client.send(self.webhook, message, self._fleet, clock())
        now = clock()
        self.sent += failure is None
        self.failures += failure is not None

        if failure and not failure.final and self.webhook.kind == "pagerduty":
            message = message._replace(resolved=())  # never given up: the page would stay open

        def note(before: DeliveryState) -> DeliveryState:
            if failure is None:
                after = delivery_state.delivered(before, message, now)
            else:
                after = delivery_state.failed(before, message, failure, now)
            goes_on = keep_claim and (failure is None or failure.bad_message)
            return delivery_state.claimed(after, now) if goes_on else after

        self._update(note, now)
        return failure

    def _post_events(
        self, message: Message, clock: Callable[[], float]
    ) -> tuple[Message, DeliveryFailure | None] | None:
        """One round of PagerDuty's events. Each is stored as sent before the next is posted."""
        posted: list[Message] = []
        refusal = None
        for part in list(pagerduty.split(self.state, message)):
            if pagerduty.event(part, self._fleet) is None:
                self._update(
                    partial(delivery_state.past_acts, acts=part.acts, now=clock()), clock()
                )
                continue
            if len(posted) == _MOST_EVENTS:
                break
            posted.append(part)
            if failure := self._post(part, clock, keep_claim=True):
                if not failure.bad_message:
                    return part, failure
                refusal = failure
        now = clock()
        pause = {"quiet_until": now + delivery_state.BETWEEN_ACTS_S, "pausing": False}
        self._update(lambda before: replace(before, **pause), now)
        if not posted:
            return None
        return Message(*(sum(field, ()) for field in zip(*posted, strict=True))), refusal

    def _update(self, change: Callable[[DeliveryState], DeliveryState], now: float) -> None:
        """Applies `change` to the stored state, and retries if another recorder wrote first."""
        name = self.webhook.name
        try:
            while True:
                revision, stored = self._store.alerts.load(name)
                if revision != self._revision:
                    self._revision, self.state = revision, decoded(stored)
                after = change(self.state)
                if after == self.state and self._unstored_since is None:
                    return
                if self._store.alerts.swap(name, revision, msgspec.json.encode(after)):
                    self._revision, self.state, self._unstored_since = revision + 1, after, None
                    return
        except GputuiError:
            self._unstored_since = self._unstored_since or now
            self.state = change(self.state)
