"""`gputui history warranty`."""

import csv
import io
import time
import zipfile

import pytest

from gputui.core.artifacts import Artifact
from gputui.core.model import KernelEvent, KernelMessage
from gputui.core.telemetry import GpuIdentity
from gputui.core.text import DAY_S
from gputui.history.warranty import write_bundle
from gputui.store.records import Observations
from tests.support.footage import XID_79, finish, started
from tests.support.histories import fault, on, stay, store

XID = "NVRM: Xid (PCI:0000:18:00): 64, remapping failed"


@pytest.fixture(autouse=True)
def site(make_site, tmp_path, monkeypatch):
    """The part 007 fails in n1, moves to n2 on day 50, and fails there too."""
    monkeypatch.chdir(tmp_path)
    site = make_site()
    stays = [
        stay("007", "n1", 0, 50, slot="a", part_number="692-1", warranty_ends_at=on(1000)),
        stay("008", "n1", 50, 100, slot="a"),
        stay("007", "n2", 50, 100, slot="a"),
    ]
    faults = [
        fault("n1", 10, 11, "hbm", serial="007", rule="xid-64", summary="=1+1 <b>remap</b>"),
        fault("n2", 60, None, "hbm", serial="007", rule="xid-48", summary="double-bit error"),
    ]
    store(site, faults, stays)
    event = KernelEvent("boot", "kmsg", 1, on(10), KernelMessage("xid", 64, None, XID))
    site.store.record(Observations(events=[("n1", event)]), on(10))
    with site.store.audited([]):
        for node, day in (("n1", 10.1), ("n2", 55), ("n1", 70)):
            site.store.repairs.begin(node, f"T-{day}", on(day))
            exhibit = Artifact(node, on(day), "nvidia-bug-report", False, "sudo", "", 1)
            site.store.collected.insert(exhibit, f"day {day}".encode())
    return site


def unpacked(ran):
    with zipfile.ZipFile(ran.json["path"]) as bundle:
        return {name: bundle.read(name).decode() for name in bundle.namelist()}


def column(text, name):
    return [row[name] for row in csv.DictReader(io.StringIO(text))]


def test_a_parts_bundle_follows_it_from_node_to_node(invoke):
    ran = invoke("history", "warranty", "007", "--json", "--read-only")
    claim, files = ran.json, unpacked(ran)
    assert (claim["kind"], claim["incidents"], claim["rma_candidate"]) == ("part", 2, True)
    assert claim["parts"][0]["points_to"] == "part"
    assert "RMA candidate: 007" in files["report.md"]
    assert "<b>" not in files["report.md"]
    assert column(files["incidents.csv"], "detail")[0].startswith("'=1+1")
    assert column(files["placements.csv"], "Node") == ["n1", "n2"]
    assert column(files["swaps.csv"], "Fitted") == ["008"]
    assert column(files["parts.csv"], "Days in service") == ["100.0"]
    assert XID in files["kernel/n1-1.log"]
    # What befell n1 after the part had left is not its evidence.
    assert column(files["repairs.csv"], "Ticket") == ["T-10.1", "T-55"]
    assert [files[name] for name in files if "collected/" in name] == ["day 10.1", "day 55"]
    missing = {gap["item"]: gap["why"] for gap in claim["missing"]}
    assert "before the last incident" in missing["nvidia-bug-report.sh's output, from n2"]
    assert {
        "The delivery date",
        "Temperature and power at the time",
        "The field diagnostic's log",
    } <= missing.keys()
    assert missing.keys().isdisjoint({"The part number", "The warranty's end"})


async def test_the_bundle_has_the_failed_gpus_last_readings(make_fleet, tmp_path):
    fleet = started(make_fleet("m1"))
    fleet["m1"].read(0, power_w=655, temperature_c=81)
    await fleet.run_for(5)
    fleet["m1"].log(XID_79)
    await fleet.run_for(3)
    await finish(fleet)
    bundle = write_bundle(fleet.site, "m1-0", False, tmp_path)
    with zipfile.ZipFile(bundle.path) as files:
        [row] = csv.DictReader(io.StringIO(files.read("telemetry.csv").decode()))
        assert "Temperature" not in files.read("missing.csv").decode()
    assert [row[n] for n in ("Serial", "GPU °C", "Power W")] == ["m1-0", "81", "655"]


@pytest.mark.parametrize(
    ("detail", "met"),
    [("XID 64 again", True), ("Xid (PCI:0:1:0): 64, x", True), ("Xid 640", False)],
)
def test_an_imported_row_that_tells_of_xid_64_meets_a_criterion(invoke, site, detail, met):
    store(site, [fault("n9", 5, serial="009", summary=detail)])
    assert invoke("history", "warranty", "009", "--json").json["rma_candidate"] is met


def test_a_part_that_failed_just_after_its_neighbour_still_has_its_incident(invoke, site):
    store(site, [fault("n1", 10.01, None, "hbm", serial="009", rule="xid-64")])
    claim = invoke("history", "warranty", "009", "--json").json
    assert (claim["incidents"], [met["part"] for met in claim["criteria"]]) == (1, ["009"])
    assert "failed only in n1" in claim["parts"][0]["verdict"]


