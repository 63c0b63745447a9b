"""How a batch gets from the thread that prepares it to the net's device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.arrays import Array
from ..core.shapes import Shape


class Unfinished(NamedTuple):
    """A top that travels as `parts`, of which `finish` makes its values on the device."""

    parts: Sequence[Tensor]
    finish: Callable[..., Tensor]


Top = Array | Unfinished


class Sent(NamedTuple):
    tops: list[Unfinished]
    arrived: torch.cuda.Event | None


class Uploader:
    """`send` runs ahead of the net, in the background. `receive` never makes the host wait."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._is_cuda = device, device.type == "cuda"

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        # torch deals streams from a small pool for each priority, and graphs capture on the usual.
        return torch.cuda.Stream(self.device, priority=-1)

    def buffer(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Host memory that is sent without another copy."""
        with torch.cuda.device(self.device) if self._is_cuda else nullcontext():
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._is_cuda)

    def send(self, batch: Sequence[Top] | Exception) -> Sent | Exception:
        if isinstance(batch, Exception):
            return batch
        with torch.cuda.stream(self._stream) if self._is_cuda else nullcontext():
            tops = [self._send(top) for top in batch]
        return Sent(tops, self._stream.record_event() if self._is_cuda else None)

    def _send(self, top: Top) -> Unfinished:
        if not isinstance(top, Unfinished):
            top = Unfinished([torch.from_numpy(top)], _as_it_is)
        pinned = (part.pin_memory() if self._is_cuda else part for part in top.parts)
        return Unfinished([part.to(self.device, non_blocking=True) for part in pinned], top.finish)

    def receive(self, sent: Sent) -> list[Tensor]:
        if sent.arrived is not None:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(sent.arrived)
            for top in sent.tops:
                for part in top.parts:
                    part.record_stream(stream)  # or the next batch could take its memory too soon
        return [top.finish(*top.parts) for top in sent.tops]


def _as_it_is(values: Tensor) -> Tensor:
    return values
