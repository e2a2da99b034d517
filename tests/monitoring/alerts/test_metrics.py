"""The endpoint over real HTTP, read by prometheus-client's parser."""

import asyncio
import contextlib
import datetime
import gzip
import socket
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gputui.monitoring.alerts.endpoint import host_and_port
from gputui.monitoring.alerts.sinks import AlertSinks
from gputui.monitoring.event_log import EventLog
from gputui.monitoring.forecast import Forecast
from tests.support.needs import ROOT
from tests.support.timed import job, run_jobs
from tests.support.waiting import eventually


def fetch(url, **headers):
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as answer:
        return gzip.decompress(answer.read()).decode() if headers else answer.read().decode()


class Page:
    def __init__(self, text):
        self.text = text
        self.samples = [s for each in text_string_to_metric_families(text) for s in each.samples]

    def find(self, name, **labels):
        # The parser adds _total to a counter's name. Prometheus itself does not.
        names = (name, f"{name}_total")
        return [s for s in self.samples if s.name in names and labels.items() <= s.labels.items()]

    def values(self, name, **labels):
        return [sample.value for sample in self.find(name, **labels)]


@contextlib.asynccontextmanager
async def serving(fleet):
    entries, forecast = [], Forecast(fleet)
    with contextlib.closing(AlertSinks(fleet.site, "0", EventLog(entries.append))) as outlets:
        tasks = [
            asyncio.create_task(each) for each in (forecast.run(), outlets.run(fleet, forecast))
        ]
        await eventually(lambda: forecast.outlook or not forecast.planned)
        yield entries[0].text
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def test_gpus_have_dcgms_names_and_what_is_not_known_is_absent(make_fleet):
    fleet = make_fleet("n[1-4]")
    fleet["n1"].set_identity(2, model='H100 "x"\\\n} 1')
    fleet["n1"].set_health(2, ecc_uncorrected=2**40 + 1)
    fleet["n1"].read(2, power_w=640.5, temperature_c=None)
    await fleet.run_for(2)
    fleet["n2"].reachable = fleet["n3"].sampling = False
    fleet["n4"].set_health(5, state="lost")
    await fleet.run_for(6)
    async with serving(fleet) as url:
        page = Page(await asyncio.to_thread(fetch, url, **{"Accept-Encoding": "gzip"}))
        with pytest.raises(urllib.error.HTTPError, match="404"):
            await asyncio.to_thread(fetch, url.removesuffix("metrics"))
    assert url.startswith("http://127.0.0.1:")
    [power] = page.find("DCGM_FI_DEV_POWER_USAGE", Hostname="n1", gpu="2")
    assert power.value == 640.5
    assert power.labels == {
        "gpu": "2",
        "UUID": "GPU-n1-2",
        "pci_bus_id": "00000000:30:00.0",
        "modelName": 'H100 "x"\\ } 1',
        "device": "nvidia2",
        "Hostname": "n1",
    }
    assert page.values("DCGM_FI_DEV_ECC_DBE_AGG_TOTAL", Hostname="n1", gpu="2") == [2**40 + 1]
    assert "\nDCGM_FI_DEV_ECC_DBE_AGG_TOTAL{" in page.text
    assert page.values("DCGM_FI_DEV_GPU_TEMP", Hostname="n1") == [64] * 7
    assert page.values("DCGM_FI_DEV_FB_USED") == page.values("gputui_node_in_service") == []
    heard = {(s.labels["Hostname"], s.labels["gpu"]) for s in page.samples if "DCGM" in s.name}
    assert heard == {(node, str(gpu)) for node in ("n1", "n4") for gpu in range(8)} - {("n4", "5")}
    assert page.values("gputui_node_up") == [1, 0, 0, 1]
    assert page.values("gputui_node_state", state="unknown") == [0, 1, 1, 0]
    [lost] = page.find("gputui_finding_since_timestamp_seconds", Hostname="n4")
    assert {"gpu": "5", "severity": "critical"}.items() <= lost.labels.items()
    assert lost.value == fleet.by_name["n4"].findings[0].since
    assert len({(s.name, str(s.labels)) for s in page.samples}) == len(page.samples)


