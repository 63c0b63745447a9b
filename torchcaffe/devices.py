"""Devices, and exact float32 on them."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from .errors import UsageError, warn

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


class _Tf32Ban:
    """cuDNN's flag is the process's: the first thread in sets it, and the last out restores it."""

    def __init__(self) -> None:
        self._lock, self._entries, self._before = threading.Lock(), 0, ""

    def __enter__(self) -> None:
        settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        with self._lock:
            if not self._entries:
                self._before, settings.fp32_precision = settings.fp32_precision, "ieee"
            self._entries += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._entries -= 1
            if not self._entries:
                torch.backends.cudnn.conv.fp32_precision = self._before  # type: ignore[attr-defined]


_without_tf32 = _Tf32Ban()


def is_autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


@contextmanager
def exact(device: torch.device) -> Iterator[None]:
    """Compute in the tensors' own type for a while: no autocast, and no TF32 in cuDNN."""
    # cuDNN's backward kernel takes no argument for that.
    with without_autocast(device), _without_tf32 if device.type == "cuda" else nullcontext():
        yield
