"""Exact float32, whatever the host has asked of torch."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

NARROW_TYPES = (torch.float16, torch.bfloat16)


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
    kind = device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def exact(device: torch.device) -> AbstractContextManager[object]:
    """Compute in the tensors' own type for a while: no autocast, and no TF32 in cuDNN."""
    return _exact_on_cuda(device) if device.type == "cuda" else without_autocast(device)


@contextmanager
def _exact_on_cuda(device: torch.device) -> Iterator[None]:
    # cuDNN's backward kernel takes no argument for that.
    with without_autocast(device), _without_tf32:
        yield
