"""Which alerts one webhook has received, and which are pending.

The functions are pure, so every recorder takes the same steps. `ledger` is the state before a step.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from gputui.core.model import Ack, Severity
from gputui.core.text import DAY_S
from gputui.diagnosis.rules.reachability import STALE
from gputui.monitoring.alerts.model import (
    UNREACHABLE,
    Act,
    Alert,
    DeliveryFailure,
    Message,
    ObservedAlert,
)
from gputui.monitoring.alerts.scanner import AlertSnapshot
from gputui.monitoring.finding_changes import has_worsened
from gputui.store.records import FaultKey

# A finding that comes back sooner than this keeps its alert.
RECOVERED_AFTER_S = 120
_CONFIRM_EVERY_S = 20
# Its node has left the fleet, and nobody will see it end.
_FORGOTTEN_AFTER_S = 3 * DAY_S
# Changes wait for a quiet spell, so that a storm is one message, but only for so long.
_LULL_S, _GATHER_AT_MOST_S = 5, 30
_BETWEEN_MESSAGES_S = 30
BETWEEN_ACTS_S = 5
# By then every recorder's scan has the fault that an act is about.
_ACT_WAITS_S = 2
# They begin a story, so even a finding that is a lack of data is sent with them at once.
_FIRST_ACTS = ("drain", "dry-run")
# After these a recovery goes on, and its node's alerts stay open: for so long, if it says no more.
_MIDDLE_ACTS, _RECOVERING_AT_MOST_S = ("requeue", "jobs", "reset", "reboot", "check"), 3600
REPEAT_EVERY_S = 60
# Longer than a post may take. After it, the recorder that claimed the message is taken for dead.
CLAIM_S = 60
MAX_TRIES = 10
_FIRST_RETRY_S, _LONGEST_RETRY_S, _LONGEST_RETRY_AFTER_S = 5, 300, 3600


class AlertDelivery(Struct, frozen=True):
    """It is stored as JSON, so its fields keep their released names."""

    alert: Alert
    seen_at: float
    #: Since when a message about it has been pending. None once that arrived or was given up.
    news_at: float | None
    #: The severity that the webhook last received for it.
    told: Severity | None = None
    silenced: bool = False
    ended_at: float | None = None
    #: The webhook has received its acknowledgement.
    acknowledged: bool = False

    @property
    def is_pending(self) -> bool:
        if self.ended_at is not None:
            return True
        return not self.silenced and self.told is not self.alert.finding.severity

    untold = is_pending  # its released name


class DeliveryState(Struct, frozen=True):
    entries: dict[str, AlertDelivery] = {}
    #: Nobody sends before this: it is a claim, a back-off, or the pause between messages.
    quiet_until: float = 0.0
    sent_at: float | None = None
    #: Of the message that is being tried.
    failed_tries: int = 0
    #: Why the last try failed; empty if it did not.
    error: str = ""
    #: The id of the last announcement that it has received. None until a recorder first serves it.
    announced: int | None = None
    #: `quiet_until` is only the pause between messages, which announcements may cut short.
    pausing: bool = False
    #: The nodes in the middle of a recovery, and when each one's last act was sent.
    recovering: dict[str, float] = {}


def with_causes(state: DeliveryState, view: AlertSnapshot, acts: Sequence[Act]) -> AlertSnapshot:
    """Raises the findings that led to these acts, even those that have ended or would wait."""
    if not acts:
        return view
    nodes = {act.node for _, act in acts}
    beginning = {act.node for _, act in acts if act.action in _FIRST_ACTS}
    alerts = {**view.recent, **{key: each.alert for key, each in view.sightings.items()}}
    causes = {
        key: ObservedAlert(alert, True)
        for key, alert in alerts.items()
        if alert.node and key not in state.entries
        if alert.node in (nodes if alert.finding.is_fault else beginning)
    }
    return view._replace(sightings={**view.sightings, **causes})


def observed(
    ledger: DeliveryState,
    view: AlertSnapshot,
    least: Severity,
    acks: Mapping[FaultKey, Ack],
    acts: Sequence[Act] = (),
) -> DeliveryState:
    """`acts` are those that the webhook has yet to receive."""
    now, entries = view.now, {}
    recovering = {n: at for n, at in ledger.recovering.items() if now - at < _RECOVERING_AT_MOST_S}
    unfinished = {*recovering, *(act.node for _, act in acts if act.node)}
    for key, entry in ledger.entries.items():
        if key in view.sightings:
            continue
        if after := entry if entry.alert.node in unfinished else _unseen(entry, view):
            entries[key] = after
    for key, (alert, raises) in view.sightings.items():
        silenced = is_silenced(alert, acks, now)
        if key in ledger.entries:
            entries[key] = _seen(ledger.entries[key], alert, silenced, now)
        elif raises and alert.finding.severity.rank <= least.rank:
            entries[key] = AlertDelivery(alert, now, now, silenced=silenced)
    # A clock that was set back must not hold messages up for as long.
    quiet_until = min(ledger.quiet_until, now + _LONGEST_RETRY_AFTER_S)
    return replace(ledger, entries=entries, quiet_until=quiet_until, recovering=recovering)


def is_silenced(alert: Alert, acks: Mapping[FaultKey, Ack], now: float) -> bool:
    part, rule = alert.finding.key
    rules = (rule, STALE.id) if rule == UNREACHABLE else (rule,)
    found = (acks.get(FaultKey(alert.node, part, each)) for each in rules)
    return any(ack and ack.covers(alert.finding.severity, now) for ack in found)


def _seen(entry: AlertDelivery, alert: Alert, silenced: bool, now: float) -> AlertDelivery:
    was, finding = entry.alert.finding, alert.finding
    worse = has_worsened(was, finding)
    changed = worse or entry.ended_at is not None or entry.silenced != silenced
    # At fixed clock times, so that one write confirms them all.
    if not changed and now // _CONFIRM_EVERY_S == entry.seen_at // _CONFIRM_EVERY_S:
        return entry
    # Receivers identify an alert by these, so they stay the same while its wording changes.
    severity = finding.severity if worse else was.severity
    finding = finding.but(since=was.since, component=was.component, severity=severity)
    news_at = now if changed else entry.news_at
    alert, acknowledged = replace(alert, finding=finding), entry.acknowledged and silenced
    return AlertDelivery(alert, now, news_at, entry.told, silenced, acknowledged=acknowledged)


def _unseen(entry: AlertDelivery, view: AlertSnapshot) -> AlertDelivery | None:
    unseen_s = view.now - entry.seen_at
    if entry.ended_at is not None:
        return entry
    if min(unseen_s, view.watched_s(entry.alert)) < RECOVERED_AFTER_S:
        return entry if unseen_s < _FORGOTTEN_AFTER_S else None
    if entry.silenced and entry.told is None:
        return None
    return replace(entry, ended_at=view.now, news_at=view.now)


def due(
    ledger: DeliveryState,
    now: float,
    *,
    repeats: bool,
    acts: Sequence[Act] = (),
    acknowledges: bool = False,
) -> Message | None:
    """With `repeats`, for a receiver that drops alerts unless they are sent again."""
    acts = tuple(takewhile(lambda act: abs(now - act.announcement.at) >= _ACT_WAITS_S, acts))
    has_paused = ledger.pausing and abs(now - (ledger.sent_at or 0)) >= BETWEEN_ACTS_S
    if now < ledger.quiet_until and not (acts and has_paused):
        return None
    entries = ledger.entries.values()
    pending = [entry for entry in entries if entry.is_pending]
    repeated = [_as_reported(e, e.told) for e in entries if repeats and e.told and not e.is_pending]
    waits_s = [abs(now - entry.news_at) for entry in pending if entry.news_at is not None]
    gathered = bool(waits_s) and (min(waits_s) >= _LULL_S or max(waits_s) >= _GATHER_AT_MOST_S)
    # New changes wait for a quiet spell. Repeats and retries do not.
    stale = repeats and (repeated or len(pending) > len(waits_s))
    must_repeat = stale and abs(now - (ledger.sent_at or 0)) >= REPEAT_EVERY_S
    acknowledged = tuple(
        _as_reported(e, e.told)
        for e in entries
        if acknowledges and e.told and e.silenced and not e.acknowledged and e.ended_at is None
    )
    if not (gathered or must_repeat or acts or acknowledged):
        return None
    # A fault that ended unsent is sent as firing before its node's acts, and recovers afterwards.
    nodes = {act.node for _, act in acts if act.node}
    ended = {
        e.alert.key: e.ended_at
        for e in pending
        if e.ended_at is not None and (e.told or e.alert.node not in nodes)
    }
    return Message(
        firing=tuple(e.alert for e in pending if e.alert.key not in ended),
        resolved=tuple((e.alert, ended[e.alert.key]) for e in pending if e.alert.key in ended),
        acts=acts,
        acknowledged=acknowledged,
        standing=tuple(repeated),
        superseded=tuple(
            _as_reported(e, e.told)
            for e in pending
            if e.told and e.told is not e.alert.finding.severity
        ),
    )


def _as_reported(entry: AlertDelivery, severity: Severity) -> Alert:
    return replace(entry.alert, finding=entry.alert.finding.but(severity=severity))


def claimed(ledger: DeliveryState, now: float) -> DeliveryState:
    return replace(ledger, quiet_until=now + CLAIM_S, pausing=False)


def delivered(ledger: DeliveryState, message: Message, now: float) -> DeliveryState:
    """Other recorders may have changed the entries while the message was on its way."""
    entries = dict(ledger.entries)
    for alert in message.superseded:
        if entry := entries.get(alert.key):
            entries[alert.key] = replace(entry, told=None)
    for alert in message.acknowledged:
        if entry := entries.get(alert.key):
            entries[alert.key] = replace(entry, acknowledged=True)
    for alert in message.firing:
        if entry := entries.get(alert.key):
            entry = replace(entry, told=alert.finding.severity, acknowledged=False)
            entries[alert.key] = entry if entry.is_pending else replace(entry, news_at=None)
    for alert, _ in message.resolved:
        if (entry := entries.pop(alert.key, None)) and entry.ended_at is None:
            entries[alert.key] = replace(entry, told=None, news_at=now)
    pause_s = _BETWEEN_MESSAGES_S if message.firing or message.resolved else 0
    return replace(
        past_acts(ledger, message.acts, now),
        entries=entries,
        quiet_until=now + max(pause_s, BETWEEN_ACTS_S * bool(message.acts)),
        sent_at=now,
        failed_tries=0,
        error="",
        pausing=True,
    )


def past_acts(state: DeliveryState, acts: Sequence[Act], now: float) -> DeliveryState:
    """These acts are no longer pending."""
    announced, recovering = state.announced, dict(state.recovering)
    for number, act in acts:
        announced = max(announced or 0, number)
        if act.node and act.action in _MIDDLE_ACTS and not act.needs_attention:
            recovering[act.node] = now
        else:
            recovering.pop(act.node, None)
    return replace(state, announced=announced, recovering=recovering)


def failed(
    ledger: DeliveryState, message: Message, failure: DeliveryFailure, now: float
) -> DeliveryState:
    tries, entries = ledger.failed_tries + 1, dict(ledger.entries)
    wait_s: float = min(_FIRST_RETRY_S * 2 ** (tries - 1), _LONGEST_RETRY_S)
    if failure.final or tries >= MAX_TRIES:
        tries, wait_s = 0, _LONGEST_RETRY_S
        # What still fires stays pending. After an outage it is tried again, since a receiver that
        # is back must get it. After a refusal it is sent with the next message.
        for alert in message.firing if failure.final else ():
            if entry := entries.get(alert.key):
                entries[alert.key] = replace(entry, news_at=entry.ended_at)
        for alert, _ in message.resolved:
            if (entry := entries.get(alert.key)) and entry.ended_at is not None:
                del entries[alert.key]
        for alert in message.acknowledged if failure.final else ():
            if entry := entries.get(alert.key):
                entries[alert.key] = replace(entry, acknowledged=True)
        # Announcements wait for as long as it takes, unless they are what was refused.
        ledger = past_acts(ledger, message.acts if failure.bad_message else (), now)
    wait_s = max(wait_s, min(failure.retry_after_s, _LONGEST_RETRY_AFTER_S))
    return replace(
        ledger,
        entries=entries,
        quiet_until=now + wait_s,
        failed_tries=tries,
        error=failure.cause,
        pausing=False,
    )


# Released names.
Ledger = DeliveryState
Entry = AlertDelivery
