"""Decodes an agent's bytes into samples and reports. Nothing that a node sends is trusted."""

import array
import math
from collections.abc import Callable

import msgspec

from gputui.core.telemetry import Report
from gputui.core.text import cleaned
from gputui.node.wire import MARKER, MAX_GPUS, PACKED, GpuMetric, HostMetric, unpacked_row

MAX_LINE_BYTES = 1 << 20
_NOISE_KEPT_BYTES = 2048
_GPUS_BY_SIZE = {4 * (len(HostMetric) + n * len(GpuMetric)): n for n in range(MAX_GPUS + 1)}
_SAMPLE_STARTS = (PACKED, b"[")
_GARBLED = (ValueError, msgspec.MsgspecError, RecursionError)

_decode_sample = msgspec.json.Decoder(list[float | None]).decode
_decode_report = msgspec.json.Decoder(Report).decode


class Sample(msgspec.Struct, frozen=True, gc=False):
    gpus: int
    row: bytes


class StreamDecoder:
    def __init__(self, defer: Callable[[bytes], None] | None = None) -> None:
        """`defer` is given each report's line, which is then left for `report_in` to decode."""
        self._defer = defer
        self.started = False
        #: What the login printed ahead of the agent.
        self.noise = b""
        self.garbled_lines = 0
        self.bytes_since_sample = 0
        self._partial = b""
        self._skipping = False

    def feed(self, data: bytes) -> list[Sample | Report]:
        self.bytes_since_sample += len(data)
        if not self.started:
            noise, marker, data = (self.noise + data).partition(MARKER)
            self.noise, self.started = noise[-_NOISE_KEPT_BYTES:], bool(marker)
        *lines, self._partial = (self._partial + data).split(b"\n")
        if self._skipping and lines:
            del lines[0]
            self._skipping = False
        if len(self._partial) > MAX_LINE_BYTES:
            self.garbled_lines += not self._skipping
            self._partial, self._skipping = b"", True
        messages: list[Sample | Report] = []
        for line in lines:
            message: Sample | Report | None
            if len(line) > MAX_LINE_BYTES:
                message = None
            elif line.startswith(_SAMPLE_STARTS):
                if message := _sample_in(line):
                    self.bytes_since_sample = 0
            elif self._defer and line.startswith(b"{"):
                self._defer(line)
                continue
            else:
                message = report_in(line)
            if message is None:
                self.garbled_lines += 1
            else:
                messages.append(message)
        return messages


def _sample_in(line: bytes) -> Sample | None:
    row = unpacked_row(line) if line.startswith(PACKED) else _row_in_json(line)
    gpus = _GPUS_BY_SIZE.get(len(row))
    return None if gpus is None else Sample(gpus, row)


def _row_in_json(line: bytes) -> bytes:
    try:
        values = [math.nan if value is None else value for value in _decode_sample(line)]
    except _GARBLED:
        return b""
    return array.array("f", values).tobytes()


def report_in(line: bytes) -> Report | None:
    """None if the line is garbled."""
    report: Report
    try:
        if line.isascii() and b"\\" not in line and b"\x7f" not in line:
            report = _decode_report(line)  # JSON itself forbids the other control characters
        else:
            report = msgspec.convert(cleaned(msgspec.json.decode(line)), Report)
    except _GARBLED:
        return None
    return report
