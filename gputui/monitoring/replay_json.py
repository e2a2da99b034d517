"""A period of a node's history as JSON. A frame has the keys that `status` gives a node."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from gputui.core.text import timestamp
from gputui.diagnosis.window import Floats, known
from gputui.monitoring import fleet_status
from gputui.monitoring.playback import Playback
from gputui.node.wire import GpuMetric, HostMetric
from gputui.store.frames.frames import BANDED, LEAST, MOST, SEAM_S, Frame, Resolution, Span

_GPU_NAMES = [metric.name.lower() for metric in GpuMetric]
_HOST_NAMES = [metric.name.lower() for metric in HostMetric]
_BANDED_NAMES = [metric.name.lower() for metric in BANDED]


def document(
    playback: Playback, frames: Sequence[Frame], since: float, until: float
) -> dict[str, Any]:
    spans = sorted(span for each in playback.spans(since, until).values() for span in each)
    return {
        "node": playback.node,
        "since": timestamp(since),
        "until": timestamp(until),
        "frames": [_frame(playback, frame) for frame in frames],
        "gaps": [
            {"since": timestamp(began), "until": timestamp(ended)}
            for began, ended in _gaps(spans, since, until)
        ],
        "faults": [
            {"id": fault.id, "started_at": timestamp(fault.started_at), "summary": fault.summary}
            for fault in playback.faults_in(since, until)
        ],
        "kernel_lines": [
            {
                "at": timestamp(event.at),
                **msgspec.structs.asdict(event.message),
                "omitted": event.omitted,
            }
            for event in playback.events(since, until)
        ],
    }


def _gaps(spans: Sequence[Span], since: float, until: float) -> Iterator[Span]:
    reached = since
    for began, ended in (*spans, (until, until)):
        if min(began, until) - reached > SEAM_S:
            yield reached, min(began, until)
        reached = max(reached, ended)


def _frame(playback: Playback, frame: Frame) -> dict[str, Any]:
    moment = playback.moment_of(frame, frame.began_at)
    node = fleet_status.node_json(moment.node, moment.window, moment.at)
    for key in ("name", "sample_age_s", "events"):
        del node[key]
    rolled_up = frame.resolution is not Resolution.SAMPLE
    if rolled_up:
        node["host"] |= _extremes(_HOST_NAMES, frame.hosts)
    for index, gpu in enumerate(node["gpus"][: frame.gpus.shape[1]]):
        low, high = frame.bands[:, index]
        gpu["peers"] = {"low": _named(_BANDED_NAMES, low), "high": _named(_BANDED_NAMES, high)}
        if rolled_up:
            gpu |= _extremes(_GPU_NAMES, frame.gpus[:, index])
    timings = [
        interval._asdict()
        | {"began_at": timestamp(interval.began_at), "ended_at": timestamp(interval.ended_at)}
        for interval in moment.job_intervals
    ]
    return {
        "at": timestamp(frame.began_at),
        "length_s": round(frame.ended_at - frame.began_at, 3),
        "resolution": frame.resolution,
        "samples": frame.samples,
        **node,
        "job_timings": timings,
    }


def _extremes(names: Sequence[str], values: Floats) -> dict[str, Any]:
    return {"min": _named(names, values[LEAST]), "max": _named(names, values[MOST])}


def _named(names: Sequence[str], values: Floats) -> dict[str, float | None]:
    pairs = zip(names, values.tolist(), strict=True)
    return {name: known(value) for name, value in pairs if name != "holdback"}
