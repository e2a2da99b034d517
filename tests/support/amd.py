"""An MI300X node, as a made-up sysfs tree behind a test node."""

import zlib

from gputui.demo.amdgpu_files import AmdGpuState, changing_files, fixed_files
from gputui.node.amdgpu_kfd import PROCESSES

BUSES = (0x05, 0x1B, 0x3D, 0x68, 0x9D, 0x9E, 0xBD, 0xDD)
#: HIP's order is not that of the bus.
KFD_NODES = (5, 3, 2, 4, 9, 7, 6, 8)


class AmdNode:
    def __init__(self, hardware, gpus=8, **state):
        self.hardware = hardware
        first_id = zlib.crc32(str(hardware.folder).encode()) << 16
        self.gpus = [
            AmdGpuState(f"0000:{bus:02x}:00.0", first_id + n, f"69{first_id + n}", node, **state)
            for n, (bus, node) in enumerate(zip(BUSES[:gpus], KFD_NODES, strict=False))
        ]
        hardware.launch_with(driver=False)
        hardware.write("/sys/module/amdgpu/version", "6.10.5\n")
        self.path(PROCESSES).mkdir(parents=True, exist_ok=True)
        for gpu in self.gpus:
            self._write(fixed_files(gpu) | changing_files(gpu))

    def path(self, path):
        return self.hardware.folder / "root" / path.lstrip("/")

    def file(self, gpu, name):
        """`name` may be a pattern, as hwmon/*/temp2_input."""
        folder = self.path(self.gpus[gpu].folder)
        return next(folder.glob(name), folder / name)

    def set(self, gpu=None, **changes):
        for each in self.gpus if gpu is None else [self.gpus[gpu]]:
            vars(each).update(changes)
            self._write(changing_files(each))

    def log(self, gpu, text):
        self.hardware.log(f"amdgpu {self.gpus[gpu].pci}: amdgpu: {text}")

    def _write(self, files):
        for path, content in files.items():
            self.hardware.write(path, content)
