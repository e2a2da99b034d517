"""What a monitor has seen is stored, whenever it is stopped."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.waiting import eventually


async def test_a_write_that_is_waiting_for_a_thread_is_not_lost(fleet):
    loop, gate = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(max_workers=1))
    await fleet.open_store()
    fleet["n01"].log("NVRM: Xid (PCI:0000:10:00): 48, DBE")
    await fleet.run_for(1)
    loop.run_in_executor(None, gate.wait)  # it takes the only thread
    try:
        running = asyncio.create_task(fleet.run())
        await eventually(fleet._exchanging.locked)
        running.cancel()
        for _ in range(10):  # so that the cancel reaches every task
            await asyncio.sleep(0)
    finally:
        gate.set()
    await asyncio.wait([running])
    stored = fleet.site.store.kernel_events(["n01"], 0, 10)
    assert [event.message.code for event in stored.get("n01", ())] == [48]
