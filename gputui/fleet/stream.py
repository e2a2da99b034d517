"""Decodes an agent's bytes into samples and reports. Nothing that a node sends is trusted."""

import array
import binascii
import math

import msgspec

from gputui.core.telemetry import Report
from gputui.core.text import cleaned
from gputui.node.wire import MARKER, MAX_GPUS, PACKED, GpuMetric, HostMetric

MAX_LINE_BYTES = 1 << 20
_NOISE_KEPT_BYTES = 2048
_HOST_BYTES, _GPU_BYTES = 4 * len(HostMetric), 4 * len(GpuMetric)

_decode_sample = msgspec.json.Decoder(list[float | None]).decode
_decode_report = msgspec.json.Decoder(Report).decode


class Sample(msgspec.Struct, frozen=True, gc=False):
    gpus: int
    row: bytes


class StreamDecoder:
    def __init__(self) -> None:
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
        messages = []
        for line in lines:
            try:
                messages.append(self._decode(line))
            except (ValueError, msgspec.MsgspecError, RecursionError):
                self.garbled_lines += 1
        return messages

    def _decode(self, line: bytes) -> Sample | Report:
        if len(line) > MAX_LINE_BYTES:
            raise ValueError("too long")
        if line.startswith(PACKED):
            row = binascii.a2b_base64(line[1:], strict_mode=True)
        elif line.startswith(b"["):
            values = [math.nan if value is None else value for value in _decode_sample(line)]
            row = array.array("f", values).tobytes()
        else:
            return _report(line)
        gpus, odd = divmod(len(row) - _HOST_BYTES, _GPU_BYTES)
        if odd or not 0 <= gpus <= MAX_GPUS:
            raise ValueError("not a sample")
        self.bytes_since_sample = 0
        return Sample(gpus, row)


def _report(line: bytes) -> Report:
    report: Report
    if line.isascii() and b"\\" not in line and b"\x7f" not in line:
        report = _decode_report(line)  # JSON itself forbids the other control characters
    else:
        report = msgspec.convert(cleaned(msgspec.json.decode(line)), Report)
    return report
