"""The GPU vendors that the agent can read."""

from typing import Tuple, Type

from .amdgpu_backend import AmdgpuBackend
from .backend import Backend
from .files import Files
from .nvml_backend import NvmlBackend

BACKENDS: Tuple[Type[Backend], ...] = (NvmlBackend, AmdgpuBackend)


def backend_of(files: Files) -> Type[Backend]:
    """That of the vendor with the most GPUs on the bus. In a tie, the first."""
    return max(BACKENDS, key=lambda backend: len(backend.gpus_on_bus(files)))
