"""Finds which of a node's GPUs each of torch's devices is."""

from collections.abc import Sequence

from msgspec import Struct

from gputui.core.telemetry import GpuIdentity
from gputui.diagnosis.kernel_lines import slot_of


class DeviceId(Struct, frozen=True):
    """What torch says of a device. An old torch says neither."""

    pci: str | None = None
    uuid: str | None = None


def gpus_of(devices: Sequence[DeviceId], gpus: Sequence[GpuIdentity]) -> tuple[int | None, ...]:
    """Each device's index in `gpus`. The partitions of a GPU share its address."""
    by_slot = {slot: index for index, gpu in enumerate(gpus) if (slot := slot_of(gpu.pci))}
    by_uuid = {gpu.uuid: index for index, gpu in enumerate(gpus) if gpu.uuid}

    def gpu_of(device: DeviceId) -> int | None:
        if slot := slot_of(device.pci):
            return by_slot.get(slot)
        return by_uuid.get(device.uuid or "", 0 if len(devices) == len(gpus) == 1 else None)

    return tuple(map(gpu_of, devices))


def model_of(gpu: GpuIdentity) -> str | None:
    """A partition has its mode in its name, so that it is never compared with a whole GPU."""
    mode = gpu.partition_mode if gpu.partitioned else None
    return f"{gpu.model} {mode}" if gpu.model and mode else gpu.model
