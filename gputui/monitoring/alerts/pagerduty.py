"""PagerDuty's Events API v2, which takes one event a post, and pages for each."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gputui.core import hostlist
from gputui.core.model import Ack, Severity
from gputui.core.text import counted, timestamp
from gputui.monitoring.alerts import delivery_state
from gputui.monitoring.alerts.delivery_state import DeliveryState
from gputui.monitoring.alerts.model import Alert, Message, ObservedAlert
from gputui.monitoring.alerts.payloads import inert, jobs_hit
from gputui.monitoring.alerts.scanner import AlertSnapshot
from gputui.store.records import FaultKey

ADDRESS = "https://events.pagerduty.com/v2/enqueue"
#: More alerts of one rule than this, begun in the same hour, are one page.
MOST_ALIKE = 10
_HOUR_S = 3600


def storms_folded(
    state: DeliveryState, view: AlertSnapshot, least: Severity, acks: Mapping[FaultKey, Ack]
) -> tuple[DeliveryState, AlertSnapshot]:
    """One alert stands for a storm's alerts, but for those that were sent before it grew."""
    alike = defaultdict(list)
    for alert, raises in view.sightings.values():
        wanted = raises and alert.finding.severity.rank <= least.rank
        if wanted and not delivery_state.is_silenced(alert, acks, view.now):
            alike[alert.finding.rule, int(alert.finding.since // _HOUR_S)].append(alert)
    entries, sightings = dict(state.entries), dict(view.sightings)
    for (rule, hour), alerts in alike.items():
        if len(alerts) <= MOST_ALIKE:
            continue
        for alert in alerts:
            if alert.key not in entries or entries[alert.key].told is None:
                entries.pop(alert.key, None)
                del sightings[alert.key]
        worst = min(alerts, key=lambda alert: (alert.finding.severity.rank, alert.key))
        nodes = hostlist.compress({alert.node for alert in alerts if alert.node})
        finding = worst.finding.but(
            summary=f"{counted(len(alerts), f'{rule} finding')} on {nodes[:300]}, such as "
            f"{worst.node}: {worst.finding.summary}"
        )
        storm = Alert(finding, storm=f"{rule} {hour}")
        sightings[storm.key] = ObservedAlert(storm, True)
    return replace(state, entries=entries), view._replace(sightings=sightings)


def split(state: DeliveryState, message: Message) -> Iterator[Message]:
    """One message for each event, in the order of posting. A routine act needs no post."""
    entries = state.entries
    # An open alert keeps its severity, so one that has worsened is resolved and triggered anew.
    worsened = {alert.key: alert for alert in message.superseded}
    unsent = [alert for alert, _ in message.resolved if entries[alert.key].told is None]
    # Those that were refused go last, so that they cannot hold the others up.
    for alert in sorted(
        (*message.firing, *unsent),
        key=lambda a: (entries[a.key].news_at is None, a.finding.severity.rank),
    ):
        if alert.key in worsened:
            yield Message(superseded=(worsened[alert.key],))
        yield Message(firing=(alert,))
    yield from (Message(acts=(act,)) for act in message.acts)
    yield from (Message(acknowledged=(alert,)) for alert in message.acknowledged)
    for alert, ended_at in message.resolved:
        yield Message(resolved=((worsened.get(alert.key, alert), ended_at),))


def event(message: Message, fleet: str | None) -> dict[str, object] | None:
    """For one of `split`'s messages, without the routing key."""
    title = f"gputui {fleet}" if fleet else "gputui"
    for number, act in message.acts:
        if not act.needs_attention:
            return None
        payload = {
            "summary": inert(f"{title}: {act.node or 'fleet'}: {act.text}")[:1000],
            "source": inert(act.node or title),
            "severity": "error",
            "class": inert(act.action),
            "timestamp": timestamp(act.at),
        }
        return _event("trigger", f"{fleet} act {number} {act.at}") | {"payload": payload}
    for alert in message.firing:
        finding = alert.finding
        fields = {
            "summary": f"{title}: {alert.node or 'fleet'}: {finding.summary}",
            "source": alert.node or title,
            "severity": finding.severity,
            "class": finding.rule,
            "component": finding.component,
            "group": alert.rack,
            "timestamp": timestamp(finding.since),
        }
        details = {
            "evidence": "; ".join(finding.evidence),
            "action": finding.action,
            "remedy": finding.remedy,
            "jobs": jobs_hit([alert]),
        }
        return _event("trigger", _identity(alert, fleet)) | {
            "payload": _inert(fields) | {"custom_details": _inert(details)}
        }
    for alert in message.acknowledged:
        return _event("acknowledge", _identity(alert, fleet))
    [alert] = (*message.superseded, *(alert for alert, _ in message.resolved))
    return _event("resolve", _identity(alert, fleet))


def _identity(alert: Alert, fleet: str | None) -> str:
    return f"{fleet} {alert.key} {alert.finding.since} {alert.finding.severity}"


def _event(action: str, identity: str) -> dict[str, object]:
    digest = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:32]
    return {"event_action": action, "dedup_key": f"gputui-{digest}"}


def _inert(fields: Mapping[str, str | None]) -> dict[str, object]:
    """Each fits the 1,024 characters that a summary may have."""
    return {name: inert(text)[:1000] for name, text in fields.items() if text}
