"""gputui run and gputui hook. What they time is in tests/training."""

import json
import os
import signal
import subprocess
import sys

import pytest

CUSTOM_LOOP = """
import time
from gputui.training import timings

for _ in range(3):
    with timings.phase("dataloader"), timings.phase("typo"):
        time.sleep(0.01)
    timings.step()
"""


def last_line(folder):
    (file,) = folder.iterdir()
    return json.loads(file.read_text().splitlines()[-1])


@pytest.fixture(autouse=True)
def timings(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUTUI_TIMINGS_DIR", str(tmp_path / "timings"))
    return tmp_path / "timings"


def test_input_output_arguments_and_exit_code_pass_through(gputui):
    script = 'cat; echo "$@" >&2; exit 42'
    ran = gputui("run", "--", "sh", "-c", script, "sh", "--json", "$HOME;", stdin=b"\x1b[1mloss")
    assert ran == (42, "\x1b[1mloss", "--json $HOME;\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_reaches_the_job_and_is_its_fate(number):
    command = [sys.executable, "-m", "gputui", "run", "--", "sh", "-c", "echo $$; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert int(job.stdout.readline()) == job.pid
        job.send_signal(number)
        assert job.wait() == -number


def test_a_custom_loop_is_timed_and_the_sites_own_sitecustomize_still_runs(gputui, timings, inject):
    site = inject("import os\nif 'GPUTUI_JOB' in os.environ: print('the site')")
    ran = gputui("run", "--job", "llm", "--", sys.executable, "-c", CUSTOM_LOOP, **site)
    assert (ran.code, ran.out, ran.err.count("'typo' is not a phase")) == (0, "the site\n", 1)
    line = last_line(timings)
    assert (line["job"], line["steps"], line["state"]) == ("llm", 3, "ended")
    assert 0.02 <= line["dataloader_s"] <= line["wall_s"]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["run"], 2, "There is no command to run"),
        (["run", "--job", "a\nb", "true"], 2, "printable"),
        (["run", "--", "no-such-train.py"], 127, "Put `python` before it"),
        (["run", "--", os.devnull], 126, "Permission denied"),
        (["hook", f"{os.devnull}/hook"], 2, "Cannot write in"),
    ],
)
def test_bad_input_gets_one_message(gputui, arguments, code, message):
    ran = gputui(*arguments)
    assert (ran.code, ran.out, len(ran.err.splitlines())) == (code, "", 1)
    assert message in ran.err


def test_the_hook_needs_only_the_standard_library(gputui, tmp_path, timings):
    folder = tmp_path / "the hook"
    assert gputui("hook", folder, "--json").json == {
        "folder": str(folder),
        "timings_dir": str(timings),
    }
    exports = gputui("hook", folder).out.partition("\n")[2]  # over the earlier copy
    # -S and another folder leave this Python nothing but its standard library.
    script = exports + 'exec "$0" -S -c "import sitecustomize$1"'
    environment = {"SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "sft", "RANK": "3", "WORLD_SIZE": "8"}
    command = ["/bin/sh", "-c", script, sys.executable, CUSTOM_LOOP]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)
    expected = {"job": "sft", "job_id": "77", "rank": 3, "world": 8, "steps": 3}
    assert expected.items() <= last_line(timings).items()


def test_the_hook_never_replaces_another_sitecustomize(gputui, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = 1")
    ran = gputui("hook", tmp_path)
    assert (ran.code, (tmp_path / "sitecustomize.py").read_text()) == (2, "mine = 1")
    assert "a sitecustomize of its own" in ran.err
