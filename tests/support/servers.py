"""Throwaway OpenSSH, Slurm and Kubernetes on loopback, and a fork server."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.hardware import STARTUP, Hardware
from tests.support.needs import ROOT, need_path, need_program
from tests.support.waiting import until

HERE = Path(__file__).parent
SLURM_NODES = "node[01-06]"
KUBERNETES_BIN = ROOT / ".tools/kubernetes/bin"


@contextlib.contextmanager
def _server(script, *arguments, **environment):
    # Not under pytest's own folder, whose paths are too long for a socket.
    with tempfile.TemporaryDirectory(prefix="gputui-test-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        try:
            exports = subprocess.check_output(
                ["bash", HERE / script, folder, "start", *arguments],
                text=True,
                env=os.environ | environment,
            )
            yield folder, dict(word.split("=", 1) for word in shlex.split(exports)[1:])
        finally:
            subprocess.run(["bash", HERE / script, folder, "stop"], check=True)


@contextlib.contextmanager
def stopped(pid):
    """A hung server: it accepts connections, and answers none."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class Cluster:
    """Nodes behind one real sshd, which tells them apart by the TEST_NODE that ssh_config sends."""

    def __init__(self, folder, port, library_folder):
        self.folder = folder
        self.port = port
        self.ssh_config = folder / "cluster_config"
        self.known_hosts = folder / "known_hosts"
        self._library_folder = library_folder
        self._options = {}
        python = folder / "bin/python3"
        python.write_text(f'#!/bin/sh\nexec {folder}/nodes/$TEST_NODE/python "$@"\n')
        python.chmod(0o755)
        self._write_config()

    def node(self, name, **ssh_options):
        self.host(name, SetEnv=f"TEST_NODE={name}", **ssh_options)
        return Hardware(self.folder / "nodes" / name, self._library_folder)

    def host(self, name, **ssh_options):
        self._options[name] = self._options.get(name, {}) | ssh_options
        self._write_config()

    @property
    def logins(self):
        return (self.folder / "sshd.log").read_text().count("Accepted publickey")

    def _write_config(self):
        blocks = "".join(
            f"Host {name}\n" + "".join(f"  {key} {value}\n" for key, value in options.items())
            for name, options in self._options.items()
        )
        self.ssh_config.write_text(f"{blocks}Host *\nInclude {self.folder}/ssh_config\n")


@contextlib.contextmanager
def ssh_cluster(library_folder, sshd_extra=""):
    need_program("sshd")
    with _server("sshd-up.sh", SSHD_EXTRA=sshd_extra) as (folder, exports):
        yield Cluster(folder, int(exports["SSH_TEST_PORT"]), library_folder)


