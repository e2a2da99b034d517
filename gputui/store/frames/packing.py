"""Frames to bytes and back. Readings are kept in whole units, as the panels show them.

Each is written as its change since the frame before, and LEAST and MOST as their distance from
MEAN. Those are small numbers, so with the bytes grouped by significance they compress well.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct

from gputui.node.wire import GpuMetric, HostMetric
from gputui.store.frames.frames import BANDED, MEAN, Floats, Frame, Resolution, stacked


class _PackedFrames(Struct, array_like=True):
    resolution: Resolution
    #: For each frame: when it began and ended, its samples, and its place in `conditions`.
    frames: list[tuple[float, float, int, int]]
    #: The shapes of one frame's hosts, GPUs and bands.
    shapes: list[tuple[int, ...]]
    unknown: bytes
    readings: bytes
    conditions: list[bytes]


def pack(frames: Sequence[Frame]) -> bytes:
    """Packs frames of one node and one resolution."""
    return _pack_alike([frames])[0]


def pack_rows(rows: Sequence[Sequence[Frame]]) -> list[bytes]:
    """As `pack` on each row, but quicker for a fleet's minute."""
    alike = defaultdict(list)
    for place, frames in enumerate(rows):
        alike[tuple((f.gpus.shape, f.bands.shape) for f in frames)].append(place)
    packed: dict[int, bytes] = {}
    for places in alike.values():
        packed.update(zip(places, _pack_alike([rows[place] for place in places]), strict=True))
    return [packed[place] for place in range(len(rows))]


def _pack_alike(rows: Sequence[Sequence[Frame]]) -> list[bytes]:
    """The rows have as many frames as each other, of the same shapes."""
    frames = [frame for row in rows for frame in row]
    parts = (
        np.stack([frame.hosts for frame in frames]),
        stacked([frame.gpus for frame in frames]),
        stacked([frame.bands for frame in frames]),
    )
    unknown, columns = [], []
    for part in parts:
        values = part.reshape(len(rows), len(rows[0]), *part.shape[1:])
        missing = np.isnan(values)
        whole = np.rint(np.where(missing, 0, values)).astype(np.int32)
        whole[:, :, MEAN + 1 :] -= whole[:, :, MEAN : MEAN + 1]
        whole[:, 1:, MEAN] -= whole[:, :-1, MEAN].copy()
        unknown.append(missing.reshape(len(rows), -1, order="F"))
        columns.append(whole.reshape(len(rows), -1, order="F"))
    signed = np.concatenate(columns, axis=1)
    zigzag = ((signed << 1) ^ (signed >> 31)).astype("<u4", order="C")
    planes = zigzag.view(np.uint8).reshape(len(rows), -1, 4).swapaxes(1, 2).copy()
    flags = np.packbits(np.concatenate(unknown, axis=1), axis=1)
    shapes = [part.shape[1:] for part in parts]
    return [
        _compressed(row, shapes, its_flags.tobytes(), its_planes.tobytes())
        for row, its_flags, its_planes in zip(rows, flags, planes, strict=True)
    ]


def _compressed(
    frames: Sequence[Frame], shapes: list[tuple[int, ...]], unknown: bytes, readings: bytes
) -> bytes:
    conditions = {each: n for n, each in enumerate(dict.fromkeys(f.condition for f in frames))}
    times = [(f.began_at, f.ended_at, f.samples, conditions[f.condition]) for f in frames]
    stored = _PackedFrames(frames[0].resolution, times, shapes, unknown, readings, list(conditions))
    return zlib.compress(msgspec.msgpack.encode(stored), 4)


def unpack(packed: bytes) -> list[Frame]:
    """Damaged bytes give no frames, so their period shows as a gap."""
    try:
        stored = msgspec.msgpack.decode(zlib.decompress(packed), type=_PackedFrames)
    except (zlib.error, msgspec.DecodeError):
        return []
    planes = np.frombuffer(stored.readings, dtype=np.uint8).reshape(4, -1)
    zigzag = np.ascontiguousarray(planes.T).view("<u4").ravel()
    signed = (zigzag >> 1).astype(np.int32) ^ -(zigzag & 1).astype(np.int32)
    unknown = np.unpackbits(np.frombuffer(stored.unknown, dtype=np.uint8)).astype(bool)
    parts: list[Floats] = []
    first = 0
    for each in stored.shapes:
        shape = (len(stored.frames), *each)
        within = slice(first, first := first + math.prod(shape))
        whole = signed[within].reshape(shape, order="F")
        whole[:, MEAN] = whole[:, MEAN].cumsum(axis=0, dtype=np.int32)
        whole[:, MEAN + 1 :] += whole[:, MEAN : MEAN + 1]
        parts.append(whole.astype(np.float32))
        parts[-1][unknown[within].reshape(shape, order="F")] = np.nan
    parts = list(map(_with_metrics, parts, (len(HostMetric), len(GpuMetric), len(BANDED))))
    return [
        Frame(
            stored.resolution,
            began,
            ended,
            samples,
            hosts,
            gpus,
            bands,
            stored.conditions[condition],
        )
        for (began, ended, samples, condition), hosts, gpus, bands in zip(
            stored.frames, *parts, strict=True
        )
    ]


def _with_metrics(part: Floats, metrics: int) -> Floats:
    """Metrics are only ever appended, so those that a frame's release lacked are unknown."""
    room = [(0, 0)] * (part.ndim - 1) + [(0, max(0, metrics - part.shape[-1]))]
    return np.pad(part, room, constant_values=np.nan)[..., :metrics]
