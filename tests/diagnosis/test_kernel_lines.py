import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputui.diagnosis import xid
from gputui.diagnosis.kernel_lines import parse_message, read_log, slot_of
from tests.support.needs import SAMPLES, need_path

LOGS = ["xid", "gpu-lost", "pcie-nic", "host", "harmless", "not-captured"]


@pytest.mark.parametrize("name", [f"{log}.log" for log in LOGS])
def test_every_sample_line_reads_as_expected(name, gputui):
    folder = need_path(SAMPLES / "kernel-log")
    expected = json.loads((folder / "expected.json").read_text())[name]
    read = dict.fromkeys(expected, ("none", None, None))
    for event in gputui("explain", folder / name, "--json").json["events"]:
        read[str(event["line"])] = event["kind"], event["code"], event["pci"]
        for line in range(event["line"] + 1, event["last_line"] + 1):
            read[str(line)] = "continuation", None, None
    assert read == {line: (e["kind"], e["code"], e["pci"]) for line, e in expected.items()}


@given(
    prefix=st.sampled_from(["", "[  12.5] ", "Jan  1 00:00:00 n1 kernel: ", "4,9,100,-;", "<4>"]),
    domain=st.integers(0, 0xFFFF),
    bus=st.integers(0, 0xFF),
    code=st.integers(1, 999),
    rest=st.text(max_size=40),
)
def test_an_xid_is_read_under_any_prefix_and_whatever_follows(prefix, domain, bus, code, rest):
    message = parse_message(f"{prefix}NVRM: Xid (PCI:{domain:04x}:{bus:02x}:00): {code}, {rest}")
    assert (message.kind, message.code) == ("xid", code)
    assert slot_of(message.pci) == slot_of(f"{domain:08X}:{bus:02X}:00.0") == (domain, bus, 0)


@given(
    st.lists(
        st.sampled_from(["NVRM: (PCI ID", "NVRM: API mismatch", "oom_reaper: reaped", "", "x"])
    )
)
def test_entries_never_overlap(lines):
    claimed = [n for entry in read_log(lines) for n in range(entry.line, entry.last_line + 1)]
    assert claimed == sorted(set(claimed))
    assert set(claimed) <= set(range(1, len(lines) + 1))


def test_an_unsupported_gpu_has_not_fallen_off_the_bus():
    lines = ["NVRM: The NVIDIA GPU 0000:01:00.0", "NVRM: (PCI ID: 10de:0a65) is not supported"]
    assert list(read_log(lines)) == []


@pytest.mark.parametrize(
    ("code", "text", "remedy"),
    [
        (145, "RLW_RXPIPE Nonfatal XC0", xid.Remedy.WATCH),
        (145, "RLW_RXPIPE Fatal XC0", xid.Remedy.RESET),
        (149, "NETIR Nonfatal", xid.Remedy.WATCH),
        (154, "action changed from 0x0 (None) to 0x2 (Node Reboot Required)", xid.Remedy.REBOOT),
        (154, "action changed from 0x1 (GPU Reset Required) to 0x0 (None)", xid.Remedy.NOTE),
        (9999, "", xid.Remedy.WATCH),
    ],
)
def test_the_line_overrides_the_catalogue(code, text, remedy):
    assert xid.look_up(code, text).remedy is remedy