class Slurm:
    def __init__(self, folder, conf):
        self.folder = folder
        self.conf = conf

    def run(self, *command):
        environment = {"PATH": os.environ["PATH"], "SLURM_CONF": self.conf}
        return subprocess.check_output(command, text=True, env=environment).strip()

    def reasons(self):
        """What `sinfo -R` shows, for the nodes that have a reason."""
        rows = self.run("sinfo", "-R", "-h", "-N", "-o", "%N %E").splitlines()
        return dict(row.split(" ", 1) for row in rows)

    def flags(self, node):
        return set(self.run("sinfo", "-hN", "-n", node, "-O", "StateComplete:60").split("+"))

    def set(self, nodes, state, reason):
        self.run("scontrol", "update", f"NodeName={nodes}", f"State={state}", f"Reason={reason}")

    def start_job(self, node, name="train"):
        job = self.run(
            *("sbatch", "--parsable", "-o", "/dev/null", "-w", node, "-J", name),
            *("--gres=gpu:8", "--wrap", "sleep 300"),
        )
        until(lambda: job in self.running_jobs())
        return job

    def running_jobs(self):
        return self.run("squeue", "-h", "-t", "R", "-o", "%A").split()

    def daemon(self, name):
        return int((self.folder / "pids" / name).read_text())

    def reboot_command(self):
        """With a node's name appended, it restarts that node's slurmd as after a boot."""
        return ["bash", str(HERE / "slurm-up.sh"), str(self.folder), "reboot"]

    def play_reboot(self, node):
        """Returns once Slurm has seen the boot."""
        before = self._boot_time(node)
        subprocess.run([*self.reboot_command(), node], check=True)
        until(lambda: self._boot_time(node) not in (before, "None"))

    def on_reboot(self, script=None):
        """Shell lines that RebootProgram starts, with the node as $1. By default, they play it."""
        script = script or f'exec {shlex.join(self.reboot_command())} "$1"'
        (self.folder / "on-reboot").write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / "on-reboot").chmod(0o755)

    def reboots(self):
        """The nodes for which RebootProgram has run, in order."""
        log = self.folder / "log/reboots"
        return log.read_text().split() if log.exists() else []

    def _boot_time(self, node):
        return self.run("scontrol", "show", "node", node).partition("BootTime=")[2].split()[0]

    def _not_idle(self):
        rows = self.run("sinfo", "-hN", "-O", "NodeList:|,StateComplete:").splitlines()
        states = dict(row.strip().split("|") for row in rows)
        return {n: state for n, state in states.items() if state not in ("idle", "idle+planned")}

    def reset(self):
        for name in ("on-reboot", "log/reboots"):
            (self.folder / name).unlink(missing_ok=True)
        if jobs := self.run("squeue", "-h", "-o", "%A").split():
            self.run("scancel", *jobs)
            until(lambda: not self.run("squeue", "-h"))
        if self._not_idle():
            until(self._resume_all)

    def _resume_all(self):
        states = self._not_idle()
        for node, state in states.items():
            command_line = Path(f"/proc/{self.daemon(f'slurmd-{node}')}/cmdline")
            is_running = command_line.exists() and command_line.read_bytes()
            if "reboot_issued" in state or not is_running:
                self.play_reboot(node)
        marks = ("down", "drain", "fail", "reboot")
        if out := [n for n, state in self._not_idle().items() if any(m in state for m in marks)]:
            self.run("scontrol", "update", f"NodeName={','.join(out)}", "State=RESUME")
        return not states


@contextlib.contextmanager
def slurm_cluster(nodes=SLURM_NODES, gpus=(), extra_conf="", topology=""):
    for program in ("slurmctld", "slurmd", "sinfo", "munged"):
        need_program(program)
    settings = {"NODE_GPUS": " ".join(map(str, gpus)), "EXTRA_CONF": extra_conf}
    settings["TOPOLOGY"] = topology
    with _server("slurm-up.sh", nodes, **settings) as (folder, exports):
        yield Slurm(folder, exports["SLURM_CONF"])


class Kubernetes:
    """An API server alone. With no kubelet or controller, a test sets each status itself."""

    def __init__(self, folder):
        self.folder = folder
        self.settings = {"bin_dir": KUBERNETES_BIN, "kubeconfig": folder / "kubeconfig"}

    def run(self, *arguments, stdin=None):
        where = f"--kubeconfig={self.folder}/kubeconfig"
        command = [KUBERNETES_BIN / "kubectl", where, *arguments]
        return subprocess.check_output(command, input=stdin, text=True).strip()

    def create(self, *objects):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.run("create", "--validate=false", "-f", "-", stdin=listed)

    def set_status(self, name, **status):
        patch = json.dumps({"status": status})
        self.run("patch", name, "--subresource=status", "--type=merge", "-p", patch)

    def daemon(self, name):
        return int((self.folder / "pids" / name).read_text())


@contextlib.contextmanager
def kubernetes_cluster():
    need_program("openssl")
    path = f"{need_path(KUBERNETES_BIN / 'kube-apiserver').parent}:{os.environ['PATH']}"
    with _server("k8s-up.sh", *(f"node0{n}" for n in range(1, 7)), PATH=path) as (folder, _):
        yield Kubernetes(folder)


@contextlib.contextmanager
def warm_python(*modules):
    """The path of a Python that starts with these imported."""
    script = HERE / "warm_python.py"
    with tempfile.TemporaryDirectory(prefix="gputui-test-") as folder:
        launcher = Path(folder, "python")
        call = shlex.join([sys.executable, "-I", "-S", str(script), "call", str(launcher)])
        launcher.write_text(f'#!/bin/sh\nexec {call} "$@"\n')
        launcher.chmod(0o755)
        with subprocess.Popen(
            [sys.executable, "-u", "-P", script, "serve", launcher, *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Torchrun asks for one thread too, but only once OpenMP has read this.
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(STARTUP)},
        ) as server:
            assert server.stdout.readline() == b"ready\n"
            yield str(launcher)
