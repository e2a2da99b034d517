"""Each parser, fed damaged copies of valid input, gives a result or its own clear error.

FUZZ_ROUNDS multiplies the rounds, for a longer hunt. dcgm's and nccl-tests' output and date cells
have property tests beside their other tests.
"""

import contextlib
import functools
import importlib.resources
import json
import os
import random
import re

import msgspec
import pytest

from gputui.burnin.suites import parse_suite
from gputui.cli.explain import document
from gputui.core import config, hostlist
from gputui.core.errors import InputError
from gputui.core.tables.source import opened
from gputui.core.times import moment
from gputui.diagnosis.explain import diagnose, explain
from gputui.diagnosis.kernel_lines import read_log, slot_of
from gputui.fleet.problems import LinkError
from gputui.fleet.schedulers import slurm_output
from gputui.fleet.schedulers.kubernetes_objects import NodeObject, PodObject, node_of, pod_of
from gputui.fleet.schedulers.protocol import SchedulerError
from gputui.fleet.ssh import config as ssh_config
from gputui.fleet.ssh import errors
from gputui.fleet.stream import StreamDecoder
from gputui.history.importing.importer import import_file
from gputui.history.importing.table_reader import Hints
from gputui.node import kernel_log, rank_log
from gputui.node.wire import MARKER, GpuMetric, HostMetric
from gputui.planner.schedule_import import read_schedule
from tests.support import pastes

pytestmark = pytest.mark.slow

SCALE = int(os.environ.get("FUZZ_ROUNDS", "1"))
FIXTURES = importlib.resources.files("gputui.fixtures")
ODD_WORDS = [
    *("", "0", "-1", "1e999", "1e-320", "nan", "inf", "9" * 25, "9" * 5000, "0.5", "²", "٣"),
    *("true", "null", "none", "[]", "{}", '""', "[" * 2000, "x" * 5000, "\\ud800", "\\u0000"),
    *("0001-01-01", "9999-12-31", "1970-01-01T00:00+23:59", "12:00:00", "~nobody-at-all", "%"),
    *"\0\n\r\t \x1b\x1e\x1f\u202e\ufeff\"'\\[]{},=:;.-$",
]
WORD = re.compile(rb'"[^"\n]*"|\d{4}-\d\d-\d\d|[\d.]+|\w+')


def damaged(valid, chance):
    data = chance.choice(valid).encode()
    for _ in range(chance.choice((1, 1, 2, 4))):
        start = chance.randrange(len(data) + 1)
        end = min(len(data), start + chance.randrange(30))
        word = chance.choice(ODD_WORDS).encode()
        match chance.randrange(8):
            case 0:
                data = data[:start] + data[end:]
            case 1:
                data = data[:end] + data[start:]
            case 2:
                data = data[:start] + chance.randbytes(end - start) + data[end:]
            case 3:
                data = data[:start] + chance.choice((word, b""))
            case 4:
                data = data[:start] + word + data[start:]
            case _ if words := list(WORD.finditer(data)):
                start, end = chance.choice(words).span()
                quote = b'"' * (data[start] == ord('"') and chance.random() < 0.6)
                data = data[:start] + quote + word + quote + data[end:]
    return data


def fuzz(read, *valid, refusal=(), rounds=200, as_text=True):
    for text in valid:
        read(text if as_text else text.encode())
    chance = random.Random(0)
    for _ in range(rounds * SCALE):
        data = damaged(valid, chance)
        try:
            read(data.decode(errors="replace") if as_text else data)
        except refusal as error:
            message = str(error)
            assert 0 < len(message) < 2000, (message[:300], data[:600])
            assert message.replace("\n", "").isprintable(), (message[:300], data[:600])
        except Exception as error:
            error.add_note(f"given {data[:600]!r}")
            raise


@pytest.fixture
def saved(tmp_path):
    def saved(data):
        (tmp_path / "input").write_bytes(data)
        return str(tmp_path / "input")

    return saved


def test_host_ranges():
    def read(text):
        assert all(map(hostlist.is_name, hostlist.expand(text)))

    fuzz(read, "gpu[001-016,020],login1", "r[1-2]n[01-04].ib", refusal=InputError)


