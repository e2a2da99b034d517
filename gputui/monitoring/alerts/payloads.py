"""A message in each receiver's own form."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from gputui.core import hostlist
from gputui.core.model import Severity
from gputui.core.text import clean, counted, timestamp
from gputui.monitoring.alerts.model import Act, Alert, Message

# Alertmanager ends an alert that it has not heard of again by then: time for several retries.
_ALERTMANAGER_KEEPS_S = 15 * 60
# An act has no end. This outlasts the 5 minutes that Alertmanager may wait to notify a group.
_ACT_LASTS_S = 10 * 60
_MOST_PARAGRAPHS = 8
_MOST_ALIKE = 3
_MOST_JOBS = 2
# Chat programs make pings and links of these. What replaces them reads the same.
_INERT = {"<": "‹", ">": "›", "@": "＠", "://": ":\u200b//", "](": "] ("}


def inert(text: str, limit: int = 1000) -> str:
    text = clean(text, limit)
    for live, harmless in _INERT.items():
        text = text.replace(live, harmless)
    return text


def prose(message: Message, fleet: str | None) -> str:
    """Its length is bounded, however large the storm."""
    severities = Counter(alert.finding.severity for alert in message.firing)
    counts = [f"{severities[s]:,} {s}" for s in Severity if severities[s]]
    counts += [counted(len(message.acts), "act")] * bool(message.acts)
    counts += [f"{len(message.resolved):,} recovered"] * bool(message.resolved)
    firing = list(_paragraphs(message.firing, firing=True))
    paragraphs = [*firing, *_paragraphs((alert for alert, _ in message.resolved), firing=False)]
    if more := len(paragraphs[_MOST_PARAGRAPHS:]):
        paragraphs[_MOST_PARAGRAPHS:] = [f"… and {more:,} more. Run gputui to see them all."]
    paragraphs[len(firing) : len(firing)] = [
        f"{'ATTENTION' if act.needs_attention else 'ACT'} "
        + inert(f"{act.node or 'fleet'}: {act.text}", 400)
        for _, act in message.acts
    ]
    title = f"gputui {inert(fleet, 80)}" if fleet else "gputui"
    return "\n".join([f"{title}: {', '.join(counts)}", *paragraphs])


def _paragraphs(alerts: Iterable[Alert], *, firing: bool) -> Iterable[str]:
    alike = defaultdict(list)
    for alert in sorted(alerts, key=lambda alert: (alert.finding.severity.rank, alert.key)):
        alike[alert.finding.severity, alert.finding.rule].append(alert)
    for (severity, rule), group in alike.items():
        state = severity.upper() if firing else "RECOVERED"
        for alert in group if len(group) <= _MOST_ALIKE else group[:1]:
            what = f"{alert.node or 'fleet'}: {alert.finding.summary}"
            if len(group) > _MOST_ALIKE:
                nodes = hostlist.compress({each.node for each in group if each.node})
                where = f" on {nodes[:100]}{'…' * (len(nodes) > 100)}" if nodes else ""
                what = f"{counted(len(group), f'{rule} finding')}{where}, such as {what}"
            hit = jobs_hit(group if len(group) > _MOST_ALIKE else [alert]) if firing else ""
            jobs = hit and f". It hits {inert(hit, 200)}."
            advice = f"\n    {inert(alert.finding.action, 200)}" if firing else ""
            yield f"{state} {inert(what, 280)}{jobs}{advice}"


def jobs_hit(alerts: Iterable[Alert]) -> str:
    jobs = sorted({job for alert in alerts for job in alert.jobs}, key=lambda j: (-j.gpus, j.id))
    named = [
        f"job {f'{job.id} {job.name[:40]}'.strip()} of {job.user}, {counted(job.gpus, 'GPU')}"
        for job in jobs[:_MOST_JOBS]
    ]
    return "; ".join(named) + f"; and {len(jobs) - _MOST_JOBS} more" * (len(jobs) > _MOST_JOBS)


def slack(message: Message, fleet: str | None, now: float) -> object:
    return {
        "text": prose(message, fleet).replace("&", "&amp;"),
        "mrkdwn": False,
        "link_names": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }


def alertmanager(message: Message, fleet: str | None, now: float) -> object:
    """Its templates pass labels and annotations on to chat unescaped, so all are inert."""

    def posted(alert: Alert, ends_at: float) -> object:
        finding = alert.finding
        labels = {
            "alertname": finding.rule,
            "source": "gputui",
            "severity": finding.severity,
            "component": finding.component,
            "fleet": fleet,
            "node": alert.node,
            "rack": alert.rack,
            "part": finding.part,
        }
        notes = {
            "summary": finding.summary,
            "description": "; ".join(finding.evidence),
            "action": finding.action,
            "remedy": finding.remedy,
            "jobs": jobs_hit([alert]),
        }
        return {
            "labels": {name: inert(text) for name, text in labels.items() if text},
            "annotations": {name: inert(text) for name, text in notes.items() if text},
            "startsAt": timestamp(min(finding.since, ends_at, now)),
            "endsAt": timestamp(ends_at),
        }

    def posted_act(numbered: Act) -> object:
        number, act = numbered
        labels = {
            "alertname": "gputui-act",
            "source": "gputui",
            "severity": "warning" if act.needs_attention else "info",
            "fleet": fleet,
            "node": act.node,
            "action": act.action,
            "act": str(number),  # or Alertmanager would take two alike for one
        }
        return {
            "labels": {name: inert(text) for name, text in labels.items() if text},
            "annotations": {"summary": inert(act.text)},
            "startsAt": timestamp(min(act.at, now)),
            "endsAt": timestamp(now + _ACT_LASTS_S),
        }

    return [
        *(posted(a, now + _ALERTMANAGER_KEEPS_S) for a in (*message.firing, *message.standing)),
        *map(posted_act, message.acts),
        *(posted(alert, ended_at) for alert, ended_at in message.resolved),
        *(posted(alert, now) for alert in message.superseded),
    ]


def plain(message: Message, fleet: str | None, now: float) -> object:
    def record(alert: Alert, ended_at: float | None) -> object:
        finding = alert.finding
        return {
            "id": hashlib.sha256(f"{alert.key} {finding.since}".encode()).hexdigest()[:16],
            "status": "firing" if ended_at is None else "resolved",
            "node": alert.node or None,
            "rack": alert.rack,
            "gpu": finding.gpu,
            "part": clean(finding.part) or None,
            "rule": finding.rule,
            "severity": finding.severity,
            "component": finding.component,
            "summary": clean(finding.summary),
            "evidence": [clean(line) for line in finding.evidence],
            "action": clean(finding.action),
            "remedy": finding.remedy,
            "jobs": [
                {"id": job.id or None, "name": clean(job.name), "user": job.user, "gpus": job.gpus}
                for job in alert.jobs
            ],
            "since": timestamp(finding.since),
            "ended_at": None if ended_at is None else timestamp(ended_at),
        }

    return {
        "fleet": fleet,
        "at": timestamp(now),
        "text": prose(message, fleet),
        "alerts": [
            *(record(alert, None) for alert in message.firing),
            *(record(alert, ended_at) for alert, ended_at in message.resolved),
        ],
        "acts": [
            {
                "id": number,
                "at": timestamp(act.at),
                "node": act.node or None,
                "action": clean(act.action),
                "text": clean(act.text, 1000),
                "needs_attention": act.needs_attention,
            }
            for number, act in message.acts
        ],
    }


BY_KIND: dict[str, Callable[[Message, str | None, float], object]] = {
    "slack": slack,
    "alertmanager": alertmanager,
    "json": plain,
}
