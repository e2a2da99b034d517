"""What a buyer and a vendor need on paper: thresholds, versions, the order and a place to sign."""

import csv
import html
import io
import re
import shutil

import pytest
from msgspec import structs

from gputui.burnin.check import Limit, PeerRule, against_peers
from gputui.burnin.reports import render
from gputui.burnin.reports.order import Order, order_of
from gputui.burnin.thresholds import with_floors
from gputui.core.check_results import Adapter, Hardware
from gputui.core.config import Tranche
from gputui.core.model import Component
from gputui.core.telemetry import GpuIdentity
from tests.support.needs import ROOT
from tests.ui.made_up_runs import made_up_run

on_paper = pytest.mark.parametrize("format", ["md", "html"])


def rows(record, format, order=Order()):  # noqa: B008
    report = render(record, format, order)
    if format == "md":
        lines = (line for line in report.replace("\\", "").splitlines() if line.startswith("| "))
        return [line[2:-2].split(" | ") for line in lines if "---" not in line]
    return [
        [
            html.unescape(re.sub("<.*?>", "", cell))
            for cell in re.findall("<t[dh][ >].*?</t[dh]>", row)
        ]
        for body in re.findall("<thead>.*?</table>", report, re.DOTALL)
        for row in re.findall("<tr>.*?</tr>", body)
    ]


@pytest.fixture
def record():
    record = made_up_run(4)
    rates = {node: {gpu: {"tflops": 660} for gpu in range(8)} for node in record.run.nodes}
    rates["n003"][5]["tflops"] = 593.9
    stress = [r.but(gpu_metrics=rates[r.node], faults=()) for r in record.results[:4]]
    stress = against_peers(stress, (), [PeerRule("tflops", "TFLOP/s", Component.GPU)])
    others = (r.but(floors={"peak_tflops": 300}) for r in record.results[4:])
    record.results[:] = map(with_floors, [*stress, *others])
    return record


@on_paper
def test_a_figure_stands_beside_its_threshold_with_the_digits_that_decide(record, format):
    table = rows(record, format)
    figure = ["Sustained compute (TFLOP/s)", "593.9", "≥ 594", "Peers: 90% of 660 (their median)"]
    assert ["stress", *figure, "✖ 31 of 32", "n003 GPU 5"] in table
    assert ["n003 GPU 5", "SN-n003-5", "stress", *figure] in table
    assert ["n003", "✖ 593.9 < 594", "410 ≥ 300"] in table
    assert "not recorded" not in render(record, format)


def test_markdown_and_html_have_the_same_tables(record):
    assert rows(record, "md") == rows(record, "html")


def test_csv_has_each_threshold(record):
    found = csv.DictReader(io.StringIO(render(record, "csv")))
    (row,) = (row for row in found if row["met"] == "False")
    assert (row["serial"], row["threshold"], row["source"]) == ("SN-n003-5", "594.0", "peers")


def test_of_two_limits_from_one_source_the_stricter_is_kept(record):
    result = record.results[0].but(thresholds=())
    for least in (5, 9, 7):
        result = result.judged_by(Limit(least, "peers").floor("rate", 8))
    assert [(each.limit, each.met) for each in result.thresholds] == [(9, False)]


@on_paper
def test_versions_and_serials_are_in_the_open_and_unknown_is_unknown(record, format):
    gpus = [GpuIdentity(model="H100", firmware="96.1", serial=f"S{n}") for n in range(8)]
    gpus[3] = GpuIdentity(model="H100", firmware="96.0", uuid="GPU-3")
    record.gpus.update(n001=tuple(gpus), n002=())
    adapters = (Adapter("mlx5_0", "28.39"), Adapter("mlx5_1", "28.39"), Adapter("mlx5_2"))
    record.hardware["n001"] = Hardware("ok", "550.54", adapters=adapters)
    table = rows(record, format)
    versions = ["550.54", "7 × 96.1; 96.0 on GPU 3", "2 × 28.39; unknown on mlx5_2"]
    assert ["n001 (1)", "8 × H100", *versions] in table
    assert ["n002 (1)", *["unknown"] * 4] in table
    assert ["n001", "S0", "S1", "S2", "unknown (UUID GPU-3)", "S4", "S5", "S6", "S7"] in table
    assert "<details" not in render(record, format)


def test_the_order_comes_from_the_nodes_tranches_unless_it_is_given(record):
    tranches = [
        Tranche(name="a", nodes="n[001-003]", order="PO-1", vendor="Acme", buyer="Us"),
        Tranche(name="b", nodes="n004", vendor="Acme"),
        Tranche(name="c", nodes="n005", order="PO-3"),
    ]
    order = order_of(record.run, tranches, buyer="Lab")
    assert order == Order("a (n[001-003]); b (n004)", "PO-1 (n[001-003])", "Acme", "Lab")


@on_paper
def test_both_parties_sign_under_the_tally_and_their_names_stay_text(record, format):
    report = render(record, format, Order(vendor='</style><b>"x"\n# y'))
    signed = report[report.index("Sign-off") :]
    for words in ("SIMULATED", "1 accepted, 3 rejected", "For the buyer", "For the vendor"):
        assert words in signed
    assert signed.count("Signature") == 2
    assert '<b>"x"' not in report
    assert "\n# y" not in report


def test_only_simulated_pages_are_marked_in_their_margins(record):
    real = structs.replace(record, run=structs.replace(record.run, fleet='"} </style>'))
    assert '@top-center { content: "SIMULATED' in render(record, "html")
    assert "SIMULATED" not in render(real, "html")
    assert render(real, "html").count("</style>") == 1


@on_paper
def test_a_run_from_before_thresholds_were_stored_says_so(invoke, tmp_path, format):
    shutil.copy(ROOT / "fixtures/format-1.db", tmp_path / "team.db")
    report = invoke("burnin", "report", 7, "--format", format).out
    assert "The thresholds of this run were not recorded" in report
    assert "Figures and thresholds" not in report
    assert "Sign-off" in report
