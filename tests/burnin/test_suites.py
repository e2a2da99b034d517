import re

import pytest

from gputui.burnin import catalogue
from gputui.burnin.suites import load_suite, parse_suite, single_check, suite_names
from gputui.core.config import Config
from gputui.core.errors import InputError


def test_the_shipped_suites_load_and_acceptance_uses_every_check():
    suites = {name: load_suite(name, Config()) for name in suite_names(Config())}
    assert list(suites) == ["quick", "acceptance", "after-recovery", "after-repair", "fabric"]
    assert {step.name for step in suites["acceptance"].steps} == set(catalogue.checks(Config()))
    assert len(suites["acceptance"].steps) == 14


def test_a_single_check_is_a_suite_whose_text_gives_it_back():
    suite = single_check("reshard", {"save_world": "3", "checkpoint": '/a "b" é'}, Config())
    assert parse_suite(suite.name, suite.text, Config()).steps == suite.steps
    assert suite.steps[0].settings.save_world == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "give it 1 to 100 of [[steps]]"),
        ('steps = ["stress"]', "give it 1 to 100 of [[steps]]"),
        ('[[step]]\ncheck = "stress"', "Did you mean 'steps'?"),
        ("[[steps]]\nseconds = 1", "step 1: It names no check"),
        ('[[steps]]\ncheck = "known_loss"', "Did you mean 'known-loss'?"),
        ('[[steps]]\ncheck = "dcgm"\nlevel = 9', "level is 9, but it should be less than"),
        ('[[steps]]\ncheck = "stress"\nseconds = inf', "finite"),
        ('[[steps]]\ncheck = "stress"\nname = "../x"', "not a valid step name"),
        ('[[steps]]\ncheck = "stress"\n' * 2, "step 2: stress is there twice"),
        ("[[steps]]\ncheck = stress", "line 2"),
    ],
)
def test_a_bad_suite_names_its_file_its_step_and_the_mend(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        load_suite(str(tmp_path / "mine.toml"), Config())
    assert "mine.toml" in str(caught.value)


def test_a_plug_in_is_found_by_its_entry_point_and_a_broken_one_costs_itself(gputui, tmp_path):
    (tmp_path / "ours-1.dist-info").mkdir()
    (tmp_path / "ours-1.dist-info/METADATA").write_text("Name: ours\nVersion: 1\n")
    (tmp_path / "ours-1.dist-info/entry_points.txt").write_text(
        "[gputui.checks]\nbuggy = ours:CHECK\nabsent = no_such_module:CHECK\n"
    )
    (tmp_path / "ours.py").write_text(
        "from gputui.burnin.check import Check, Settings\n"
        "async def run(lab, settings): return 1 / 0\n"
        "CHECK = Check('buggy', 'Ours', Settings, run, lambda *_: 1, needs_torch=False)\n"
    )
    (tmp_path / "site.toml").write_text(f'[checks]\nwork_dir = "{tmp_path}"')
    path = {"PYTHONPATH": str(tmp_path)}
    listed = {check["name"] for check in gputui("check", "--list", "--json", **path).json["checks"]}
    assert listed & {"buggy", "absent", "stress"} == {"buggy", "stress"}
    assert "does not load" in gputui("check", "absent", "-w", "localhost", **path).err
    [result] = gputui("check", "buggy", "-w", "localhost", "--json", **path).json["results"]
    assert (result["verdict"], "ZeroDivisionError" in result["summary"]) == ("error", True)