async def test_amds_gpus_have_the_same_names_and_their_vendor(make_fleet):
    fleet = make_fleet("n[1-2]")
    fleet["n2"].fit_amd()
    await fleet.run_for(2)
    async with serving(fleet) as url:
        page = Page(await asyncio.to_thread(fetch, url))
    nvidia, amd = page.find("DCGM_FI_DEV_POWER_USAGE", gpu="2")
    assert (amd.value, amd.labels["vendor"]) == (748, "amd")
    assert nvidia.labels.keys() - {"device"} == amd.labels.keys() - {"vendor"}
    assert page.find("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", vendor="amd") == []
    fitted = [(s.labels["vendor"], s.value) for s in page.find("gputui_node_gpus")]
    assert fitted == [("nvidia", 8), ("amd", 8)]


async def test_the_label_that_names_a_node_can_be_lower_case(make_fleet):
    fleet = make_fleet("n1", metrics={"hostname_label": "hostname"})
    await fleet.run_for(2)
    async with serving(fleet) as url:
        page = Page(await asyncio.to_thread(fetch, url))
    assert page.values("gputui_node_up", hostname="n1") == [1]
    assert page.find("DCGM_FI_DEV_GPU_TEMP", hostname="n1")
    assert "Hostname" not in page.text


async def test_jobs_the_finish_and_the_recorders_health_are_told_and_documented(make_fleet):
    start = datetime.datetime.now(datetime.UTC).date() + datetime.timedelta(days=7)
    plan = {"start": start, "gpu_hours": 16 * 168 * 10, "min_gpus": 8, "efficiency": 1}
    fleet = make_fleet("n[1-2]", plan=plan, tranches=[{"name": "t1", "gpus": 16, "week": 0}])
    await run_jobs(fleet, job(["n1", "n2"], dataloader_s=0.4))
    async with serving(fleet) as url:
        page = Page(await asyncio.to_thread(fetch, url))
    [report] = fleet.jobs.reports
    share = page.values("gputui_job_share_ratio", phase="dataloader", job_name=report.key.name)
    assert share == [report.shares.dataloader]
    assert sum(page.values("gputui_job_share_ratio")) == pytest.approx(1)
    assert page.values("gputui_job_verdict", verdict="dataloader") == [1]
    [finish] = page.values("gputui_plan_finish_timestamp_seconds", estimate="projected")
    finish_day = datetime.datetime.fromtimestamp(finish + 60, datetime.UTC).date()
    assert finish_day == start + datetime.timedelta(weeks=10)
    assert page.values("gputui_recorder_storing") == [1]
    assert page.values("gputui_auto_mode", mode="off") == [1]
    assert page.values("gputui_auto_mode", mode="recover") == [0]
    assert page.values("gputui_auto_breaker_tripped") == [0]
    assert page.values("gputui_recorder_last_sample_timestamp_seconds") == [fleet.now]
    names = [line.split()[2] for line in page.text.splitlines() if line.startswith("# TYPE")]
    manual = (ROOT / "docs/reference/alerts.md").read_text()
    assert [n for n in names if f"`{n}`" not in manual and not n.startswith("process_")] == []


@pytest.mark.parametrize(
    ("listen", "address"),
    [
        ("9477", ("127.0.0.1", 9477)),
        (":9477", ("127.0.0.1", 9477)),
        ("0.0.0.0:1", ("0.0.0.0", 1)),
        ("[::1]:9477", ("::1", 9477)),
    ],
)
def test_it_listens_on_loopback_unless_a_host_is_given(listen, address):
    assert host_and_port(listen) == address


def test_a_port_in_use_or_no_port_gets_one_message(invoke):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for listen, advice in (
            (port, f"Cannot listen on 127.0.0.1:{port}: the port is in use."),
            ("65536", "Give PORT or HOST:PORT"),
            ("localhost", "Give PORT or HOST:PORT"),
            ("", "Give PORT or HOST:PORT"),
        ):
            ran = invoke("record", "-w", "localhost", "--listen", listen)
            assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1)
            assert advice in ran.err
