"""A schedule gives the clean file's plan, or a question whose flag then gives it."""

import datetime
import shlex

import openpyxl
import pytest
from openpyxl.styles import Font

CLEAN = [(128, 4), (256, 10), (512, 16)]
DATES = "2026-10-05 2026-11-16 2026-12-28"
EARLIER = "2026-09-14 2026-10-12 2026-11-02"
GPUS = "128 256 512"


def table(header, *columns, separator=","):
    """Each column is its three cells, with | between them, or else spaces."""
    cells = [column.split("|" if "|" in column else " ") for column in columns]
    return "\n".join([header, *map(separator.join, zip(*cells, strict=True)), ""])


@pytest.fixture
def plan(invoke, tmp_path):
    def run(content, flags=""):
        path = tmp_path / "schedule"
        path.write_text(content) if isinstance(content, str) else content.save(path)
        need = ("--gpu-hours", "1500000", "--start", "2026-09-07")
        return invoke("plan", *need, "--schedule", path, "--json", *shlex.split(flags))

    return run


def deliveries(ran):
    assert ran.code == 0, ran.err
    return [(each["gpus"], each["usable_weeks"]) for each in ran.json["tranches"]]


SAME = {
    "words around the names": table("Est. delivery (latest),No. of H100 GPUs", DATES, GPUS),
    "a title with a comma": "GPU deliveries, week by week\n" + table("week,gpus", "4 10 16", GPUS),
    "units under the header": table("date,gpus\n(yyyy-mm-dd),pcs", DATES, GPUS),
    "dashes for units": table("name,date,gpus\n,,-", "a b c", DATES, GPUS),
    "a divided header": table("Lot,Delivery,\n,Date,GPUs", "a b c", DATES, GPUS),
    "groups above": table(",Order,Delivery,\nLot,Date,Date,GPUs", "a b c", EARLIER, DATES, GPUS),
    "cumulative above": table(",Cumulative\nDate,GPUs", DATES, "128 384 896"),
    "german": table(
        "Liefertermin;Stückzahl", "5. Okt. 2026|16.11.2026|28. Dez 2026", GPUS, separator=";"
    ),
    "french": table(
        "Date de livraison,Nombre de GPU", "5 oct. 2026|16 nov. 2026|28 déc. 2026", GPUS
    ),
    "chinese": table(
        "交付日期,数量", "2026年10月5日 2026年11月16日 2026年12月28日", "１２８ 256 512"
    ),
    "products": table("date,qty", DATES, "16 x 8|32 nodes × 8 GPUs|512x H100"),
    "AMD's products": table("date,qty", DATES, "128 MI300A|32 x 8 MI325X|512x AMD Instinct MI355X"),
    "nodes and their size": table("date,servers,GPUs per server", DATES, "16 32 128", "8 8 4"),
    "nodes and GPUs": table("date,nodes,gpus", DATES, "16 32 64", GPUS),
    "a row's total": table("date,nodes,GPUs/node,total GPUs", DATES, "16 32 64", "8 8 8", GPUS),
    "a running total too": table("date,gpus,cumulative", DATES, GPUS, "128 384 896"),
    "the model under GPU": table("date,GPU,qty", DATES, "H100 H100 H100", GPUS),
    "prices": table("date,qty,price per GPU,Power (kW)", DATES, GPUS, "45000 45000 45000", "9 9 9"),
    "a total price": table("date,qty,total", DATES, GPUS, "3200000 6400000 12800000"),
    "numbered deliveries": table("Delivery,Date,GPUs", "1 2 3", DATES, GPUS),
    "an order date": table("PO date,ETA,gpus", EARLIER, DATES, GPUS),
    "week and date agree": table("week,date,gpus", "4 10 16", DATES, GPUS),
    "calendar week and date": table("week,date,gpus", "41 47 53", DATES, GPUS),
    "ISO weeks": table("week,gpus", "2026-W41|CW47/2026|W53 2026", GPUS),
    "a year column": table("Year,KW,gpus", "2026 2026 2026", "41 47 53", GPUS),
    "Excel's days": table("date,gpus", "46300 46342 46384", GPUS),
    "short years": table("date,gpus", "5/10/26 16/11/26 28/12/26", GPUS),
    "a zone": table("date,gpus", DATES.replace("05", "05T00:00+09:00"), GPUS),
    "a network's name": table("date,gpus,network", DATES, GPUS, "NDR NDR RoCE"),
    "a late stage": table("date,gpus,Optics ETA", EARLIER, GPUS, DATES),
    "cancelled": table("date,gpus,status", DATES, GPUS, "ok ok ok") + "2026-10-12,999,Cancelled",
    "cancelled in a note": table("date,gpus,notes", DATES, GPUS, "||") + "TBD,9,CANCELED - see PO",
    "a tick for cancelled": table("date,gpus,cancelled", DATES, GPUS, "no||") + "2026-10-12,9,x",
    "weeks with nothing": "week,gpus\n3,0\n4,128\n5,-\n10,256\n16,512\n17,TBD",
    "sections and subtotals": "lot,date,gpus\nPhase 1,,\na,2026-10-05,128\nb,2026-11-16,256\n"
    "Phase 1 total,,384\nc,2026-12-28,512\n,Total GPUs,896\n* Subject to change,,\n",
    "fixed width": "date       gpus\n---------- ----\n" + table("", DATES, GPUS, separator="  "),
}


