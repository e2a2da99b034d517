"""Failure logs as people keep them, and as Slurm and journalctl print them."""

import json
import shlex

import pytest

XID = "NVRM: Xid (PCI:0000:91:00): 79, pid=1, GPU has fallen off the bus."
CLEAN = [("2024-03-04T10:15:00Z", "n1", "gpu")]


@pytest.fixture
def bring_in(invoke, tmp_path):
    def run(text, flags=""):
        (tmp_path / "file").write_text(text)
        return invoke("history", "import", tmp_path / "file", "--json", *shlex.split(flags))

    return run


def faults(ran, *more):
    assert ran.code == 0, ran.err
    keys = ("started_at", "node", "component", *more)
    return [tuple(each[key] for key in keys) for each in ran.json["preview"]]


@pytest.mark.parametrize(
    "text",
    [
        "Time (CET),node,component\n2024-03-04 11:15,n1,gpu",
        "time,tz,node,component\n2024-03-04 05:15,America/New_York,n1,gpu",
        "Time (dd/mm/yyyy),node,component\n04/03/2024 10:15,n1,gpu",
        "Datum;Uhrzeit;Knoten;Komponente\n4. März 2024;10:15;n1;GPU",
        "故障时间,主机名,部件\n2024年3月4日 10:15,n1,GPU",
        "Failure,,Node,Component\nDate,Time,,\n2024-03-04,10:15,n1,gpu",
        "time,host,part,JobID,State\n2024-03-04 10:15,n1,gpu,7,FAILED",
        "Opened,Detected,node,part\n2024-03-04 10:15,2024-03-04 10:15,n1,gpu",
        "time,node,part,status\n2024-03-04 10:15,n1,gpu,closed\n2024-03-05,n2,gpu,False alarm",
    ],
)
def test_it_gives_the_clean_logs_faults(bring_in, text):
    assert faults(bring_in(text)) == CLEAN


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (
            "Opened,Failed at,node,part\n2024-03-09,2024-03-04 10:15,n1,gpu",
            "--map 'time=Failed at'",
        ),
        ("Date,Reported,node,part\n2024-03-04 10:15,2024-03-09,n1,gpu", "--map time=Date"),
        ("time,time,node,part\n2024-03-09,2024-03-04 10:15,n1,gpu", "--map 'time=#2'"),
        ("time,node\n2024-03-04 10:15,n1", "--component gpu"),
        ("Time (CST),node,part\n2024-03-04 18:15,n1,gpu", "--timezone Asia/Shanghai"),
    ],
)
def test_it_asks_and_its_flag_settles_it(bring_in, text, flags):
    asked = bring_in(text)
    assert (asked.code, flags.removesuffix("gpu") in asked.err) == (2, True), asked.err
    assert faults(bring_in(text, flags)) == CLEAN


@pytest.mark.parametrize(
    ("header", "cells", "end"),
    [
        ("end date,end time", "2024-03-07,10:00", "2024-03-07T10:00:00Z"),
        ("Time resolved,Date resolved", "1:30 PM,7 Mar 2024", "2024-03-07T13:30:00Z"),
        ("end,end date", "10:00,2024-03-07", "2024-03-07T10:00:00Z"),
        ("end time", "12:00", "2024-03-04T12:00:00Z"),
        ("end date,end time", "2024-03-07,\nn2,gpu,2024-03-05,1:00,,2:00", "2024-03-07T00:00:00Z"),
        ("end date,end time", "open,\nn2,gpu,2024-03-05,1:00,,2:00", None),
    ],
)
def test_an_end_in_two_columns(bring_in, header, cells, end):
    text = f"node,part,start date,start time,{header}\nn1,gpu,2024-03-04,10:15,{cells}"
    assert faults(bring_in(text), "ended_at")[0] == (*CLEAN[0], end)


@pytest.mark.parametrize("closing", ['swap 2.5" drive', 'drive of 2.5"', '"quoted"'])
def test_a_stray_quote_swallows_no_rows(bring_in, closing):
    details = ['"DBE on boot', "lost", closing, "lost"]
    rows = [f"2024-03-0{day},n{day},gpu,{detail}" for day, detail in enumerate(details, 1)]
    ran = bring_in("\n".join(["time,node,part,detail", *rows]))
    assert (ran.code, "row 2: a quote" in ran.err) == (2, True), ran.err


def test_a_cell_may_have_several_lines(bring_in):
    text = 'time,node,part,detail\n2024-03-04 10:15,n1,gpu,"lost\nthen, later, ""back"", hot" \n'
    assert faults(bring_in(text)) == CLEAN


def test_a_number_that_was_saved_as_a_float_names_the_same_part(bring_in):
    ran = bring_in("serial,node,start,batch,rack\n1650123000001.0,n1,2024-03-05,7.0,1.10")
    [part] = ran.json["preview"]
    assert (part["serial"], part["batch"], part["rack"]) == ("1650123000001", "7", "1.10")


def test_an_inventory_with_two_starts_asks(bring_in):
    text = "node,Installed,Commissioned\nn1,2024-01-01,2024-02-01"
    assert "--map start=Installed or --map start=Commissioned" in bring_in(text).err
    assert bring_in(text, "--map start=Commissioned").json["first_at"][:7] == "2024-02"


def test_a_retired_part_with_no_end_is_pointed_out(bring_in):
    ran = bring_in("serial,installed,status\n1,2024-01-01,Active\n2,2024-01-01,Retired")
    assert "in service despite their status: 3." in ran.err


