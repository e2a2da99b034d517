import gzip

import pytest

from gputui import explain
from gputui.errors import InputError
from tests.support.needs import ROOT

LOG = (ROOT / "fixtures/kernel.log").read_text()
EVENTS = [
    (3, "xid", 31, "0000:2a:00"),
    (4, "xid", 79, "0000:5d:00"),
    (5, "off-bus", None, "0000:5d:00.0"),
    (6, "sxid", 20034, "0000:05:00.0"),
]


def events(ran):
    return [(e["line"], e["kind"], e["code"], e["pci"]) for e in ran.json["events"]]


@pytest.mark.parametrize(
    "saved",
    [
        LOG.encode(),
        LOG.replace("\n", "\r\n").encode("utf-16"),
        LOG.replace("\n", "\r").encode("utf-8-sig"),
        LOG.replace("NVRM:", "\x1b[33mNVRM:\x1b[0m").encode(),
        LOG.replace("[ 9120.5", "\0" * 50 + "[ 9120.5").encode(),
        LOG.replace("loading", "x" * 9000 + "\xe9").encode("latin-1"),
        gzip.compress(LOG.encode()),
    ],
    ids=["clean", "utf-16", "bom", "colours", "nuls", "long", "gzip"],
)
def test_a_log_as_people_save_it(gputui, saved):
    ran = gputui("explain", "-", "--json", stdin=saved)
    assert (ran.code, ran.json["kind"], ran.json["verdict"]) == (1, "kernel-log", "fail")
    assert events(ran) == EVENTS


def test_the_first_cause_is_blamed_and_the_jobs_own_xid_is_not(gputui):
    out = gputui("explain", ROOT / "fixtures/kernel.log").out
    assert "critical: GPU 0000:5d:00 fell off the bus (Xid 79)" in out
    assert "Do not drain: the job did this" in out
    assert "4 hardware events, 1 fault" in out


def test_a_log_with_no_fault_passes(gputui):
    ran = gputui("explain", "-", "--json", stdin="".join(LOG.splitlines(True)[:3]).encode())
    assert (ran.code, ran.json["verdict"]) == (0, "pass")


@pytest.mark.parametrize(
    "content",
    [b"", b"dmesg: read kernel buffer failed: Operation not permitted\n", bytes(range(256))],
    ids=range(3),
)
def test_what_is_no_log_does_not_pass(gputui, content):
    ran = gputui("explain", "-", stdin=content)
    assert (ran.code, "no line of a kernel log" in ran.err) == (2, True)


def test_files_that_cannot_be_read(tmp_path):
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(explain.MAX_BYTES + 1)
    (tmp_path / "cut.gz").write_bytes(gzip.compress(LOG.encode())[:-20])
    for name, message in (
        ("huge", "over 256 MiB"),
        ("cut.gz", "cut short"),
        ("no", "No such"),
        (".", "directory"),
    ):
        with pytest.raises(InputError, match=message):
            explain.explain(str(tmp_path / name))
