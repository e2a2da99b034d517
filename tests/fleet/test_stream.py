import json
import math
import struct
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputui.fleet.link import backoff_s
from gputui.fleet.stream import MAX_LINE_BYTES, StreamDecoder
from gputui.node.wire import MARKER, GpuMetric, HostMetric, packed_sample

SAMPLE = json.dumps([None] * len(HostMetric) + [1] * len(GpuMetric)).encode() + b"\n"
HEALTH = b'{"type":"health","driver":"ok"}\n'


def started():
    decoder = StreamDecoder()
    decoder.feed(MARKER)
    return decoder


NOISE = st.binary(max_size=40).filter(lambda noise: MARKER not in noise + b"\n")


@given(st.lists(st.integers(0, 200), max_size=12), NOISE)
def test_how_the_bytes_are_cut_and_what_comes_ahead_make_no_difference(cuts, noise):
    stream = noise + b"\n" + MARKER + HEALTH + SAMPLE + SAMPLE
    edges = [0, *sorted(cuts), len(stream)]
    decoder = StreamDecoder()
    messages = [m for a, b in pairwise(edges) for m in decoder.feed(stream[a:b])]
    assert messages == started().feed(HEALTH + SAMPLE + SAMPLE)
    assert (len(messages), decoder.noise) == (3, noise + b"\n")


@given(st.binary(max_size=200))
def test_no_bytes_cost_more_than_their_own_line(garbage):
    assert started().feed(garbage + b"\n" + SAMPLE)[-1].gpus == 1


@pytest.mark.parametrize(
    "line",
    [
        b"[1,2]",
        b'["a"]',
        b"[" * 100_000,
        b'{"type":"health","driver":"great"}',
        b'{"type":"health","driver":"ok","ram_corrected":%d}' % 2**64,
        b'{"type":"health","driver":"ok","driver_detail":"\\ud800"}',
        b'{"type":"kernel","source":"kmsg","lines":[[1,-5,"x"]]}',
        b"\xff\xfe",
        b"\x02AAAA",
        b"=" * 54,
        packed_sample(json.loads(SAMPLE))[:-1] + b"!",
    ],
    ids=range(11),
)
def test_a_line_of_the_wrong_shape_is_counted_and_skipped(line):
    decoder = started()
    assert len(decoder.feed(line + b"\n" + SAMPLE)) == 1
    assert decoder.garbled_lines == 1


def test_an_endless_line_is_not_kept():
    decoder = started()
    for _ in range(5):
        decoder.feed(b"x" * MAX_LINE_BYTES)
        assert len(decoder._partial) <= MAX_LINE_BYTES
    assert len(decoder.feed(b"xx\n" + SAMPLE)) == 1
    assert decoder.garbled_lines == 1


@given(st.data(), st.integers(0, 3))
def test_a_packed_sample_reads_as_its_json_does(data, gpus):
    count = len(HostMetric) + gpus * len(GpuMetric)
    reading = st.none() | st.integers(0, 2**64) | st.floats(-1e12, 1e12)
    values = data.draw(st.lists(reading, min_size=count, max_size=count))
    [sample] = started().feed(packed_sample(values))
    assert [sample] == started().feed(json.dumps(values).encode() + b"\n")
    assert sample.gpus == gpus


def test_a_newline_among_a_samples_bytes_does_not_end_it():
    values = [*struct.unpack("<2f", b"\n\r\n@\0\1\2@"), *[1.0] * (len(HostMetric) - 2)]
    [sample] = started().feed(packed_sample(values))
    assert sample.row == struct.pack(f"<{len(values)}f", *values)


def test_a_sample_that_holds_every_byte_is_left_to_json():
    assert packed_sample([struct.unpack("<f", bytes([n, 0, 0, 64]))[0] for n in range(256)]) is None


def test_a_reading_too_large_to_pack_is_unknown():
    [sample] = started().feed(packed_sample([1e300] * len(HostMetric)))
    assert math.isnan(struct.unpack_from("f", sample.row)[0])


def test_unknown_is_nan_and_not_zero():
    [sample] = started().feed(SAMPLE)
    assert math.isnan(struct.unpack_from("f", sample.row)[0])


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_text_loses_its_escapes(ensure_ascii):
    report = {"type": "health", "driver": "failed", "driver_detail": "a\x1b[31m\nb\x9b\u202e[é]"}
    [health] = started().feed(json.dumps(report, ensure_ascii=ensure_ascii).encode() + b"\n")
    assert health.driver_detail == "a b\ufffd\ufffd[é]"


def test_backoff_grows_to_a_ceiling_and_is_jittered():
    assert [backoff_s(failures, max) for failures in (1, 3, 7, 5000)] == [0.5, 2, 30, 30]
    assert backoff_s(7, min) == 15
