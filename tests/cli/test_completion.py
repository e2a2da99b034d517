import os
import subprocess
import sys

from click.shell_completion import BashComplete

from gputui.cli import gputui as command
from tests.support.needs import need_program

CONFIG = '[[tranches]]\nname = "spring"\nnodes = "gpu[01-02]"'


def offered(line):
    *words, begun = line.split(" ")
    return [c.value for c in BashComplete(command, {}, "gputui", "").get_completions(words, begun)]


def test_commands_flags_checks_nodes_and_tranches(tmp_path):
    (tmp_path / "mine.toml").write_text(CONFIG)
    mine = f"--config {tmp_path}/mine.toml"
    assert offered("history wa") == ["warranty"]
    assert offered("drain --rea") == ["--reason", "--read-only"]
    assert offered("check st") == ["storage", "stress"]
    assert offered(f"{mine} drain gpu") == ["gpu01", "gpu02"]
    assert offered(f"{mine} plan accept ") == ["spring"]
    (tmp_path / "mine.toml").write_text("[broken")
    assert offered(f"{mine} drain gpu") == []


def test_real_shells_complete_with_the_script(tmp_path, invoke):
    (tmp_path / "site.toml").write_text(CONFIG)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    bash = "COMP_WORDS=(gputui drain sp); COMP_CWORD=2; _gputui_completion gputui; echo $COMPREPLY"
    for shell, press_tab in (("bash", bash), ("fish", "complete -C 'gputui drain sp'")):
        script = f"{invoke('completion', shell).out}\n{press_tab}"
        done = subprocess.check_output(
            [need_program(shell), "-c", script], env=os.environ | {"PATH": path}, text=True
        )
        assert done.split() == ["spring"]
