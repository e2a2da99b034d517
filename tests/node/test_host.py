import pytest

from gputui.node.files import Files
from gputui.node.host import Host
from gputui.node.processes import job_of_cgroup
from gputui.node.rates import Rate
from gputui.node.wire import HostMetric


@pytest.fixture
def host(hardware):
    return Host(Files(str(hardware.folder / "root")))


def test_cpu_is_the_share_of_ticks_between_samples(hardware, host):
    hardware.write("/proc/stat", "cpu  100 0 100 700 100 0 0 0 50 0\ncpu0 1 2 3")
    assert HostMetric.CPU_PCT not in host.sample()
    hardware.write("/proc/stat", "cpu  150 0 110 730 110 0 0 0 99 0\ncpu0 1 2 3")
    values = host.sample()
    assert (values[HostMetric.CPU_PCT], values[HostMetric.IOWAIT_PCT]) == (60, 10)


def test_partitions_are_not_counted_beside_their_disk(hardware, host):
    for partition_sectors in (0, 10**9):
        rows = ["259 0 nvme0n1 0 0 5 0 0 0 5", f"259 1 nvme0n1p1 0 0 {partition_sectors} 0 0 0 0"]
        hardware.write("/proc/diskstats", "\n".join(rows))
        values = host.sample()
    assert values[HostMetric.DISK_READ_MBS] == 0


def test_an_odd_file_costs_its_own_values(hardware, host):
    hardware.write("/proc/stat", "cpu what")
    hardware.write("/proc/meminfo", "MemTotal: 2048 kB\nMemAvailable: 1024 kB")
    assert host.sample()[HostMetric.RAM_USED_MIB] == 1


def test_gpus_on_the_bus_leave_out_switches_and_guests(hardware, host):
    for address, kind, driver in (
        ("a", 0x030200, "nvidia"),
        ("b", 0x068000, ""),
        ("c", 0x030200, "vfio-pci"),
    ):
        for name, text in (
            ("vendor", "0x10de"),
            ("class", hex(kind)),
            ("uevent", f"DRIVER={driver}"),
        ):
            hardware.write(f"/sys/bus/pci/devices/{address}/{name}", text)
    assert host.describe()["gpus_on_bus"] == 1


def test_a_counter_that_was_reset_gives_no_negative_rate():
    rate = Rate()
    assert [rate.update(total) is None for total in (100, 200, 5, 10)] == [True, False, True, False]


@pytest.mark.parametrize(
    ("cgroup", "job"),
    [
        ("4:memory:/slurm/uid_1000/job_17/step_0\n3:cpu:/", "17"),
        ("0::/system.slice/slurmstepd.scope/job_4711/step_batch/user/task_0", "4711"),
        ("0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0", "s5K1KKYAYG5D00"),
        ("0::/user.slice/user-1000.slice/session-3.scope", None),
    ],
)
def test_job_of_cgroup(cgroup, job):
    assert job_of_cgroup(cgroup) == job
