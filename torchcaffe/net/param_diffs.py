"""Brings the diffs that layers compute into the parameters' own storage."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from torch import Tensor

from ..core.blob import Blob
from ..core.memory import Memory
from ..kernels import foreach

ReadyCallback = Callable[[list[int]], object]

_MOST_WAITING_BYTES = 2**24


class ParamDiffs:
    """For one backward. With `batched`, diffs wait, so that one kernel stores many."""

    def __init__(
        self, params: Sequence[Blob], batched: bool, on_ready: ReadyCallback | None
    ) -> None:
        self._params, self._batched, self._on_ready = params, batched, on_ready
        self._waiting: dict[Memory, tuple[bool, Tensor, Tensor]] = {}
        self._bytes = 0
        self._final: list[int] = []

    def put(self, blob: Blob, diff: Tensor, replace: bool) -> None:
        """Add the diff to the blob's, or with `replace` put it in the place of that."""
        memory = blob.diff_memory
        if memory in self._waiting:  # a shared parameter
            self.store()
        replace = replace or memory.is_cleared
        target = memory.overwritable(diff.shape) if replace else memory.writable(diff.shape)
        if self._batched:
            self._waiting[memory] = replace, target, diff
            self._bytes += target.nbytes
        elif replace:
            target.copy_(diff)
        else:
            target.add_(diff)

    def pass_owner(self, indices: Sequence[int]) -> None:
        """No further layer has a part in the diffs of these parameters."""
        self._final += indices
        if self._bytes >= _MOST_WAITING_BYTES or (self._on_ready and not self._batched):
            self.finish()

    def finish(self) -> None:
        """Store what waits, and report the diffs that are final."""
        self.store()
        final, self._final = self._final, []
        zero([self._params[i] for i in final if self._params[i].diff_memory.is_cleared])
        if final and self._on_ready:
            self._on_ready(final)

    def store(self) -> None:
        # One pair of another type or layout would cost every pair a kernel of its own.
        groups: dict[object, list[tuple[bool, Tensor, Tensor]]] = defaultdict(list)
        for entry in self._waiting.values():
            replace, _, diff = entry
            groups[replace, diff.dtype, diff.is_contiguous()].append(entry)
        for group in groups.values():
            replaces, targets, diffs = zip(*group, strict=True)
            (foreach.copy_ if replaces[0] else foreach.add_)(targets, diffs)
        self._waiting, self._bytes = {}, 0


def zero(params: Sequence[Blob]) -> None:
    """Zero their diffs."""
    if used := [blob for blob in params if blob.diff_memory.allocated]:
        foreach.zero_([blob.diff_memory.overwritable(blob.shape) for blob in used])