@pytest.mark.parametrize("way", SAME)
def test_it_gives_the_clean_files_plan(plan, way):
    assert deliveries(plan(SAME[way])) == CLEAN


ASKED = {
    "shipped or arrived": (table("Ship date,ETA,gpus", EARLIER, DATES, GPUS), "--map date=ETA"),
    "an unknown date": (table("date,Go-live,gpus", EARLIER, DATES, GPUS), "--map date=Go-live"),
    "a vague revision": (table("date,revised,gpus", DATES, "|Q2 2027|", GPUS), "--map date=date"),
    "revised here and there": (
        table("Promised,Revised,gpus", "2026-10-05 2026-11-01 2026-12-28", "|2026-11-16|", GPUS),
        "--map date=Revised,Promised",
    ),
    "revised to TBD": (table("date,revised,gpus", DATES, "|TBD|", GPUS), "--map date=date"),
    "week against date": (table("week,date,gpus", "1 2 3", DATES, GPUS), "--map date=date"),
    "two of one header": (table("date,date,gpus", EARLIER, DATES, GPUS), "--map 'date=#2'"),
    "two rows of header": (
        table("Lot,Date,,GPUs\n,Promised,Actual,", "a b c", EARLIER, DATES, GPUS),
        "--map 'date=Date Actual'",
    ),
    "ordered or delivered": (
        table("date,Ordered,Delivered", DATES, "256 256 512", GPUS),
        "--map gpus=Delivered",
    ),
    "quantity or GPUs": (table("date,gpus,qty", DATES, "8 8 8", GPUS), "--map gpus=qty"),
    "nodes": (table("date,nodes", DATES, "16 32 64"), "--gpus-per-node 8"),
    "nodes in a cell": (
        table("date,qty", DATES, "128 GPUs|32 nodes|512 GPUs"),
        "--gpus-per-node 8",
    ),
    "a quantity of servers": (
        table("date,item,qty", DATES, "HGX server|HGX server|HGX server", "16 32 64"),
        "--map nodes=qty --gpus-per-node 8",
    ),
    "GPUs of one node": (
        table("date,nodes,gpus", DATES, "16 32 64", "8 8 8"),
        "--map gpus_per_node=gpus",
    ),
    "a total that is the last row": (
        table("date,gpus", DATES, "128 384 896") + "Total,896",
        "--map cumulative=gpus",
    ),
    "GPUs online": (
        table("date,GPUs online", DATES, "128 384 896"),
        "--map 'cumulative=GPUs online'",
    ),
    "calendar weeks": (table("KW,gpus", "41 47 53", GPUS), "--year 2026"),
    "the year first": (table("date,gpus", "26-10-05 26-11-16 26-12-28", GPUS), "--year-first"),
    "kilowatts": (table("date,gpus,power", DATES, GPUS, "90 180 360"), "--map power=none"),
    "kilograms": (table("date,gpus,weight", DATES, GPUS, "900 900 900"), "--map speed=none"),
    "a lot twice": (
        table("lot,date,gpus", "a b c", DATES, GPUS) + "c,2026-12-01,512",
        "--skip-row",
    ),
    "no date": (table("date,gpus", DATES, GPUS) + ",64", "--skip-row 5"),
}


