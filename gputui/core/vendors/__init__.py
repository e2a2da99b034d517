"""A table for each GPU vendor. Its back end on the node is in `gputui/node/backends.py`."""

from gputui.core.vendors.amd import AMD
from gputui.core.vendors.nvidia import NVIDIA
from gputui.core.vendors.vendor import Vendor

__all__ = ["AMD", "NVIDIA", "VENDORS", "Vendor", "vendor_named"]

VENDORS = {vendor.name: vendor for vendor in (NVIDIA, AMD)}


def vendor_named(name: str | None) -> Vendor:
    """A record that names none is of NVIDIA's GPUs, as all were in format 1."""
    return VENDORS.get(name or "", NVIDIA)
