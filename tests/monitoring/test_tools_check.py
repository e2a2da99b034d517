"""What `doctor` tries for checks and recoveries."""

import json
import subprocess

import pytest

from gputui.monitoring import tools_check

TORCH = """
__version__ = "2.9.0"
class version:
    cuda, hip = "12.8", None
class H100:
    name = "H100"
class cuda:
    is_available = staticmethod(lambda: True)
    device_count = staticmethod(lambda: 8)
    get_device_properties = staticmethod(lambda index: H100)
"""


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def commands(tmp_path):
    """A sudo that allows only `allowed`, and programs that leave a mark if they are ever run."""
    mark = f"touch {tmp_path}/was-run"
    rule = f'[ "$1 $2" = "-n -l" ] || {mark}; case "$*" in *allowed*) ;; *) exit 1; esac'
    bodies = {"sudo": rule, "allowed": mark, "forbidden": mark}
    yield {name: script(tmp_path / "bin" / name, body) for name, body in bodies.items()}
    assert not (tmp_path / "was-run").exists()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("{allowed} -r", "found"),
        ("true", "found"),
        ("{sudo} -n {allowed} -r", "sudo allows"),
        ("{sudo} -n -u root {forbidden}", "sudo does not allow it"),
        ("{sudo} -u root no-such-program", "no-such-program is missing"),
        ("/no/such/$({allowed})", "is missing"),
        ("/etc/passwd", "not executable"),
    ],
)
def test_a_command_is_looked_up_and_never_run(commands, command, expected):
    words = command.format(**commands).split()
    lookup = ["sh", "-c", tools_check._lookup_script([*words, "n1"])]
    done = subprocess.run(lookup, capture_output=True, text=True)
    step = tools_check._command_step("reset", words, done.returncode, done.stdout, "broken", "")
    assert expected in step.detail
    assert (step.verdict == "ok") == (expected in ("found", "sudo allows"))


async def test_the_reboot_command_is_looked_up_here(make_site, commands):
    for program, verdict in (("allowed", "ok"), ("forbidden", "broken")):
        site = make_site(
            fleet={"nodes": "n1"},
            scheduler={"kind": "command", "nodes_command": ["true"]},
            recovery={"reboot_command": [commands["sudo"], commands[program]]},
        )
        assert (await tools_check.try_reboot(site)).verdict == verdict
    assert (await tools_check.try_reboot(make_site())).verdict == "note"


@pytest.mark.slow
def test_doctor_tries_each_nodes_tools(invoke, cluster, commands, tmp_path):
    """The prefix plays a container, in which each node has files of its own."""
    for name, torch in (("n1", TORCH), ("n2", "raise ImportError('libcudart is missing')")):
        own = tmp_path / name
        own.mkdir()
        (own / "torch.py").write_text(torch)
        (own / "scratch").mkdir()
        cluster.node(name)
    script(tmp_path / "n1/dcgmi", "exit 1")
    container = (
        f'cd {tmp_path}/$TEST_NODE; export PATH=$PWD:$PATH PYTHONPATH=$PWD:$OLDPWD; exec "$@"'
    )
    (tmp_path / "site.toml").write_text(
        f'[fleet]\nnodes = "n[1-2]"\nssh_config = "{cluster.ssh_config}"\n'
        f'[scheduler]\nkind = "none"\n[checks]\nwork_dir = "{tmp_path}"\nshared_dir = "scratch"\n'
        f'prefix = ["{script(tmp_path / "bin/container", container)}"]\n'
        f"[recovery]\nreset_command = {json.dumps([commands['sudo'], commands['allowed']])}\n"
    )
    ran = invoke("doctor", "--json")
    links = ("torch", "dcgmi", "shared_dir", "reset")
    steps = [step for step in ran.json["steps"] if step["link"] in links]
    assert [(step["link"], step["nodes"], step["verdict"]) for step in steps] == [
        ("torch", "n1", "ok"),
        ("torch", "n2", "broken"),
        ("dcgmi", "n1", "ok"),
        ("dcgmi", "n2", "note"),
        ("shared_dir", "n1", "ok"),
        ("shared_dir", "n2", "broken"),
        ("reset", "n[1-2]", "ok"),
    ], ran.out
    assert ("libcudart" in steps[1]["detail"], "not shared" in steps[5]["detail"]) == (True, True)
    assert [*tmp_path.glob("n?/scratch/.*"), *tmp_path.glob("gputui-*/*")] == []