@pytest.mark.parametrize("way", ASKED)
def test_it_asks_and_its_flag_settles_it(plan, way):
    text, flags = ASKED[way]
    asked = plan(text)
    assert (asked.code, flags in asked.err) == (2, True), asked.err
    flags += " 5" * flags.endswith("--skip-row")
    assert deliveries(plan(text, flags)) == CLEAN


def test_a_count_may_come_from_the_first_column_that_has_one(plan):
    text = table("date,Ordered,Delivered", DATES, "256 256 512", "128||")
    assert deliveries(plan(text, "--map gpus=Delivered,Ordered")) == CLEAN


@pytest.mark.parametrize(
    ("header", "cell"),
    [("notes", "now expected 2027-01-15"), ("status", "Not going ahead"), ("Power ready", "TBD")],
)
def test_a_row_in_doubt_is_pointed_out(plan, header, cell):
    assert "Row 2 " in plan(f"date,gpus,{header}\n2026-10-05,256,{cell}").err


def test_a_phase_may_have_two_deliveries_of_one_size(plan):
    assert deliveries(plan("phase,week,gpus\n1,4,256\n1,5,256")) == [(256, 4), (256, 5)]


def test_thousands(plan):
    text = "week;gpus;speed\n4;1.024;1,500\n5;1 024;1"
    assert "--decimal-comma" in plan(text).err
    assert deliveries(plan(text, "--decimal-comma")) == [(1024, 4), (1024, 5)]
    assert "could be 1,024" in plan("week,gpus,notes\n4,1,024\n5,512,").err


def test_calendar_weeks_run_on_into_the_next_year(plan):
    text = "week,gpus\n52,256\n2,256"
    assert "--year" in plan(text).err
    assert deliveries(plan(text, "--year 2026")) == [(256, 15), (256, 18)]


def test_a_header_may_give_the_order_of_its_dates(plan):
    assert deliveries(plan("Date (mm/dd/yyyy),gpus\n10/05/2026,256")) == [(256, 4)]


def test_two_tables_are_not_read_as_one(plan):
    assert "two tables" in plan("date,gpus\n2026-10-05,128\n\nlot,date,gpus\na,2026-11-16,256").err


def test_it_says_what_it_used_and_what_it_left_out(plan):
    ran = plan(
        "Acme Corp\nLot,ETA,Qty,Status,Contact,\na,2026-10-05,256,on hold,Jo,call\n"
        "b,2026-11-16,64,cancelled,,\nc,TBD,32,,,\nTotal,,999\nLot c slips to March\n"
    )
    assert deliveries(ran) == [(256, 4), (32, None)]
    said = ran.json["schedule"]
    assert said["columns"] == {"date": "ETA", "gpus": "Qty", "name": "Lot", "status": "Status"}
    assert said["columns_left_out"] == ["Contact", "#6"]
    assert {each["reason"]: each["rows"] for each in said["rows_left_out"]} == {
        "above the header": [1],
        "cancelled": [4],
        "totals or remarks": [6, 7],
    }
    for words in (
        *("'ETA' as date", "Not read: Contact", "Lot c slips to March", "says 'on hold'"),
        *("Row 5 has no date yet", "a total of 999, but the rows that were read add up to 288"),
    ):
        assert words in ran.err


def test_a_workbook_with_merged_hidden_and_struck_out_parts(plan):
    book = openpyxl.Workbook()
    sheet, old = book.active, book.create_sheet("Old")
    day = datetime.date(2026, 10, 5)
    for row in (["Date", "GPUs"], [day, 128], [None, 256], [day, 999], [day, 512]):
        sheet.append(row)
        old.append(row)
    old.sheet_state = "hidden"
    sheet.merge_cells("A2:A3")
    sheet["A4"].font = sheet["B4"].font = Font(strike=True)
    sheet.row_dimensions[5].hidden = True
    ran = plan(book)
    assert deliveries(ran) == [(128, 4), (256, 4), (512, 4)]
    for words in ("and not Old (hidden)", "(struck out): 4", "read like the others: 5"):
        assert words in ran.err
    sheet.merge_cells("B2:B3")
    assert deliveries(plan(book)) == [(128, 4), (512, 4)]
