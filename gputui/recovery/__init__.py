"""From a fault to service again: recoveries, and what the recorder does by itself."""
