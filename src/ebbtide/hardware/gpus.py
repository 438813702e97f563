"""Which GPUs this process may use."""

import os

from ebbtide.model.errors import ConfigError
from ebbtide.model.resources import CARD, Amounts

VISIBLE = "CUDA_VISIBLE_DEVICES"
# Where NVIDIA's driver shows itself, on Linux and under WSL. Without it, NVML is not loaded.
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")


def _restriction() -> list[str] | None:
    if VISIBLE not in os.environ:
        return None
    names = [name.strip() for name in os.environ[VISIBLE].split(",")]
    # As CUDA does, stop at the first entry that names no device.
    valid = [name.isdigit() or name.startswith(("GPU-", "MIG-")) for name in names]
    return names[: [*valid, False].index(False)]


def detect() -> list[str]:
    if not any(map(os.path.exists, _DRIVER_FILES)):
        return []
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        present = [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()
    allowed = _restriction()
    return present if allowed is None else [n for n in allowed if n in present or not n.isdigit()]


def device_ids(total: Amounts) -> list[str]:
    """What CUDA calls each of a node's cards."""
    count, allowed = sum(name.startswith(CARD) for name in total), _restriction()
    if allowed is None:
        return [str(index) for index in range(count)]
    if count > len(allowed):
        raise ConfigError(f"{count} GPUs are declared, but {VISIBLE} allows only {len(allowed)}")
    return allowed[:count]