def test_moments():
    def read(text):
        assert 0 <= moment(text, 2e9, "--at") < 1e10

    valid = "90m", "1.5 d ago", "2026-10-05 03:00 UTC", "2026-10-05T03:00+02:00"
    fuzz(read, *valid, refusal=InputError, rounds=1000)
    read("1970-01-01T00:00+23:59")


def test_the_agents_stream():
    sample = json.dumps([1.5] * (len(HostMetric) + len(GpuMetric)))
    health = '{"type":"health","driver":"ok","driver_detail":"\\u00e9","ram_corrected":3}'
    kernel = '{"type":"kernel","source":"kmsg","dropped":0,"lines":[[1,5.0,"NVRM: Xid"]]}'

    def read(data):
        decoder = StreamDecoder()
        decoder.feed(MARKER + data)
        assert decoder.feed(f"\n{sample}\n".encode())[-1].gpus == 1

    fuzz(read, sample, health, kernel, as_text=False, rounds=1000)


def test_kernel_lines():
    def read(text):
        for entry in read_log(text.splitlines()):
            slot_of(entry.message.pci)

    fuzz(read, *(FIXTURES / "kernel.log").read_text().splitlines(), rounds=1000)
    fuzz(kernel_log.parse_kmsg, "4,812,1000000,-;NVRM: Xid (PCI:0000:10:00): 48, DBE")
    entry = {"__MONOTONIC_TIMESTAMP": "1000000", "MESSAGE": "NVRM: Xid"}
    fuzz(kernel_log.parse_journal, json.dumps(entry), json.dumps(entry | {"MESSAGE": [78, 255]}))


def test_a_saved_log(saved):
    log = "\n".join((FIXTURES / "kernel.log").read_text().splitlines()[:8])
    fuzz(lambda data: explain(saved(data)), log, refusal=InputError, as_text=False, rounds=100)


@pytest.mark.parametrize("kind", pastes.EACH_KIND)
def test_what_operators_paste(saved, kind):
    def read(data):
        for diagnosis in diagnose(saved(data)):
            assert (diagnosis.cause is None) == (diagnosis.verdict == "pass")
            json.dumps(document(diagnosis), allow_nan=False)

    fuzz(read, *pastes.EACH_KIND[kind], refusal=InputError, as_text=False, rounds=100)


def test_slurms_output():
    def record(*fields):
        return slurm_output.FIELD_END.join(fields) + slurm_output.RECORD_END + "\n"

    node = record("n1", "n1", "10.0.0.1", "IDLE+DRAIN", "gpu:h100:8(S:0-1)", "root", "bad")
    fuzz(slurm_output.parse_nodes, node * 2, rounds=1000, refusal=SchedulerError)
    job = {"JobID": "17", "JobArrayID": "17", "State": "RUNNING", "NodeList": "n[01-04]"}
    listed = record(*(job.get(field, "1") for field in slurm_output.JOB_FIELDS))
    fuzz(slurm_output.parse_jobs, listed * 2, refusal=SchedulerError)


