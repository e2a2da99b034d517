"""A fresh install of the wheel, with the newest dependencies, under each Python that we claim."""

import json
import subprocess
import tomllib

import pytest

from gputui.core import config
from tests.support.needs import ROOT, need_path
from tests.support.tmux import Tmux
from tests.support.waiting import until
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
VERSIONS = [
    classifier.rpartition(" ")[2]
    for classifier in PROJECT["classifiers"]
    if classifier.startswith("Programming Language :: Python :: 3.")
]
# With no torch, a job can only mark its steps itself.
JOB = """
import sys
from gputui.training import timings
for _ in range(5):
    with timings.phase("dataloader"):
        pass
    timings.step()
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel") / "source")


@pytest.fixture(params=VERSIONS)
def python(request, wheel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the checkout must not be on the path
    base = need_path(ROOT / f".tools/python{request.param}/bin/python")
    python = tmp_path / "venv/bin/python"
    subprocess.run([base, "-m", "venv", "--without-pip", "venv"], check=True)
    install = ["install", "--quiet", "--no-compile", wheel]
    subprocess.run([base, "-m", "pip", "--python", python, *install], check=True)
    return python


@pytest.fixture
def tmux(tmp_path_factory):
    tmux = Tmux(tmp_path_factory.mktemp("tmux") / "socket")
    yield tmux
    tmux.run("kill-server")


def test_the_oldest_python_tested_is_the_oldest_allowed():
    assert PROJECT["requires-python"] == f">={VERSIONS[0]}"


@pytest.mark.timeout(600)
def test_the_demo_the_agent_and_the_hook_work(python, tmux, hardware, monkeypatch):
    then_say_status = ("sh", "-c", '"$@"; echo "ended with $?"; exec cat', "sh")
    tmux.start("demo", "--size", 6, python=python, wrapper=then_say_status)
    tmux.shows("❯ ✖")
    tmux.press("d", "y")
    tmux.shows("drained")
    tmux.press("q")
    tmux.shows("ended with")
    assert tmux.run("capture-pane", "-p").strip() == "ended with 0"

    hardware.launch_with(f"{python} -W error::DeprecationWarning")
    config.site_file().write_text(f'[fleet]\npython = "{hardware.launcher}"')
    (shared_memory := hardware.folder / "root/dev/shm").mkdir(parents=True)
    monkeypatch.setenv("GPUTUI_TIMINGS_DIR", str(shared_memory / "gputui"))
    gputui = [python, "-m", "gputui"]

    def answer(*arguments):
        command = [*gputui, *arguments, "-w", "localhost", "--window", "0", "--json"]
        ran = subprocess.run(command, capture_output=True, text=True)
        assert not ran.stderr
        return json.loads(ran.stdout)

    [node] = answer("status")["nodes"]
    assert (node["state"], len(node["gpus"])) == ("ok", 8)

    command = [*gputui, "run", "--job", "marked", "--", python, "-W", "error", "-c", JOB]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as job:
        job.stdout.readline()
        until(lambda: "marked" in [each["name"] for each in answer("jobs")["jobs"]])
        assert job.communicate()[1] == b""
