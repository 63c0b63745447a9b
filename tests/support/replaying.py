"""A stand-in for CUDA graphs, on the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tape(TorchDispatchMode):
    """Like a graph, it keeps operators, their numbers and their memory, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and "empty" not in op.__name__:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        for op, args, kwargs, kept in self.calls:
            for old, new in zip(tree_leaves(kept), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class StandIn:
    """In place of CudaRecorder. Each tape that it records is added to `tapes`."""

    def __init__(self, tapes):
        self.tapes = tapes

    def stream_for_replay(self):
        return 0

    def rehearse(self, work):
        work()
        return True

    def record(self, work):
        with Tape() as tape:
            work()
        self.tapes.append(tape)
        return tape.replay
