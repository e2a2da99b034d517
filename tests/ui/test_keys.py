"""What each key means, and that no order or speed of keys breaks the UI."""

import asyncio
import importlib
import pkgutil
import random

import pytest
from textual.events import Key
from textual.keys import key_to_character

import gputui.ui
from gputui.core.errors import GputuiError
from gputui.history import warranty
from gputui.ui import chrome
from gputui.ui.app import GputuiApp
from gputui.ui.base_screen import KeyedScreen
from gputui.ui.sections import SECTIONS
from gputui.ui.widgets.table import Table
from tests.support.screens import lines, listed, settle, shows, text, type_keys

#: The actions that each key is offered for, on any screen. A line has one meaning.
KEY_MAP = {
    "enter": "open output replay nodes edit",
    "escape": "back app.pop_screen clear",
    "tab": "pane view calculator gpu",
    "shift+tab": "pane view calculator gpu",
    "slash": "filter",
    "space": "mark",
    "ctrl+a": "mark_all",
    "a": "acknowledge amend('annotate')",
    "A": "accept",
    "b": "test('suite') burn_in",
    "B": "act('reboot')",
    "c": "test('check') test",
    "d": "act('drain') drain",
    "D": "finish",
    "e": "act('collect')",
    "E": "amend('reassign') move",
    "F": "on_run('retry')",
    "H": "history part",
    "i": "news incidents",
    "K": "stacks",
    "L": "ended",
    "m": "racks",
    "n": "add",
    "o": "order",
    "p": "act('pause') play",
    "Q": "act('requeue') requeue",
    "r": "act('repair')",
    "R": "on_run('resume') reset_breaker",
    "s": "act('shell')",
    "S": "save",
    "t": "act('trust')",
    "u": "act('undrain') on_run('release')",
    "v": "act('recover')",
    "w": "on_run('save_report') claim export",
    "W": "why",
    "x": "on_run('cancel') amend('dismiss') restore forget",
    "X": "dismissed",
    "z": "zoom period",
    "Z": "act('reset')",
    **dict.fromkeys(["up", "down"], "move scroll"),
    **dict.fromkeys(["j", "k"], "scroll"),
    **dict.fromkeys(["left", "right", "shift+left", "shift+right"], "move step slip nudge"),
    **dict.fromkeys(["pageup", "pagedown"], "page move"),
    **dict.fromkeys(["home", "end"], "top move edge"),
    **dict.fromkeys(["plus", "minus"], "minimum"),
    **dict.fromkeys(["comma", "full_stop", "less_than_sign", "greater_than_sign"], "skip"),
    **dict.fromkeys(["left_square_bracket", "right_square_bracket"], "fault"),
}
#: Second keys that any screen may take: vi's, and the arrows where they have no other use.
SYNONYMS = {
    "down": "j",
    "up": "k",
    "left": "h",
    "right": "l",
    "home": "g",
    "end": "G",
    "tab": "right l shift+tab left",
    "shift+tab": "left h",
    "pagedown": "space",
    "plus": "equals_sign",
}
#: Keys of version 0.1.0 that still work, but are no longer shown: screen, old key, present key.
RELEASED_KEYS = {
    ("FleetScreen", "w", "i"),
    ("RackScreen", "m", "escape"),
    ("ReplayScreen", "space", "p"),
    ("ReplayScreen", "g", "tab"),
    ("ReplayScreen", "G", "shift+tab"),
    ("BurninScreen", "r", "u"),
    ("RunScreen", "r", "u"),
    ("HistoryScreen", "t", "z"),
    ("IncidentsScreen", "r", "E"),
    ("PartScreen", "r", "E"),
    ("IncidentScreen", "r", "E"),
    ("IncidentScreen", "p", "H"),
    ("TimelineScreen", "s", "S"),
    ("TrancheScreen", "s", "S"),
    ("TrancheScreen", "x", "D"),
    ("TrancheScreen", "m", "E"),
    ("TrancheScreen", "a", "A"),
    ("TrancheScreen", "n", "enter"),
}
APP_KEYS = {key for binding in GputuiApp.BINDINGS for key in binding.key.split(",")}


def bindings():
    """The screen's name, the key that is shown, its other keys, and the action."""
    for module in pkgutil.walk_packages(gputui.ui.__path__, "gputui.ui."):
        importlib.import_module(module.name)
    screens = [KeyedScreen]
    for screen in screens:
        screens += screen.__subclasses__()
    for owner in (*screens, Table):
        for binding in vars(owner).get("BINDINGS", ()):
            key, *others = binding.key.split(",")
            yield owner.__name__, key, others, binding.action


