import array
import contextlib
import math
import subprocess

import pytest

from gputui.core.telemetry import Health, Inventory, KernelLines, Xids
from gputui.fleet import payload
from gputui.fleet.stream import Sample, StreamDecoder
from gputui.node import bootstrap
from gputui.node.wire import GpuMetric, HostMetric


class RunningAgent:
    def __init__(self, process):
        self.process = process
        self.decoder = StreamDecoder()
        self.inventory = self.health = self.sample = None
        self.kernel_lines, self.xids, self.samples = [], [], 0

    def read_until(self, condition):
        while not (self.sample and condition()):
            line = self.process.stdout.readline()
            assert line, "the agent ended"
            for message in self.decoder.feed(line):
                self._take(message)
            assert self.decoder.garbled_lines == 0, line
            # Reports come ahead of their tick's sample, so look only once that is in.
            if line.startswith(b"{"):
                self.sample = None
        return self

    def _take(self, message):
        match message:
            case Inventory():
                self.inventory = message
            case Health():
                self.health = message
            case KernelLines():
                self.kernel_lines += message.lines
            case Xids():
                self.xids += message.events
            case Sample():
                values = array.array("f", message.row)
                self.sample = [None if math.isnan(v) else round(v, 3) for v in values]
                self.samples += 1

    def settled(self):
        return self.read_until(
            lambda: self.health.driver != "starting" and "slow" not in self.states
        )

    def tell(self, word):
        self.process.stdin.write(word)
        self.process.stdin.flush()

    @property
    def states(self):
        return [gpu.state for gpu in self.health.gpus]

    def gpu(self, index):
        values = self.sample[len(HostMetric) + index * len(GpuMetric) :]
        return {metric.name.lower(): values[metric] for metric in GpuMetric}

    def host(self, name):
        return self.sample[HostMetric[name.upper()]]


@pytest.fixture
def start(hardware):
    with contextlib.ExitStack() as stack:

        def start(command=None, lease_s=600, paused=False, ignored=(), **chosen):
            command = command or [hardware.launcher, *bootstrap.python_arguments("agent")]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(process)
            agent = RunningAgent(process)
            settings = payload.settings_line(
                lease_s=lease_s,
                paused=paused,
                ignored_adapters=list(ignored),
                **{"interval_s": 0.05, "packed": True, **chosen},
            )
            agent.tell(payload.program() + settings)
            return agent

        yield start
