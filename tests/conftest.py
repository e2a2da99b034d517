import asyncio
import gc
import io
import json
import os
import subprocess
import sys
import textwrap
from typing import NamedTuple

import hypothesis
import pytest

from gputui import cli
from gputui.actions.site import Site
from gputui.burnin.control import RunControl
from gputui.burnin.suites import single_check
from gputui.core import config, hostlist
from tests.support import fast, servers
from tests.support.hardware import QUICK_START, STARTUP, Hardware
from tests.support.needs import need_program
from tests.support.scripted import ScriptedFleet

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    os.environ.update(QUICK_START)
    gc.set_threshold(200_000)


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="leave out servers, torch and slow tests")


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("fast") and fast.leaves_out_file(collection_path)) or None


def pytest_collection_modifyitems(config, items):
    """Tests that ask for extra time start first, so that no worker is left alone with one."""
    if config.getoption("fast"):
        items[:] = [item for item in items if not fast.leaves_out_test(item)]
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_collection_finish(session):
    if session.config.getoption("fast") and "torch" in sys.modules:
        pytest.exit("A test imports torch. Name what it imports in tests/support/fast.py.", 1)
    gc.freeze()  # or each full collection would walk over torch


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """No test sees the user's config, database or ssh-agent, or this machine's scheduler."""
    for name in ("GPUTUI_CONFIG", "GPUTUI_DB", "SSH_AUTH_SOCK", "NO_COLOR", "SUDO_USER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    monkeypatch.setenv("SLURM_CONF", os.devnull)
    for name in ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "KUBERNETES_MASTER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("KUBECONFIG", os.devnull)  # were it unset, ~/.kube/config would be read
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "kube"))
    monkeypatch.setenv("GPUTUI_SITE_CONFIG", str(tmp_path / "site.toml"))


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    source, library = servers.HERE / "nvml_stand_in.c", folder / "libnvidia-ml.so.1"
    subprocess.run(
        [need_program("cc"), "-shared", "-fPIC", "-w", "-o", library, source], check=True
    )
    return folder


@pytest.fixture
def hardware(tmp_path, stand_in_library):
    return Hardware(tmp_path / "node", stand_in_library)


@pytest.fixture
def cluster(stand_in_library):
    with servers.ssh_cluster(stand_in_library) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def _slurm():
    with servers.slurm_cluster() as slurm:
        yield slurm


@pytest.fixture
def slurm(_slurm, own_home, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", _slurm.conf)
    yield _slurm
    _slurm.reset()


@pytest.fixture
def make_site(tmp_path):
    """Sites made in one test share a database, as a team's do."""
    sites = []

    def make(read_only=False, **sections):
        defaults = {"scheduler": {"kind": "none"}, "store": {"path": str(tmp_path / "team.db")}}
        sites.append(Site(config.Config.model_validate(defaults | sections), read_only))
        return sites[-1]

    yield make
    for site in sites:
        site.close()


@pytest.fixture
def preflight_answers(monkeypatch):
    """What the pre-flight hears from nodes that have no SSH server. A test may fill it in."""
    from gputui.burnin import control, readiness

    answers = readiness.Answers()

    async def answer(*arguments, **options):
        return answers

    monkeypatch.setattr(control, "ask_nodes", answer)
    return answers


@pytest.fixture
def make_fleet(make_site, preflight_answers):
    def make(nodes="n[01-12]", **sections):
        return ScriptedFleet(make_site(**sections), hostlist.expand(nodes))

    return make


@pytest.fixture
async def fleet(make_fleet):
    """Twelve healthy, busy nodes that have been watched for a moment."""
    fleet = make_fleet()
    await fleet.run_for(2)
    return fleet


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def invoke(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, which is far quicker, on `make_site`'s database."""
    monkeypatch.setenv("GPUTUI_DB", str(tmp_path / "team.db"))

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["gputui", *map(str, arguments)])
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin.encode())))
        )
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return Ran(int(ended.value.code or 0), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def _warm_gputui():
    with servers.warm_python(
        "gputui.cli", "gputui.burnin.control", "gputui.monitoring.monitor"
    ) as python:
        yield python


@pytest.fixture
def gputui(_warm_gputui):
    """Runs the real command. Given an environment, it gets an interpreter that is wholly new."""

    def run(*arguments, stdin=b"", **environment):
        done = subprocess.run(
            [sys.executable if environment else _warm_gputui, "-m", "gputui", *map(str, arguments)],
            input=stdin,
            capture_output=True,
            env=os.environ | environment,
        )
        assert b"Traceback" not in done.stderr, done.stderr.decode()
        assert b"Warning" not in done.stderr, done.stderr.decode()
        return Ran(done.returncode, done.stdout.decode(), done.stderr.decode())

    return run


@pytest.fixture
def inject(tmp_path):
    """Has each Python of a check run this source first. It returns the `env` for [checks]."""

    def inject(source):
        folder = tmp_path / "injected"
        folder.mkdir(exist_ok=True)
        shadowed = (STARTUP / "sitecustomize.py").read_text()
        (folder / "sitecustomize.py").write_text(shadowed + textwrap.dedent(source))
        return {"PYTHONPATH": str(folder)}

    return inject


@pytest.fixture(scope="session")
def warm_python():
    # Every optimizer imports the first.
    with servers.warm_python("torch._dynamo", "torch.distributed.launcher") as python:
        yield python


@pytest.fixture
def run_check(make_site, tmp_path, request):
    """Runs a check for real. Nodes but localhost are made behind a real sshd, with no NVML."""

    async def run(name, nodes="localhost", checks=None, warm=True, **settings):
        fleet = {"check_python": request.getfixturevalue("warm_python") if warm else sys.executable}
        if nodes != "localhost":
            cluster = request.getfixturevalue("cluster")
            fleet["ssh_config"] = cluster.ssh_config
            for node in hostlist.expand(nodes):
                cluster.node(node).launch_with(driver=False)
        checks = {"work_dir": str(tmp_path), **(checks or {})}
        checks["env"] = {"GLOO_SOCKET_IFNAME": "lo", **checks.get("env", {})}
        site = make_site(fleet=fleet, checks=checks)
        acceptance = RunControl(site)
        proposal = await acceptance.propose(nodes, single_check(name, settings, site.config), False)
        run_id = await acceptance.start(proposal)
        try:
            while (run := site.store.runs.get(run_id)).active:
                await asyncio.sleep(0.1)
        finally:
            if site.store.runs.get(run_id).active:
                await acceptance.cancel(run_id)
        assert run.state == "finished", run.note
        for node in run.nodes:  # pytest shows this if the test fails
            print(node, site.store.runs.output(run_id, name, node))
        return site.store.runs.results(run_id)

    return run
