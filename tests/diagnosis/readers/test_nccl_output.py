import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputui.diagnosis.readers.nccl_tests import parse
from tests.support.needs import SAMPLES, need_path
from tests.support.tool_outputs import NCCL_RUN


def samples():
    folder = need_path(SAMPLES / "nccl-tests")
    labels = json.loads((folder / "expected.json").read_text())["files"]
    return [(name, (folder / name).read_text(), expected) for name, expected in labels.items()]


def test_real_outputs_read_as_labelled():
    for name, text, expected in samples():
        read = msgspec.structs.asdict(parse(text))
        del read["summary"]
        assert read == {key: expected[key] for key in read}, name


@given(st.data())
def test_a_real_pass_that_is_cut_short_neither_passes_nor_fails(data):
    text = data.draw(st.sampled_from([t for _, t, e in samples() if e["verdict"] == "pass"]))
    end = text.index("Avg bus") + len(text[text.index("Avg bus") :].split("\n")[0].rstrip())
    output = parse(text[: data.draw(st.integers(0, end))])
    assert output is None or output.verdict == "incomplete"


def test_a_paste_that_ends_in_its_average_says_how_to_settle_it():
    assert "no line break" in parse(NCCL_RUN[: NCCL_RUN.rindex("\n#")].rstrip()).summary


def test_no_cut_of_a_second_run_hides_behind_the_first():
    for end in range(NCCL_RUN.index(" minBytes"), NCCL_RUN.rindex("\n#")):
        assert parse(NCCL_RUN + NCCL_RUN[:end]).verdict == "incomplete", end


@given(st.lists(st.text() | st.sampled_from(NCCL_RUN.splitlines(True) + NCCL_RUN.split(" "))))
def test_any_text_is_read_without_raising(pieces):
    output = parse(" ".join(pieces))
    assert output is None or output.summary.isprintable()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("-1    10.0  45", "-1n1:101:101 [0] NCCL INFO Connected all rings\n    10.0  45"),
        ("0    10.0  47", "0n1:101:101 [0] NCCL INFO Channel 00 : 0 1\n    10.0  47"),
        ("     sum", "        "),
        ("#wrong\n", "#wrong  a remark\n"),
        ("\n", "\r\n"),
        ("\n", "\n0: "),
    ],
    ids=["log-after-root", "log-after-count", "no-redop", "longer-header", "crlf", "srun-label"],
)
def test_untidy_output_reads_the_same(old, new):
    assert parse(NCCL_RUN.replace(old, new)) == parse(NCCL_RUN)
    assert parse(NCCL_RUN).peak_busbw_gbs == 47.5


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("47.50      0", "47.50  1e+06", "fail"),
        ("0 OK", "2 FAILED", "fail"),
        ("32.0833", "32.0833 FAILED", "fail"),
        ("32.0833\n", "32.0833\nn2: Test CUDA failure common.cu:9 'unknown error'\n", "error"),
        ("  47.50      0", "", "incomplete"),
        ("45.00      0", "45.00", "incomplete"),
        ("float     sum", "", "incomplete"),
    ],
)
def test_what_keeps_a_run_from_passing(old, new, verdict):
    assert parse(NCCL_RUN.replace(old, new)).verdict == verdict


@pytest.mark.parametrize("text", ["", "all_reduce_perf: not found", "Segmentation fault, busbw"])
def test_other_text_is_not_recognised(text):
    assert parse(text) is None
