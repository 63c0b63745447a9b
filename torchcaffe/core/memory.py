"""The buffer behind a blob's data or diff."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .precision import NARROW_TYPES
from .shapes import Shape, count


class Memory:
    """Values that one or more blobs see, each in its own shape.

    Until a user asks for them, the values are whichever tensor a layer last produced, in any
    layout and perhaps in a narrower type; or only a way to compute them. After that the memory is
    pinned: one contiguous buffer that results are copied into, so that the user's views stay live.

    NumPy cannot view a GPU, so there it gets a mirror on the host. As in Caffe, whichever side was
    last handed out for writing is copied to the other when that one is needed.
    """

    def __init__(self, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        self.capacity = capacity
        self.dtype = dtype
        self.device = device
        self.spare = False  # nobody has read the latest tensor, so its next reader may overwrite it
        self._buffer: Tensor | None = None
        self._latest: Tensor | None = None  # when pinned, a view of the buffer
        self._recipe: Callable[[], Tensor] | None = None  # in the place of the latest tensor
        self._has_negative_zeros = False  # in the latest tensor, where they stand for 0
        self._awaits_zeros = False  # the buffer was cleared, but not yet written
        self._mirror: Tensor | None = None
        self._mirror_is_ahead, self._mirror_is_behind = False, True

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()
        state = vars(Memory(self.capacity, self.dtype, self.device))
        if self._buffer is not None:
            state["_buffer"] = state["_latest"] = _ByValue(self._buffer)
        elif (values := self._loose_values()) is not None:
            state["_latest"] = _ByValue(values)
        return state

    @property
    def allocated(self) -> bool:
        return self._latest is not None or self._recipe is not None

    @property
    def pinned(self) -> bool:
        return self._buffer is not None

    @property
    def is_cleared(self) -> bool:
        """Whether its values are zeros that nobody has written out."""
        return self._awaits_zeros or not self.allocated

    @property
    def has_negative_zeros(self) -> bool:
        """Whether `stored` may give -0 where `read` gives 0."""
        return self._has_negative_zeros

    def pin(self, shape: Shape) -> Tensor:
        """A new live, writable view."""
        self._will_change()
        return self._view(shape)

    def _view(self, shape: Shape) -> Tensor:
        # A buffer made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            if self._buffer is None:
                latest = self._loose_values()
                self.take(torch.zeros(self.capacity, dtype=self.dtype, device=self.device))
                assert self._buffer is not None
                if latest is not None:
                    self._buffer[: latest.numel()].view(latest.shape).copy_(latest)
            return self._buffer[: count(shape)].view(shape).detach()

    def _loose_values(self) -> Tensor | None:
        latest = self._latest if self._recipe is None else self._recipe()
        return latest + 0 if latest is not None and self._has_negative_zeros else latest

    def on_host(self, shape: Shape) -> Tensor:
        """A view on the CPU, of which only the values may be changed."""
        return self.writable(shape) if self.device.type == "cpu" else self.mirror(shape)

    def offset_on_host(self, address: int) -> int | None:
        """How many bytes into what `on_host` views that address lies, if it lies there."""
        host = self._buffer if self.device.type == "cpu" else self._mirror
        if host is not None and 0 <= address - host.data_ptr() < host.nbytes:
            return address - host.data_ptr()
        return None

    def mirror(self, shape: Shape) -> Tensor:
        with torch.inference_mode(False):
            if self._mirror is None:
                self._mirror = torch.empty(self.capacity, dtype=self.dtype, device="cpu")
            if self._mirror_is_behind:
                self._catch_up()
                self._mirror.copy_(self._view((self.capacity,)))
            self._mirror_is_ahead, self._mirror_is_behind = True, False
            return self._mirror[: count(shape)].view(shape)

    def _catch_up(self) -> None:
        if self._awaits_zeros:
            self._awaits_zeros = False
            self._view((self.capacity,)).zero_()
        if self._mirror_is_ahead and self._mirror is not None:
            self._view((self.capacity,)).copy_(self._mirror)
            self._mirror_is_ahead = False

    def _will_change(self) -> None:
        self._catch_up()
        self._mirror_is_behind = True

    def before_replay(self) -> int:
        """The device will use the buffer unseen, as a CUDA graph does. Gives its address, or 0."""
        if self._buffer is None:
            return 0
        self._will_change()
        return self._buffer.data_ptr()

    def take(self, owned: Tensor) -> None:
        """Pin the memory to a contiguous tensor of full capacity that nobody else holds."""
        self._buffer, self._latest, self._recipe = owned.view(-1), owned, None
        self.spare = self._has_negative_zeros = self._awaits_zeros = False

    def read(self, shape: Shape) -> Tensor:
        """The values, not to be written."""
        values = self.operand(shape)
        return values if values.dtype == self.dtype else values.to(self.dtype)

    def operand(self, shape: Shape) -> Tensor:
        """The values, perhaps in a narrower type."""
        return self.stored(shape) + 0 if self._has_negative_zeros else self.stored(shape)

    def stored(self, shape: Shape) -> Tensor:
        """The values as they were given to `write`, not to be written unless they were `spare`."""
        self.spare = False
        if self._mirror_is_ahead or self._awaits_zeros:
            self._catch_up()
        latest = self._latest if self._recipe is None else self._recipe()
        if latest is not None and latest.shape == shape:
            return latest
        if self._buffer is None:
            if latest is None:
                return torch.zeros(shape, dtype=self.dtype, device=self.device)
            if latest.numel() == count(shape):
                return latest.reshape(shape)
        self._latest = view = self._view(shape)
        return view

    def writable(self, shape: Shape) -> Tensor:
        """Like `pin`, but quicker: the view is kept, so only its values may be changed."""
        self._will_change()
        return self.stored(shape) if self._buffer is not None else self._view(shape)

    def overwritable(self, shape: Shape) -> Tensor:
        """Like `writable`, for a caller who replaces every value."""
        if self._awaits_zeros and count(shape) == self.capacity:
            self._awaits_zeros = False
        return self.writable(shape)

    def clear_lazily(self) -> None:
        """Make the values zeros for whoever asks next. Earlier views see them only from then on."""
        if self._buffer is None:
            self._latest = self._recipe = None
        else:
            self._awaits_zeros, self._mirror_is_ahead, self._mirror_is_behind = True, False, True

    def write(self, values: Tensor, spare: bool = False, negative_zeros: bool = False) -> None:
        """Store values, which may be kept as they are. If `spare`, nobody else has them.

        With `negative_zeros`, a -0 among them stands for 0, to all but the callers of `stored`.
        """
        if self._buffer is None:
            self.spare = spare and not values.is_inference()
            is_kept = values.dtype == self.dtype or values.dtype in NARROW_TYPES
            self._latest = values if is_kept else values.to(self.dtype)
            self._recipe, self._has_negative_zeros = None, negative_zeros
        else:
            self.writable(values.shape).copy_(values + 0 if negative_zeros else values)

    def defer(self, recipe: Callable[[], Tensor]) -> None:
        """Store values that are computed only if someone asks for them."""
        if self._buffer is None:
            self._latest, self._recipe = None, recipe
            self.spare = self._has_negative_zeros = False
        else:
            self.write(recipe())

    def defers(self, recipe: object) -> bool:
        """Whether that recipe still stands for the values, which nobody has written since."""
        return self._recipe is not None and self._recipe is recipe


@dataclass
class _ByValue:
    """Pickles as a copy of the tensor.

    `multiprocessing` would move a tensor into memory that both processes share, and so pull it
    from under its NumPy views.
    """

    tensor: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        tensor = self.tensor
        raw = None if tensor.is_meta else tensor.cpu().flatten().contiguous().view(torch.uint8)
        values = None if raw is None else raw.numpy()
        return _rebuild, (values, tuple(tensor.shape), tensor.dtype, tensor.device)


def _rebuild(raw: Any, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        if raw is None or not raw.size:
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.tensor(raw, device=device).view(dtype).view(shape)
