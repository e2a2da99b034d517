"""Every Python that a test starts runs this first.

They are short-lived, and the collector's walks over freshly imported modules are up to a third of
their cost.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(200_000)


@atexit.register
def _skip_the_last_walk_over_torch():
    # Other processes keep it, since it is what warns of a coroutine that was never awaited.
    if "torch" in sys.modules:
        gc.freeze()


# To `doctor`, a test's node has no torch, whose import would take seconds each time.
if "/doctor-" in os.environ.get("GPUTUI_RECORDS", ""):
    sys.modules["torch"] = None
