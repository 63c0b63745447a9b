"""Notes the sizes that a module's Python code acts on, of which a trace keeps no sign."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchcaffe.module import CaffeModule, LayerModule


class SizeReads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.asked: list[object] = []  # through shape, size, numel and the like
        self.sliced: list[int] = []  # a trace leaves out `x[:100]` where that is all of x
        self.calls: list[object] = []
        self.running: list[nn.Module] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # Caffe's layers follow sizes in the written net as they do here.
        if self.running and not isinstance(self.running[-1], CaffeModule | LayerModule):
            self.calls.append(func)
            if isinstance(result, int | torch.Size):
                self.asked.append(result)
            elif func is Tensor.__getitem__:
                self.sliced += _sliced_sizes(*args)
        return result


@contextmanager
def size_reads(model: nn.Module) -> Iterator[SizeReads]:
    reads = SizeReads()

    def leave(*_: object) -> None:
        reads.running.pop()

    with ExitStack() as hooks:
        for module in model.modules():
            enter = module.register_forward_pre_hook(lambda m, _: reads.running.append(m))
            hooks.enter_context(enter)
            hooks.enter_context(module.register_forward_hook(leave, prepend=True))
        with reads:
            yield reads


def _sliced_sizes(x: Tensor, index: object) -> list[int]:
    parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not None]
    gap = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    return [
        x.shape[i if i < gap else i - len(parts)]
        for i, part in enumerate(parts)
        if isinstance(part, slice) and (part.start or part.stop is not None)
    ]