def test_a_key_means_one_thing_on_every_screen():
    assert [
        (screen, key, action)
        for screen, key, _, action in bindings()
        if {action, action.partition("(")[0]}.isdisjoint(KEY_MAP.get(key, "").split())
    ] == []


def test_released_keys_still_work_and_no_other_key_has_a_second_meaning():
    assert {
        (screen, other, key)
        for screen, key, others, _ in bindings()
        for other in others
        if other not in SYNONYMS.get(key, "").split()
    } == RELEASED_KEYS


def test_no_screen_takes_a_key_of_the_app():
    assert APP_KEYS.isdisjoint(
        key for _, first, others, _ in bindings() for key in (first, *others)
    )


def test_each_tab_shows_the_key_of_its_screen():
    tabs = {name: str(key) for key, name in enumerate(chrome.SECTION_LABELS, 1)}
    assert tabs == {name: section.key for name, section in SECTIONS.items()}


async def test_the_tabs_show_where_you_are_and_take_clicks(fleet):
    app = GputuiApp(fleet)
    async with app.run_test(size=(80, 24)) as pilot:
        await shows(app, "▐1 Fleet▌ 2 Jobs 3 Burn-in 4 History 5 Timeline 6 Capacity", "12 ok")
        await type_keys(app, "enter")
        await shows(app, "▐1 Fleet▌", "No findings")
        await type_keys(app, "H")
        await shows(app, "▐4 History▌")
        await pilot.click(offset=(lines(app)[1].index("Jobs"), 1))
        await shows(app, "▐2 Jobs▌", "No job is running")


@pytest.mark.parametrize("yields", [0, 1, 3])
@pytest.mark.parametrize("typed", ["zzqq", ""])
async def test_paging_a_palette_that_has_only_just_opened(fleet, typed, yields):
    app = GputuiApp(fleet)
    async with app.run_test():
        for key in ("ctrl+p", *typed, "pageup", "pagedown"):
            await app.on_event(Key(key, key_to_character(key)))
            for _ in range(yields):
                await asyncio.sleep(0)
        await app.key_queue.join()
        assert app.screen.query_one("Input").value == typed
        await type_keys(app, "escape")
        await shows(app, "12 ok")


async def test_each_key_of_a_burst_finds_what_the_one_before_opened(fleet):
    app = GputuiApp(fleet)
    async with app.run_test():
        await type_keys(app, "slash", "q", "backspace", *"n07", "enter")
        await shows(app, "“n07”: 1 of 12")
        assert listed(app) == ["n07"]
        await type_keys(app, "ctrl+p", *"n11", "enter")
        await shows(app, "n11 ok", "No findings")
        await type_keys(app, "escape", "enter", "down", "escape", "escape", "escape", "2")
        await shows(app, "No job is running")


async def test_keys_act_in_an_app_that_is_run_as_the_command_runs_it(fleet):
    async def operator(pilot):
        await type_keys(pilot.app, "2", "escape")
        pilot.app.exit(0)

    app = GputuiApp(fleet)
    await app.run_async(headless=True, auto_pilot=operator)
    assert app.return_code == 0


@pytest.mark.parametrize(("seed", "size"), [(1, (80, 24)), (2, (160, 48)), (3, (50, 14))])
@pytest.mark.slow
async def test_random_keys_break_nothing(make_full_fleet, monkeypatch, tmp_path, seed, size):
    """With no `y` and no `s`, nothing is confirmed and no shell opens, so no node is contacted."""

    def refuse(*_):
        raise GputuiError("A typed path may lie outside the test's folder.")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warranty, "write_bundle", refuse)
    monkeypatch.setattr(GputuiApp, "action_quit", lambda self: None)
    keys = sorted({*KEY_MAP, *APP_KEYS, "backspace", "é"} - {"s", "ctrl+c", "ctrl+q"})
    keys += ["enter", "escape"] * 6 + ["tab", "down"] * 3
    chance = random.Random(seed)
    app = GputuiApp(await make_full_fleet("none"))
    async with app.run_test(size=size) as pilot:
        for section in "123456":
            await type_keys(app, *["escape"] * 4, section)
            for _ in range(5):
                await type_keys(app, *chance.choices(keys, k=chance.choice([1, 3, 12])))
                if chance.random() < 0.5:
                    await settle(pilot)
        await type_keys(app, *["escape"] * 4, "1")
        await shows(app, "▐1 Fleet▌")
        assert "gpu" in text(app)