def test_incidents_that_name_no_part_are_pointed_out(invoke, site):
    store(site, [fault("n1", 20), fault("n1", 70), fault("n1", 80)])
    claim = invoke("history", "warranty", "008", "--json").json
    assert claim["conclusion"].startswith("No incident names it")
    assert any("in 2 incidents on its node" in gap["item"] for gap in claim["missing"])


def test_other_faults_make_no_rma_candidate(invoke):
    assert "None of the vendor's memory criteria" in invoke("history", "warranty", "n2").out
    assert "No incident is on record" in invoke("history", "warranty", "008").out
    invoke("history", "dismiss", 1, "--reason", "a test")
    assert not invoke("history", "warranty", "007", "--json").json["rma_candidate"]


def test_a_batchs_bundle_has_its_serials_exposure_and_stratified_ratio(invoke, site):
    stays, faults = [], []
    for batch, failures in (("a/b", 6), ("good", 1)):
        for rack in ("r1", "r2"):
            for number in range(10):
                name = f"{batch[0]}{rack}n{number}"
                stays.append(stay(f"S{name}", name, batch=batch, rack=rack))
                faults += [fault(name, 5 + number, serial=f"S{name}")] * (number < failures)
    store(site, faults, stays)
    for arguments in (["--batch", "a/b"], ["a/b"]):
        ran = invoke("history", "warranty", *arguments, "--json")
        batch, files = ran.json["batch"], unpacked(ran)
        assert (batch["failures"], batch["exposure_days"], batch["stratified"]) == (12, 2000, True)
        assert batch["against_rest"]["value"] == pytest.approx(6)
        assert column(files["parts.csv"], "Failures") == ["1"] * 12 + ["0"] * 8
        assert "rack by rack (Mantel-Haenszel, 95%): 6×" in files["report.md"]


def test_no_file_is_overwritten(invoke, tmp_path):
    paths = {invoke("history", "warranty", "007", "--json").json["path"] for _ in range(2)}
    assert len(paths) == 2
    (tmp_path / "mine.zip").write_text("mine")
    ran = invoke("history", "warranty", "007", "--output", "mine.zip")
    assert (ran.code, (tmp_path / "mine.zip").read_text()) == (2, "mine")
    assert "exists already" in ran.err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "Name the subject"),
        (["007", "--batch", "b"], "Name the subject"),
        (["N1"], "Did you mean 'n1'?"),
        (["--batch", "007"], "No batch '007'"),
        (["007", "-o", "nowhere/claim.zip"], "No such file or directory"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(invoke, tmp_path, arguments, said):
    ran = invoke("history", "warranty", *arguments)
    assert (ran.code, list(tmp_path.glob("*.zip"))) == (2, [])
    assert said in ran.err


def query_of(*gpus):
    """`nvidia-smi -q` of a GB200, whose GPUs have a serial for each two."""
    return "Driver Version : 580.95\n" + "".join(
        f"GPU 00000000:{bus}:00.0\n    Serial Number : {serial}\n    GPU UUID : GPU-{bus}\n"
        f"    Remapped Rows\n        Remapping Failure Occurred : {failed}\n"
        for bus, serial, failed in gpus
    )


@pytest.mark.parametrize("failed", [("Yes", "No"), ("No", "Yes"), ("No", "No")])
def test_either_gpu_of_a_board_makes_it_a_candidate_and_it_is_one_part(invoke, site, failed):
    gpus = [("29", "165", failed[0]), ("3F", "165", failed[1]), ("9C", "166", "Yes")]
    identities = [GpuIdentity(f"GPU-{bus}", s, pci=f"0000:{bus}:00.0") for bus, s, _ in gpus]
    site.store.record(Observations(gpus={"gb1": tuple(identities)}), time.time() - 10 * DAY_S)
    with site.store.audited([]):
        exhibit = Artifact("gb1", time.time() - 60, "nvidia-smi", False, "", "", 1)
        site.store.collected.insert(exhibit, query_of(*gpus).encode())
    ran = invoke("history", "warranty", "165", "--json")
    files = unpacked(ran)
    assert [met["part"] for met in ran.json["criteria"]] == ["165"] * ("Yes" in failed)
    assert column(files["gpus.csv"], "Remapping Failure Occurred") == list(failed)
    assert column(files["gpus.csv"], "Serial") == ["165", "165"]
    assert column(files["parts.csv"], "Days in service") == ["10.0"]
    if "Yes" in failed:
        assert f"00000000:{gpus[failed.index('Yes')][0]}:00.0" in files["criteria.csv"]


def test_an_amd_parts_claim_has_amds_criteria_and_asks_for_amds_evidence(site, invoke):
    limit = fault("m1", 10, 11, "hbm", serial="A1", rule="bad-page-limit", summary="at its limit")
    store(site, [limit], [stay("A1", "m1", 0, 50, model="AMD Instinct MI300X")])
    ran = invoke("history", "warranty", "A1", "--json")
    report = unpacked(ran)["report.md"]
    assert "RMA candidate: A1" in report
    assert "Counters, links and firmware (amd-smi), from m1" in report
    assert not any(word in report.lower() for word in ("nvidia", "dcgm"))
