"""Choosing a device, and waiting for it."""

import time

import torch

from ..errors import UsageError, warn

Device = torch.device | str | int


def usable_device(device: Device, dtype: torch.dtype) -> torch.device:
    """The device that `device` names, with its index, once it is known to hold such tensors."""
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UsageError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    try:
        return torch.empty(0, dtype=dtype, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"device {device!r} cannot be used ({error}); try 'cpu'") from None


def gpu_or_cpu(index: int, asker: str) -> torch.device:
    """That GPU, or on a machine without any the CPU."""
    if not torch.cuda.is_available():
        warn(f"{asker} asks for a GPU, but torch finds none; running on the CPU")
        return torch.device("cpu")
    if not 0 <= index < torch.cuda.device_count():
        last = torch.cuda.device_count() - 1
        raise UsageError(f"{asker} asks for GPU {index}, but the GPUs here are 0 to {last}")
    return torch.device("cuda", index)


def time_when_idle(device: torch.device) -> float:
    """`time.perf_counter()`, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
