import re

import pytest

from gputui.core import config
from gputui.core.errors import InputError
from tests.support.needs import ROOT

CLEAN = '[fleet]\nname = "café"\nnodes = "gpu[1-2]"\n'


def load(tmp_path, content):
    path = tmp_path / "gputui.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return config.load([path])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    fleet = load(tmp_path, CLEAN.replace("\n", newline).encode(encoding)).fleet
    assert (fleet.name, fleet.nodes) == ("café", ["gpu1", "gpu2"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[fleet]\nnode = "a"', "fleet.node is not a setting. Did you mean 'nodes'?"),
        ('nodes = "a"', "nodes is not a setting. Move it under [fleet]."),
        ("[flet]", "Did you mean 'fleet'?"),
        (
            '[fleet]\nnodes = "g[9-1]"',
            "fleet.nodes: 'g[9-1]' is not a node range: 9-1 runs backwards",
        ),
        ("[fleet]\nnodes = 3", "fleet.nodes: write a node range in quotes"),
        ('[fleet]\npython = "python3; id"', "fleet.python: write one program"),
        ('[fleet]\ninterval_s = "1"', "fleet.interval_s is '1', but should be a number"),
        ("[fleet]\ninterval_s = nan", "fleet.interval_s is nan, but should be a finite number"),
        ('[fleet]\ntransport = "telnet"', "'asyncssh' or 'ssh'"),
        ("[scheduler]\ndrain_limit_pct = 150", "should be less than or equal to 100"),
        ('[racks]\na = "n[1-2]"\nb = "n2"', "racks.b: n2 is in a too"),
        (
            '[[tranches]]\nname = "t"\ngpu = 8',
            "tranches[1].gpu is not a setting. Did you mean 'gpus'?",
        ),
        ("[[tranches]]\nweek = 1", "tranches[1].name is missing"),
        ("[fleet]\nnodes = “a”", "Replace the curly quotes"),
        ("[fleet]\nnodes = gpu[1-2]", "line 2"),
        ("[fleet]\n[fleet]", "once"),
        ("#" * (2 << 20), "over 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_config_names_file_key_and_mend(tmp_path, content, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        load(tmp_path, content)
    assert str(tmp_path / "gputui.toml") in str(caught.value)


def test_a_users_file_is_laid_over_the_sites_key_by_key(tmp_path):
    config.site_file().write_text('[store]\npath = "team.db"\n[fleet]\nname = "prod"\nnodes = "a"')
    config.user_file().parent.mkdir(parents=True)
    config.user_file().write_text('[fleet]\nnodes = "b"')
    settings = config.load(config.config_files(None))
    assert (settings.fleet.name, settings.fleet.nodes) == ("prod", ["b"])
    assert settings.store.path == tmp_path / "team.db"


def test_the_starter_config_is_valid_with_every_key_switched_on(tmp_path):
    text = re.sub(r"(?m)^# +([\w-]+ = |\[)", r"\1", (ROOT / "fixtures/config.toml").read_text())
    settings = load(tmp_path, text)
    assert settings.scheduler.write_prefix == ["sudo", "-n"]
    assert settings.model_fields_set == set(type(settings).model_fields), "a section is not shown"


def test_a_tranche_stands_for_its_nodes(tmp_path):
    settings = load(
        tmp_path,
        '[plan]\nstart = 2026-09-07\ngpu_hours = 1_500_000\n[[tranches]]\nname = "t1"\nweek = 4\n'
        'nodes = "g[1-2]"\nstages.optics = { due = 2026-10-12, owner = "netops" }',
    )
    assert settings.nodes_named("t1", "x") == ["g1", "g2", "x"]
    assert str(settings.tranches[0].arrival(settings.plan.start)) == "2026-10-05"
