"""The metrics in a Prometheus scrape. What is unknown or stale is left out."""

import math
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from typing import get_args

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.metrics_core import Metric

from gputui.core.model import State
from gputui.core.settings.recovery import AutoMode
from gputui.core.text import WEEK_S, clean
from gputui.core.times import midnight
from gputui.diagnosis.jobs.model import JobReport, Shares
from gputui.diagnosis.rules.notices import STORE_FAILING
from gputui.monitoring.alerts import gpu_metrics
from gputui.monitoring.alerts.channel import Channel
from gputui.monitoring.alerts.gpu_metrics import NodeGpus
from gputui.monitoring.forecast import Forecast
from gputui.monitoring.monitor import Monitor

_VERSION = version("gputui")

Series = tuple[dict[str, str | None], float | None]


class Scrape:
    """Made on the event loop, where it only takes references. Any thread may then write it out."""

    def __init__(self, monitor: Monitor, forecast: Forecast, channels: Sequence[Channel]) -> None:
        nodes = monitor.nodes
        self._samples = monitor.window.gpus.copy()
        self._gpus = [
            NodeGpus(node.name, node.index, node.gpus, node.health.gpus)
            for node in nodes
            if node.live and node.health and node.health.driver == "ok"
        ]
        self._nodes = [(n.name, n.rack, n.state, n.live, n.scheduled) for n in nodes]
        self._fitted = [(n.name, n.vendor.name, n.model, len(n.gpus)) for n in nodes if n.gpus]
        self._findings = [(node.name, f) for node in nodes for f in node.findings]
        self._findings += [("", notice) for notice in monitor.notices]
        self._jobs = [job for job in monitor.jobs.reports if job.state in ("running", "hung")]
        self._projection = forecast.projection
        self._sampled_at = float(monitor.window.sampled_at.max(initial=0))
        self._interval_s = monitor.interval_s
        self._fleet = monitor.site.config.fleet.name
        self._hostname_label: str = monitor.site.config.metrics.hostname_label
        self._channels = channels
        self._auto_mode = monitor.site.config.auto.mode
        self._has_tripped = monitor.automation.trip is not None

    def exposition(self) -> Iterator[bytes]:
        yield generate_latest(self)
        for family in gpu_metrics.exposition(self._gpus, self._samples, self._hostname_label):
            yield family.encode()

    def collect(self) -> Iterator[Metric]:
        yield from self._of_nodes()
        yield from self._of_jobs()
        yield from self._of_plan()
        yield from self._of_recorder()
        yield from PROCESS_COLLECTOR.collect()

    def _of_nodes(self) -> Iterator[Metric]:
        nodes = self._nodes
        yield _family(
            "node_state",
            "1 for the state that the node is in.",
            (
                ({self._hostname_label: name, "rack": rack, "state": each}, each is state)
                for name, rack, state, _, _ in nodes
                for each in State
            ),
        )
        yield _family(
            "node_up",
            "1 while its samples are fresh.",
            (({self._hostname_label: name}, live) for name, _, _, live, _ in nodes),
        )
        yield _family(
            "node_gpus",
            "The GPUs that it showed when it last answered.",
            (
                ({self._hostname_label: name, "vendor": vendor, "modelName": model}, count)
                for name, vendor, model, count in self._fitted
            ),
        )
        yield _family(
            "node_in_service",
            "0 if it is drained, down, not responding, rebooting or in maintenance.",
            (
                ({self._hostname_label: name}, scheduled.in_service)
                for name, *_, scheduled in nodes
                if scheduled
            ),
        )
        yield _family(
            "finding_since_timestamp_seconds",
            "When an active finding began.",
            (
                (
                    {
                        self._hostname_label: node,
                        "gpu": None if finding.gpu is None else str(finding.gpu),
                        "part": finding.part,
                        "rule": finding.rule,
                        "severity": finding.severity,
                        "component": finding.component,
                        "advises_drain": str(finding.advises_drain).lower(),
                        "remedy": finding.remedy,
                    },
                    finding.since,
                )
                for node, finding in self._findings
            ),
        )

    def _of_jobs(self) -> Iterator[Metric]:
        jobs = [(_job_labels(job), job) for job in self._jobs]
        running = [(of, job) for of, job in jobs if job.state == "running"]
        yield _family("job_gpus", "GPUs that it holds.", ((of, job.gpus) for of, job in jobs))
        yield _family("job_hung", "1 while it is hung.", ((of, bool(j.hang)) for of, j in jobs))
        yield _family(
            "job_verdict",
            "1 for the job's bottleneck.",
            ((of | {"verdict": job.verdict.bound}, 1) for of, job in running),
        )
        yield _family("job_step_seconds", "A step's time.", ((of, j.step_s) for of, j in running))
        yield _family(
            "job_share_ratio",
            "Where its wall time goes.",
            (
                (of | {"phase": phase}, getattr(job.shares, phase))
                for of, job in running
                if job.shares
                for phase in Shares.__struct_fields__
            ),
        )

    def _of_plan(self) -> Iterator[Metric]:
        if (projection := self._projection) is None:
            return
        start = midnight(projection.plan.start)
        weeks = {"projected": projection.finish, "promised": projection.promised}
        weeks |= dict(zip(("p10", "p90"), projection.band or (), strict=False))
        yield _family(
            "plan_finish_timestamp_seconds",
            "When the run finishes. +Inf is never.",
            (
                ({"estimate": name}, math.inf if w is None else start + w * WEEK_S)
                for name, w in weeks.items()
            ),
        )

    def _of_recorder(self) -> Iterator[Metric]:
        storing = all(finding.rule != STORE_FAILING.id for _, finding in self._findings)
        hooks: list[tuple[dict[str, str | None], Channel]] = [
            ({"webhook": channel.webhook.name}, channel) for channel in self._channels
        ]
        about = {"version": _VERSION, "fleet": self._fleet}
        yield _family("recorder_info", "Always 1.", [(about, 1)])
        yield _family("recorder_storing", "0 while the database fails.", [({}, storing)])
        yield _family(
            "recorder_interval_seconds", "The time between samples.", [({}, self._interval_s)]
        )
        yield _family(
            "recorder_last_sample_timestamp_seconds",
            "When the last sample came from any node.",
            [({}, self._sampled_at or None)],
        )
        yield _family(
            "auto_mode",
            "1 for this recorder's mode of automation.",
            (({"mode": mode}, mode == self._auto_mode) for mode in get_args(AutoMode)),
        )
        yield _family(
            "auto_breaker_tripped", "1 until a person resets it.", [({}, self._has_tripped)]
        )
        yield _family(
            "webhook_failing",
            "1 if the last post to it failed.",
            ((of, bool(channel.state.error)) for of, channel in hooks),
        )
        yield _family(
            "webhook_posts",
            "This recorder's posts.",
            (
                (of | {"outcome": outcome}, count)
                for of, channel in hooks
                for outcome, count in (("sent", channel.sent), ("failed", channel.failures))
            ),
            kind="counter",
        )


def _job_labels(job: JobReport) -> dict[str, str | None]:
    return {"job_id": job.key.id, "job_name": job.key.name, "user": job.key.user}


def _family(name: str, meaning: str, series: Iterable[Series], kind: str = "gauge") -> Metric:
    family = Metric(f"gputui_{name}", meaning, kind)
    for labels, value in series:
        if value is not None:
            known = {label: clean(text) for label, text in labels.items() if text}
            family.add_sample(family.name + "_total" * (kind == "counter"), known, float(value))
    return family
