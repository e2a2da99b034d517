import os
import sys

import pytest

from gputui.demo import launch

_DANGEROUS = ("sudo", "reboot", "shutdown", "systemctl", "nvidia-smi", "scontrol", "ipmitool")


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """The file that appears if anything runs a program that could change this host."""
    (tmp_path / "traps").mkdir()
    for name in _DANGEROUS:
        (trap := tmp_path / "traps" / name).write_text(f"#!/bin/sh\necho $0 >> {tmp_path}/ran\n")
        trap.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}/traps:{os.environ['PATH']}")
    return tmp_path / "ran"


@pytest.fixture
def early_faults(tmp_path, monkeypatch):
    """The server's clock starts a minute on, so that every scripted fault has begun."""
    (tmp_path / "server.py").write_text(
        "import runpy, time\n"
        "from gputui.demo import scenario\n"
        "story = scenario._scenario()\n"
        "for fault in story['faults'] + story['amd']['faults']:\n"
        "    fault['at_s'] -= 60\n"
        f"runpy.run_module({launch.SERVER_MODULE!r}, run_name='__main__')\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    monkeypatch.setattr(launch, "SERVER_MODULE", "server")
