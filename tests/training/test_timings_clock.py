"""The GPU's clock, on a faked device that has no way to be synchronised."""

import uuid
from types import SimpleNamespace

import pytest

from gputui.training.hook.gputui_timings.clocks import Captures, CudaClock, gpu_name
from gputui.training.hook.gputui_timings.ledger import Ledger
from tests.training.fake_cuda import FakeCuda


class Loop:
    def __init__(self):
        self.cuda, self.ledger = FakeCuda(), Ledger()
        self.clock = CudaClock(self.cuda, 0, Captures())

    def step(self):
        """Queues 2 ms of copy and 8 ms of work."""
        self.clock.mark(self.ledger.begin, "pcie")
        self.cuda.enqueue(2)
        self.clock.mark(self.ledger.end)
        self.cuda.enqueue(8)
        self.clock.mark(self.ledger.step)
        self.clock.follow_step()

    def totals(self):
        report = self.ledger.report()
        return pytest.approx((report["steps"], report["wall_s"], report.get("pcie_s", 0)), abs=1e-6)


def test_the_host_runs_ahead_and_the_times_are_the_gpus():
    loop = Loop()
    for _ in range(101):
        loop.step()
    assert loop.totals() == (0, 0, 0)
    loop.cuda.run()
    loop.clock.follow_step()
    assert loop.totals() == (101, 1.0, 0.2)


def test_events_are_used_again():
    loop = Loop()
    for _ in range(1000):
        loop.step()
        loop.cuda.run(leave=5)
    assert loop.ledger.report()["steps"] == 998
    assert loop.cuda.events_made <= 10


def test_a_stuck_gpu_is_found_in_the_phase_where_it_stopped():
    loop = Loop()
    for _ in range(3):
        loop.step()
    loop.cuda.run(leave=9)
    loop.clock.catch_up()
    assert (loop.ledger.report()["steps"], loop.ledger.phase) == (1, "pcie")


def test_a_graph_capture_meets_no_event():
    loop = Loop()
    loop.step()
    loop.cuda.capturing = True
    for _ in range(100):
        loop.clock.mark(loop.ledger.step)
        loop.clock.follow_step()
        loop.clock.catch_up()
    assert loop.cuda.events_made == 3
    loop.cuda.capturing = False
    loop.cuda.run()
    loop.clock.follow_step()
    assert loop.ledger.report()["steps"] == 101


def test_a_gpu_that_fails_while_the_host_waits_is_reported_by_the_heartbeat():
    loop, errors = Loop(), []
    loop.clock = CudaClock(loop.cuda, 0, Captures(), errors.append)
    loop.step()
    loop.clock.mark(loop.ledger.begin, "collective")
    loop.cuda.error = "CUDA error: unspecified launch failure"
    loop.clock.catch_up()
    assert ([*map(str, errors)], loop.ledger.phase) == ([loop.cuda.error], "collective")


def test_a_backward_pass_that_is_timed_whole_waited_for_what_exceeds_its_computing():
    ledger = Ledger()
    ledger.step(0)
    ledger.backward_began(1)
    ledger.backward_computed(4)
    for began, ended in ((10, 15), (20, 22)):
        ledger.begin(began, "collective", is_backward=True)
        ledger.end(ended)
    ledger.step(30)
    assert ledger.report()["collective_s"] == 2


@pytest.mark.parametrize(
    ("hip", "given", "expected"),
    [
        (None, {"uuid": "0ab-2"}, "GPU-0ab-2"),
        ("7.1", {"uuid": uuid.UUID(bytes=b"00c0ffee00c0ffee")}, "GPU-00c0ffee00c0ffee"),
        ("7.1", {"uuid": uuid.UUID(bytes=b"XX".ljust(16, b"\0"))}, None),
        ("7.1", {"pci_domain_id": 0, "pci_bus_id": 0x9D, "pci_device_id": 0}, "0000:9d:00.0"),
    ],
)
def test_a_gpu_is_named_as_the_agent_names_it(hip, given, expected):
    cuda = SimpleNamespace(get_device_properties=lambda device: SimpleNamespace(**given))
    assert gpu_name(SimpleNamespace(cuda=cuda, version=SimpleNamespace(hip=hip)), 0) == expected
