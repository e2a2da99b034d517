"""Draws the docs' screenshots from the demo, once its simulated faults have appeared."""

import asyncio
import re
from pathlib import Path

from gputui.demo.launch import simulated_site
from gputui.monitoring.monitor import Monitor
from gputui.ui.app import GputuiApp

DOCS = Path(__file__).parents[1] / "docs"
FAULTS_APPEAR_S = 75
RUN_S = 80
CONNECT_S = 8
UNTIL_CHECK_S = 26


def save(app: GputuiApp, name: str) -> None:
    svg = app.export_screenshot(title="gputui demo (simulated hardware)", simplify=True)
    svg = svg.replace("<svg class", '<svg xml:space="preserve" class')
    (DOCS / name).write_text(re.sub(r"(?s)@font-face \{.*?\}", "", svg))  # no fonts from the web


async def draw_recovery() -> None:
    with simulated_site(48, amd_nodes=4) as site:
        app = GputuiApp(Monitor(site, await site.hosts()))
        async with app.run_test(size=(110, 28)) as pilot:
            await asyncio.sleep(CONNECT_S)
            for keys, wait_s in (("v", 3), ("jy", UNTIL_CHECK_S)):
                await pilot.press(*keys)
                await asyncio.sleep(wait_s)
            save(app, "recovery.svg")


async def main() -> None:
    with simulated_site(48, amd_nodes=4) as site:
        app = GputuiApp(Monitor(site, await site.hosts()))
        async with app.run_test(size=(140, 36)) as pilot:
            await asyncio.sleep(FAULTS_APPEAR_S)
            await pilot.press("down")
            save(app, "fleet.svg")
            await pilot.resize_terminal(140, 48)
            await pilot.press("slash", *"gpu041", "enter", "enter")
            await pilot.pause(2)
            save(app, "node.svg")
            await pilot.resize_terminal(160, 48)
            await pilot.press("2", "down", "down")  # past the two hung jobs
            await pilot.pause(2)
            save(app, "jobs.svg")
            await pilot.press("4")
            await pilot.pause(3)
            save(app, "history.svg")
            await pilot.press("6")
            await pilot.pause(3)
            save(app, "capacity.svg")
            await pilot.press("7")
            await pilot.pause(3)
            save(app, "report.svg")
            await pilot.press("5")
            await pilot.pause(2)
            save(app, "timeline.svg")
            await pilot.resize_terminal(160, 31)
            for keys, wait_s in (("3", 1), ("b", 3), ("y", RUN_S)):
                await pilot.press(*keys)
                await asyncio.sleep(wait_s)
            save(app, "burn-in.svg")


if __name__ == "__main__":
    asyncio.run(main())
    asyncio.run(draw_recovery())