def test_kubernetes_objects():
    gpus = {"nvidia.com/gpu": "8"}
    named = {"name": "n1", "resourceVersion": "7", "labels": {"nvidia.com/gpu.replicas": "2"}}
    cordoner = {"manager": "kubectl", "fieldsV1": {"f:spec": {"f:unschedulable": {}}}}
    node = {
        "metadata": named | {"managedFields": [cordoner], "annotations": {"gputui/reason": "hot"}},
        "spec": {"unschedulable": True},
        "status": {
            "capacity": gpus,
            "allocatable": gpus,
            "addresses": [{"type": "InternalIP", "address": "10.0.0.1"}],
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }
    pod = {
        "metadata": {"name": "train-0", "namespace": "ml", "uid": "0d5e8f1a"},
        "spec": {"nodeName": "n1", "containers": [{"resources": {"limits": gpus}}]},
    }

    def read(data, shape, interpret):
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # as `Kubernetes` does
            interpret(msgspec.json.decode(data, type=shape))

    for valid, shape, interpret in ((node, NodeObject, node_of), (pod, PodObject, pod_of)):
        assert interpret(msgspec.convert(valid, shape))
        reader = functools.partial(read, shape=shape, interpret=interpret)
        fuzz(reader, json.dumps(valid), as_text=False, rounds=2000)


def test_what_ssh_says():
    resolved = (
        "host n1\nuser ops\nhostname 10.0.0.1\nport 22\nidentityfile ~/.ssh/%h\nproxyjump a,b:2\n"
        "userknownhostsfile ~/.ssh/known_hosts\nsendenv LC_*\nsetenv A=b\ncontrolpath /tmp/%C\n"
    )
    fuzz(lambda text: ssh_config.parse("n1", text), resolved, refusal=LinkError)
    hops = [ssh_config.parse("n1", resolved)] * 2

    def read(log):
        assert errors.failure(hops, [log, log], log.encode())[1].cause.isprintable()

    fuzz(
        read,
        "ops@n1: Permission denied (gssapi-with-mic,password).",
        "ssh: connect to host n1 port 22: No route to host",
        "channel 0: open failed: connect failed: Connection refused",
    )


def test_timings_lines():
    checkpoint = {"stall_s": 2.0, "every_s": 600, "bytes": 1e9, "kind": "async"}
    line = {"job": "j", "steps": 9, "wall_s": 8.0, "pid": 7, "phase": "pcie", "gpu": "GPU-1"}
    valid = json.dumps(line | {"checkpoint": checkpoint})

    def read(data):
        if parsed := rank_log.parse_line(data):
            rank_log.RankLog(rank_log.parse_line(valid.encode())).add(parsed)

    fuzz(read, valid, as_text=False, rounds=1000)


def test_tables(make_site, saved):
    site = make_site()
    fault = {"node": "n1", "time": "2026-01-05 03:00", "component": "gpu", "serial": "17"}
    fuzz(
        lambda data: import_file(site, saved(data), Hints(), dry_run=True),
        "node,time,end,component,gpu\nn1,2026-01-05 03:00,2026-01-06,gpu,3\nn2,1767582000,,nic,\n",
        "node;serial;batch;rack;installed\nn1;17;b1;r1;25.01.2026\nn2;18;b1;r1;2026-01-05\n",
        json.dumps([fault, fault]),
        "NodeName|TimeStart|TimeEnd|State|Reason\nn1|2026-01-05T03:00:00|Unknown|DOWN*|GPU\n",
        "JobID State     End        NodeList\n----- --------- ---------- --------\n"
        "1     NODE_FAIL 2026-01-05 n1\n",
        json.dumps({"__REALTIME_TIMESTAMP": "1767582000000000", "MESSAGE": [78, 86]}),
        rounds=100,
        refusal=InputError,
        as_text=False,
    )


def test_schedules(saved):
    def read(data):
        with opened(saved(data)) as source:
            read_schedule(source, Hints())

    by_week = "name,week,gpus,speed\nt1,4,128,1\nt2,8.5,256,0.5\n"
    by_date = "name;date;gpus;nodes\nt1;2026-10-25;128;gpu[01-16]\n"
    vendors = "Lot,Delivery,,Nodes,Qty\n,KW,Date,,\na,CW43/2026,19.10.26,16,16 x 8\nTotal,,,,128\n"
    fuzz(read, by_week, by_date, vendors, refusal=InputError, as_text=False)


def test_suites():
    settings = config.Config()
    suites = [file.read_text() for file in sorted((FIXTURES / "suites").iterdir(), key=str)]
    suites = [re.sub(r"(?m)^#.*\n", "", text) for text in suites]
    fuzz(lambda text: parse_suite("s", text, settings), *suites, refusal=InputError)


def test_config(saved, tmp_path):
    def read(data):
        saved(data)
        config.load([tmp_path / "input"])

    fuzz(
        read,
        '[fleet]\nnodes = "gpu[01-16]"\nssh_config = "~/c"\ninterval_s = 1.0\npython = "python3"\n'
        '[racks]\nr1 = "gpu[01-04]"\n[checks]\nenv = { A = "b" }\n',
        '[plan]\nstart = 2026-09-07\ngpu_hours = 1500\n[[tranches]]\nname = "t1"\ngpus = 128\n'
        'nodes = "gpu[01-16]"\nweek = 4\nstages.optics = { due = 2026-10-12, owner = "netops" }\n',
        refusal=InputError,
        as_text=False,
        rounds=500,
    )