def test_several_nodes_in_a_cell(bring_in):
    ran = bring_in("date,node,part\n2024-03-04,n1 and n2; n3,gpu\n2024-03-04,r1/u2,gpu")
    assert [node for _, node, _ in faults(ran)] == ["n1", "n2", "n3", "r1/u2"]


def test_it_says_what_it_used_and_what_it_left_out(bring_in):
    ran = bring_in("March\nWhen,Host,Part,Ticket\n2024-03-04,n1,fan,T1\nTotal,1", "--component gpu")
    assert faults(ran)[0][2] == "gpu"
    assert ran.json["columns_left_out"] == ["Part", "Ticket"]
    assert [each["rows"] for each in ran.json["rows_left_out"]] == [[1], [4]]
    assert "Read 'When' as time, 'Host' as node." in ran.err


def printed(form, widths, *rows):
    """As Slurm's print_fields.c does it. A negative width is left-aligned."""
    if form != "fixed":
        return "".join("|".join(row) + "|" * (form == "-p") + "\n" for row in rows)

    def cell(text, width):
        data, size = text.encode(), abs(width)
        return b"%*s " % (width, data if len(data) <= size else data[: size - 1] + b"+")

    rows = [rows[0], ["-" * abs(width) for width in widths], *rows[1:]]
    return "".join(b"".join(map(cell, row, widths)).decode() + "\n" for row in rows)


FORMS = ["fixed", "-p", "-P"]
AT, LATER = "2024-03-04T10:15:00", "2024-03-05T08:00:00"


def events(form, node="n1"):
    return printed(
        form,
        (10, -15, 19, 19, 6, 30, 10),
        ("Cluster", "NodeName", "TimeStart", "TimeEnd", "State", "Reason", "User"),
        ("main", "", AT, "Unknown", "", "Cluster Registered TRES", ""),
        ("main", node, AT, LATER, "DRAIN", '"GPU 3" at 95 °C | see ticket 1234567', "root(0)"),
        ("main", "n2", AT, "Unknown", "DOWN*", "Not responding", "slurm(64030)"),
        ("main", "n3", AT, LATER, "MAINT", "", "root(0)"),
    )


@pytest.mark.parametrize("form", FORMS)
def test_slurms_node_events(bring_in, form):
    ran = bring_in(events(form), "--timezone +01:00")
    assert faults(ran, "ended_at") == [
        ("2024-03-04T09:15:00Z", "n1", "gpu", "2024-03-05T07:00:00Z"),
        ("2024-03-04T09:15:00Z", "n2", "connection", None),
    ]
    assert [each["count"] for each in ran.json["rows_left_out"]] == [1, 1]
    assert ran.json["preview"][0]["summary"].endswith("+" if form == "fixed" else "1234567")
    assert ("cut 1 reason short" in ran.err) == (form == "fixed")


def test_a_node_name_that_slurm_cut_short_is_refused(bring_in):
    assert "again with -P" in bring_in(events("fixed", "a-long-name-of-node-1")).err


@pytest.mark.parametrize("form", FORMS)
def test_slurms_jobs_blame_only_a_node_that_is_known(bring_in, form):
    text = printed(
        form,
        (-12, 10, 10, 19, 15, 10),
        ("JobID", "JobName", "State", "End", "NodeList", "FailedNode"),
        ("1", "größer|x", "NODE_FAIL", AT, "n1", ""),
        ("1.batch", "batch", "NODE_FAIL", AT, "n1", ""),
        ("2", "b", "CANCELLED by 1000", AT, "n2", ""),
        ("3", "c", "RUNNING", "Unknown", "n2", ""),
        ("4", "d", "NODE_FAIL", AT, "n[3-4]", "n4"),
        ("5", "e", "NODE_FAIL", AT, "n[5-6]", ""),
    )
    ran = bring_in(text, "--component gpu")
    assert faults(ran) == [*CLEAN, (f"{AT}Z", "n4", "gpu")]
    assert "--map node=NodeList" in ran.err
    assert [each[1] for each in faults(bring_in(text, "--map node=NodeList"))][2:] == ["n5", "n6"]


def test_saccts_default_columns_get_the_command_to_run(bring_in):
    text = printed(
        "fixed",
        (-12, 10, 10, 10, 10, 10, 8),
        ("JobID", "JobName", "Partition", "Account", "AllocCPUS", "State", "ExitCode"),
        ("1", "train", "gpu", "lab", "8", "NODE_FAIL", "1:0"),
    )
    assert "-o JobID,State,End,NodeList" in bring_in(text).err


@pytest.mark.parametrize("indent", [None, 8])
@pytest.mark.parametrize("message", [XID, list(XID.encode() + b"\xff")], ids=["text", "bytes"])
def test_journalctls_json(bring_in, message, indent):
    entry = {"__CURSOR": "s" * 3000, "__REALTIME_TIMESTAMP": "1709547300123456", "_HOSTNAME": "n1"}
    entries = [
        entry | {"_TRANSPORT": "kernel", "MESSAGE": message},
        entry | {"_TRANSPORT": "syslog", "MESSAGE": XID, "_HOSTNAME": "n2"},
        entry | {"_TRANSPORT": "kernel", "MESSAGE": None},
    ]
    ran = bring_in("\n".join(json.dumps(each, indent=indent) for each in entries))
    assert faults(ran) == [(f"{AT}Z", "n1", "pcie")]
    assert ("which programs wrote" in ran.err, "--all" in ran.err) == (True, True)
    assert bring_in(f"{AT}+0000 n1 kernel: {XID}").json["known"] == 1
