"""Exact float32, whatever the host has asked of torch; and the ways to ask for less."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch

from ..errors import UsageError, quoted

NARROW_TYPES = (torch.float16, torch.bfloat16)

Precision = Literal["fp32", "tf32", "bf16", "fp16"]
# The type of the activations, where that is not the net's own.
PRECISIONS: dict[str, torch.dtype | None] = {
    "fp32": None,
    "tf32": None,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def chosen_precision(precision: Precision, mixed_precision: bool = False) -> Precision:
    """What the two options say together. `mixed_precision` alone means "bf16"."""
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise UsageError(f"precision must be one of {quoted(PRECISIONS)}, not {precision!r}")
    if mixed_precision and precision == "tf32":
        raise UsageError("mixed_precision contradicts precision='tf32'; give only one of them")
    return "bf16" if mixed_precision and precision == "fp32" else precision


class _ThreadWish(threading.local):
    tf32 = False


class _Tf32Flags:
    """They are the process's, so threads are counted in and out, and one that wants exact wins."""

    def __init__(self) -> None:
        self.wish = _ThreadWish()
        self._lock, self._exact, self._loose = threading.Lock(), 0, 0
        self._conv_before = self._matmul_before = ""

    @contextmanager
    def held(self, tf32: bool) -> Iterator[None]:
        before, self.wish.tf32 = self.wish.tf32, tf32
        self._count(tf32, 1)
        try:
            yield
        finally:
            self._count(tf32, -1)
            self.wish.tf32 = before

    def _count(self, tf32: bool, change: int) -> None:
        backends: Any = torch.backends
        conv, matmul = backends.cudnn.conv, backends.cuda.matmul
        with self._lock:
            was_loose = self._loose and not self._exact
            if not (self._exact or self._loose):
                self._conv_before = conv.fp32_precision
            self._loose += change * tf32
            self._exact += change * (not tf32)
            is_loose = self._loose and not self._exact
            conv.fp32_precision = (
                "ieee" if self._exact else "tf32" if self._loose else self._conv_before
            )
            if is_loose and not was_loose:
                self._matmul_before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
            elif was_loose and not is_loose:
                matmul.fp32_precision = self._matmul_before


_flags = _Tf32Flags()


def allow_tf32() -> AbstractContextManager[None]:
    """Let the modules that this thread calls in the block use TF32 on CUDA, in backward too.

    Their convolutions and inner products then keep about three digits.
    """
    return _flags.held(True)


def is_tf32_allowed() -> bool:
    return not torch.compiler.is_compiling() and _flags.wish.tf32


def is_autocasting(device: torch.device) -> bool:
    kind = device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def exact(device: torch.device, tf32: bool = False) -> AbstractContextManager[object]:
    """Compute in the tensors' own type for a while: no autocast, and TF32 only if asked for."""
    return _exact_on_cuda(device, tf32) if device.type == "cuda" else without_autocast(device)


@contextmanager
def _exact_on_cuda(device: torch.device, tf32: bool) -> Iterator[None]:
    # cuDNN's backward kernel takes no argument for that.
    with without_autocast(device), _flags.held(tf32):
        yield
