"""What an export does about the state that recurrent layers keep from one call to the next."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchcaffe.errors import ConversionError, quoted
from torchcaffe.layers.plain.recurrent import Recurrence
from torchcaffe.layers.stock.recurrent import LSTM, RNN
from torchcaffe.module.stock import StockModule, origin_of, wiring_of
from torchcaffe.runtime.unit import is_unwatched

from .running import layers_of, run

WAYS_OUT = (
    "Set expose_hidden, and pass the state in and out yourself; or, if every call starts a "
    "sequence, export with zero_state=True or --zero-state"
)


class Starting(nn.Module):
    """Stands for an LSTM or RNN in an export, where each call starts anew."""

    def __init__(self, recurrence: Recurrence, from_zero: bool, is_whole: bool) -> None:
        super().__init__()
        self.recurrence = recurrence
        self.from_zero = from_zero  # or else a stream that goes on from the last call is an error
        self.is_whole = is_whole  # each stream is one sequence, whatever cont holds

    def forward(self, x: Tensor, cont: Tensor, start: Tensor | None = None) -> Any:
        net = self.recurrence
        if start is None and self.from_zero:
            start = x.new_zeros(net.states, 1, x.shape[1], net.hidden_size)
        return net(x, torch.ones_like(cont) if self.is_whole else cont, start)


def settle_states(
    stock: nn.Module, source: str, zero_state: bool, whole_sequences: bool, can_refuse: bool
) -> list[str]:
    """Changes a stock copy. Returns the layers for which the file has to refuse to go on."""
    from_zero, guarded = zero_state or whole_sequences, []
    for net in [module for module in stock.modules() if isinstance(module, StockModule)]:
        for key, child in list(net.named_children()):
            if isinstance(child, Recurrence):
                guarded += [
                    origin_of(net).layers[line.layer].name
                    for line in wiring_of(net).statements
                    if line.expression == f"self.{key}(_0, _1)"
                ]
                setattr(net, key, Starting(child, from_zero, whole_sequences))
    others = [unit for unit in layers_of(stock) if unit.layer.carries_state]
    if from_zero:
        for unit in others:
            vars(unit.layer)["resumes"] = lambda *bottoms: torch.tensor(False)
        return []
    if refused := [*([] if can_refuse else guarded), *(unit.name for unit in others)]:
        raise ConversionError(
            f"{source}: an export cannot keep the state of {quoted(refused)} from one call to the "
            f"next. {WAYS_OUT}"
        )
    return guarded


def _readers_of_cont(model: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if isinstance(module, Recurrence)
        or (is_unwatched(module) and isinstance(module.layer, LSTM | RNN))
    ]


def ignore_cont(model: nn.Module) -> None:
    """Has a working copy take each stream for one whole sequence."""
    for module in _readers_of_cont(model):
        module.register_forward_pre_hook(lambda _, xs: (xs[0], torch.ones_like(xs[1]), *xs[2:]))


def mark_starts(model: nn.Module, inputs: Sequence[Tensor], restarts: bool) -> None:
    """Turns the random inputs that end up as a cont into a real one, in place."""
    seen: list[Tensor] = []
    readers = _readers_of_cont(model)
    hooks = [m.register_forward_pre_hook(lambda _, xs: seen.append(xs[1].clone())) for m in readers]
    if hooks:
        run(model, inputs)
    for hook in hooks:
        hook.remove()
    for cont in seen:
        flags = torch.ones_like(cont)
        flags[0] = 0
        if restarts:
            flags[len(flags) // 2, 0] = 0
        values, order = cont.flatten().sort()
        for x in inputs:  # which layers may have reshaped or transposed
            own, places = x.flatten().sort()
            if x.dtype == cont.dtype and own.equal(values):
                x.view(-1)[places] = flags.flatten()[order]
