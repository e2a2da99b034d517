"""A table for each GPU vendor. Its back end on the node is in `gputui/node/backends.py`."""

import re

from gputui.core.vendors.amd import AMD
from gputui.core.vendors.nvidia import NVIDIA
from gputui.core.vendors.vendor import Vendor

__all__ = ["AMD", "NVIDIA", "VENDORS", "Vendor", "vendor_in_log", "vendor_named", "vendor_of_model"]

VENDORS = {vendor.name: vendor for vendor in (NVIDIA, AMD)}


def vendor_named(name: str | None) -> Vendor:
    """A record that names none is of NVIDIA's GPUs, as all were in format 1."""
    return VENDORS.get(name or "", NVIDIA)


def vendor_of_model(model: str) -> Vendor:
    named = (each for each in VENDORS.values() if each.models and re.search(each.models, model))
    return next(named, NVIDIA)


def vendor_in_log(line: str) -> Vendor | None:
    """None if the line does not show it."""
    marked = (each for each in VENDORS.values() if each.log_marks)
    return next((each for each in marked if re.search(each.log_marks, line)), None)
