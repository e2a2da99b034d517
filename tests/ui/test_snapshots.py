"""Each screen as plain text. To accept a change, run with UPDATE_SNAPSHOTS=1 and read the diff."""

import os
from pathlib import Path

import pytest

from gputui.ui.app import GputuiApp
from tests.support.screens import lines, settle, type_keys

SNAPSHOTS = Path(__file__).with_name("snapshots")
#: Each screen, and the keys that lead to it from the one before.
TOUR = {
    "fleet": "",
    "help": "question_mark",
    "racks": "escape m",
    "node": "escape down enter",
    "jobs": "2",
    "burn-in": "3",
    "run": "end enter",
    "output": "enter",
    "history": "4",
    "incidents": "i",
    "incident": "enter",
    "replay": "enter",
    "part": "escape H",
    "timeline": "5",
    "tranche": "enter",
    "capacity": "6",
    "report": "7",
}


def picture(app):
    """Of a dialog, its own frame alone: what shows behind it depends on Textual's caches."""
    frame = app.screen.query_one("#dialog") if app.screen.is_modal else app.screen
    x, y, right, bottom = frame.region.corners
    return "".join(f"{line[x:right].rstrip()}\n" for line in lines(app)[y:bottom])


@pytest.mark.parametrize(("width", "height"), [(80, 24), (160, 48)])
async def test_every_screen_looks_as_it_did(make_full_fleet, width, height):
    app = GputuiApp(await make_full_fleet("slurm"))
    async with app.run_test(size=(width, height)) as pilot:
        await settle(pilot)
        for name, keys in TOUR.items():
            for key in keys.split():
                await type_keys(app, key)
                await settle(pilot)
            shown = picture(app)
            path = SNAPSHOTS / f"{name}-{width}x{height}.txt"
            if os.environ.get("UPDATE_SNAPSHOTS"):
                path.write_text(shown, encoding="utf-8")
            assert shown == path.read_text(encoding="utf-8"), path.name
