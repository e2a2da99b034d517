"""Python imports this as it starts, when this folder is on PYTHONPATH. It turns timing on.

Every interpreter that a job starts reads this file, however old, so its syntax is plain.
"""

import sys

_OLDEST_PYTHON = (3, 9)

if sys.version_info >= _OLDEST_PYTHON:
    try:
        from gputui_timings import startup  # type: ignore[import-not-found]
    except Exception as error:
        sys.stderr.write("gputui: timing is off: the hook is damaged: " + repr(error) + "\n")
    else:
        startup.watch_imports()
        startup.run_shadowed_sitecustomize()
