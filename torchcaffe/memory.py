"""The buffer behind a blob's data or diff."""

import torch
from torch import Tensor

from .shapes import Shape, count


class Memory:
    """Values that one or more blobs see, each in its own shape.

    Until a user asks for them, the values are whichever tensor a layer last produced, in any
    layout, and nobody writes into that tensor. After that the memory is pinned: one contiguous
    buffer that results are copied into, so that the user's views stay live.
    """

    def __init__(self, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        self.capacity = capacity
        self.dtype = dtype
        self.device = device
        self._buffer: Tensor | None = None
        self._latest: Tensor | None = None  # when pinned, a view of the buffer

    @property
    def allocated(self) -> bool:
        return self._latest is not None

    @property
    def pinned(self) -> bool:
        return self._buffer is not None

    def pin(self, shape: Shape) -> Tensor:
        """A new live, writable view."""
        # A buffer made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            if self._buffer is None:
                self._buffer = torch.zeros(self.capacity, dtype=self.dtype, device=self.device)
                latest, self._latest = self._latest, self._buffer
                if latest is not None:
                    self._buffer[: latest.numel()].view(latest.shape).copy_(latest)
            return self._buffer[: count(shape)].view(shape).detach()

    def take(self, owned: Tensor) -> None:
        """Pin the memory to a contiguous tensor of full capacity that nobody else holds."""
        self._buffer, self._latest = owned.view(-1), owned

    def read(self, shape: Shape) -> Tensor:
        """The values, not to be written."""
        latest = self._latest
        if latest is not None and latest.shape == shape:
            return latest
        if self._buffer is None:
            if latest is None:
                return torch.zeros(shape, dtype=self.dtype, device=self.device)
            if latest.numel() == count(shape):
                return latest.reshape(shape)
        self._latest = view = self.pin(shape)
        return view

    def write(self, values: Tensor) -> None:
        """Store values. They may be kept as they are, so nobody may write into them later."""
        if self._buffer is None:
            self._latest = values if values.dtype == self.dtype else values.to(self.dtype)
        else:
            self.read(values.shape).copy_(values)
