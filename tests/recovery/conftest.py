"""Nodes behind real sshd and Slurm. Scripts play the reboot and the reset."""

import contextlib
import json
import shlex
import subprocess
import sys

import psutil
import pytest

from gputui.node.boot import BOOT_ID
from tests.support.waiting import until

NEW_BOOT = f"echo boot-$$ > root{BOOT_ID}; : > root/dev/kmsg"
HEAL = "rm -f ./*.error ./*.field230"


class Rig:
    def __init__(self, cluster, slurm, site, folder, stack):
        self.cluster, self.slurm, self.store, self.folder = cluster, slurm, site.store, folder
        self.nodes, self._stack = {}, stack
        self.config = folder / "site.toml"
        (folder / "short.toml").write_text('[[steps]]\ncheck = "site"')
        self.on_reboot(f"{NEW_BOOT}; {HEAL}")
        self.on_reset(HEAL)
        self.on_check("true")

    def configure(self, *names, recovery="", rest=""):
        self.nodes = {name: self.nodes.get(name) or self.cluster.node(name) for name in names}
        for node in self.nodes.values():
            node.write("/sys/class/dmi/id/chassis_serial", "S1234")
        self.config.write_text(
            f'[fleet]\nnodes = "{",".join(names)}"\nssh_config = "{self.cluster.ssh_config}"\n'
            'interval_s = 0.3\n[scheduler]\nkind = "slurm"\npoll_s = 1\ndrain_limit_pct = 100\n'
            f'[checks]\nwork_dir = "{self.folder}"\n'
            f'[checks.scripts.site]\nscript = "{self.folder}/check"\ncomponent = "gpu"\n'
            f'[recovery]\nreboot_command = ["{self.folder}/reboot"]\nsuite = "short.toml"\n'
            f'reset_command = ["{self.folder}/reset"]\n{recovery}\n{rest}'
        )
        return self.nodes[names[0]]

    def on_reboot(self, lines):
        self._script("reboot", f'echo "$1" >> {self.folder}/reboots\ncd $NODES/"$1"\n{lines}')

    def on_reset(self, lines):
        self._script("reset", f'echo "$1" >> {self.folder}/resets\ncd $STAND_IN_DIR\n{lines}')

    def on_check(self, lines):
        self._script("check", lines)

    def _script(self, name, lines):
        nodes = shlex.quote(str(self.cluster.folder / "nodes"))
        (self.folder / name).write_text(f"#!/bin/sh\nNODES={nodes}\n{lines}\n")
        (self.folder / name).chmod(0o755)

    def ran(self, log):
        """The arguments that the script has had: `reboots` or `resets`."""
        return (self.folder / log).read_text().split() if (self.folder / log).exists() else []

    def audit(self, node):
        return [(entry.action, str(entry.outcome)) for entry in self.store.audit([node], 99)]

    def recovery(self, run_id=1):
        return next(iter(self.store.recoveries.of_run(run_id)), None)

    def waits_for(self, words, run_id=1):
        until(lambda: (r := self.recovery(run_id)) and words in r.steps[-1].detail)

    def ended(self, run_id=1):
        until(lambda: self.recovery(run_id) and self.store.runs.get(run_id).ended_at)
        return self.recovery(run_id)

    def record(self, name="recorder"):
        """Starts a recorder, and returns it once it has had its first chance to act."""
        log = self.folder / f"{name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "gputui", "record", "--json"], stdout=output, stderr=output
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        process.entries = lambda: list(map(json.loads, log.read_text().splitlines()))
        modes = "SELECT 1 FROM auto_modes WHERE pid = ?"
        until(lambda: self.store._sql.query(modes, [process.pid]) or process.poll())
        assert process.poll() is None, log.read_text()
        return process

    def kill_runs(self):
        for process in self.run_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def run_processes(self):
        words = {"gputui.recovery.process", str(self.store.path)}
        return [
            p for p in psutil.process_iter(["cmdline"]) if words <= set(p.info["cmdline"] or ())
        ]


@contextlib.contextmanager
def rigged(cluster, slurm, site, folder):
    with contextlib.ExitStack() as stack:
        rig = Rig(cluster, slurm, site, folder, stack)
        stack.callback(rig.kill_runs)
        yield rig


@pytest.fixture
def rig(cluster, slurm, make_site, tmp_path, monkeypatch):
    site = make_site()
    monkeypatch.setenv("GPUTUI_DB", str(site.database_path))
    with rigged(cluster, slurm, site, tmp_path) as rig:
        yield rig
