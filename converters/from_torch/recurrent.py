"""LSTM, GRU and RNN, and their cells.

Caffe's LSTM layer computes torch's. It has no GRU and no projection, and its RNN ends in a second
tanh, so those are written step by step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from torchcaffe.core.names import claim_name
from torchcaffe.core.shapes import with_size
from torchcaffe.formats import schema
from torchcaffe.layers.stock.lstm_cell import with_last_gates_swapped

from .arithmetic import add, for_any_batch, multiply, power, subtract
from .draft import FIXED, Blob, Draft
from .learned import linear
from .reordering import flip, permute
from .rules import require_constant, rule
from .shaping import cut, cut_evenly, join, narrow, tile_to

State = Blob | Tensor
# From the input's share of the gates, the last output's share, and the states, to the next states.
Step = Callable[[Draft, Blob, Blob, Sequence[Blob]], list[Blob]]


@dataclass
class _Weights:
    x: Tensor
    h: Tensor
    bias_x: Tensor | None = None
    bias_h: Tensor | None = None
    projection: Tensor | None = None


def _rnn_step(kind: str, net: Draft, x: Blob, h: Blob, states: Sequence[Blob]) -> list[Blob]:
    return [net.add(kind, [add(net, x, h)])]


def _gru_step(net: Draft, x: Blob, h: Blob, states: Sequence[Blob]) -> list[Blob]:
    axis = len(x.shape) - 1
    (x_gates, x_new), (h_gates, h_new) = (
        cut(net, share, axis, [2 * x.shape[axis] // 3]) for share in (x, h)
    )
    reset, keep = cut_evenly(net, net.add("Sigmoid", [add(net, x_gates, h_gates)]), axis, 2)
    new = net.add("TanH", [add(net, x_new, multiply(net, reset, h_new))])
    return [add(net, new, multiply(net, keep, subtract(net, states[0], new)))]


def _lstm_step(net: Draft, x: Blob, h: Blob, states: Sequence[Blob]) -> list[Blob]:
    gates = cut_evenly(net, add(net, x, h), len(x.shape) - 1, 4)
    kinds = ("Sigmoid", "Sigmoid", "TanH", "Sigmoid")
    admit, keep, new, show = (net.add(k, [gate]) for k, gate in zip(kinds, gates, strict=True))
    cell = add(net, multiply(net, keep, states[1]), multiply(net, admit, new))
    return [multiply(net, show, net.add("TanH", [cell])), cell]


def _cell(
    step: Step, net: Draft, x: State, states: State | Sequence[State], *weights: Tensor
) -> Blob | list[Blob]:
    x, given = net.blob(x), _Weights(*weights)
    starts = [_as_blob(net, state, x) for state in _listed(states)]
    shares = linear(net, x, given.x, given.bias_x), linear(net, starts[0], given.h, given.bias_h)
    ends = step(net, *shares, starts)
    return ends if len(ends) > 1 else ends[0]


def _stack(
    step: Step,
    net: Draft,
    x: State,
    states: State | Sequence[State],
    tensors: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    both_ways: bool,
    batch_first: bool,
) -> list[Blob]:
    require_constant(*tensors)
    x, scope, ways = net.blob(x), net.scope, 1 + both_ways
    x = permute(net, x, (1, 0, 2)) if batch_first else x
    net.assume(x, [0])
    net.sequences.append(x)
    starts = [
        state.split(1) if isinstance(state, Tensor) else cut_evenly(net, state, 0, layers * ways)
        for state in _listed(states)
    ]
    ends, each = [], len(tensors) // (layers * ways)
    for layer in range(layers):
        outputs = []
        for way in range(ways):
            index = layer * ways + way
            own = tensors[index * each : (index + 1) * each]
            weights = _Weights(*own[: 4 if has_biases else 2])
            weights.projection = own[-1] if each % 2 else None
            net.scope = f"{scope}_l{layer}{'_reverse' * way}" if layers * ways > 1 else scope
            given = flip(net, x, [0]) if way else x
            start = [state[index] for state in starts]
            if step is _lstm_step and weights.projection is None:
                y, *end = _lstm_layer(net, given, start, weights)
            else:
                y, *end = _unrolled(step, net, given, start, weights)
            outputs.append(flip(net, y, [0]) if way else y)
            ends.append(end)
        net.scope = scope
        x = join(net, outputs, 2)
    finals = [join(net, parts, 0) for parts in zip(*ends, strict=False)]
    return [permute(net, x, (1, 0, 2)) if batch_first else x, *finals]


def _lstm_layer(net: Draft, x: Blob, start: Sequence[State], weights: _Weights) -> list[Blob]:
    """The outputs, the last of them, and the last cell state if that is read."""
    steps, streams, width = *x.shape[:2], weights.h.shape[1]
    exposed = 2 in net.used or any(isinstance(state, Blob) or state.any() for state in start)
    # `cont` is 0 where a sequence starts from zeros. It is made from x, so it follows the batch.
    sums = net.add(
        "Reduction", [x], (steps, streams), reduction_param={"axis": 2}, propagate_down=[False]
    )
    cont = power(net, sums, scale=0, shift=1)
    if not exposed:
        mask = [torch.arange(steps).clamp(max=1)]
        cont = net.add("Scale", [cont], None, mask, scale_param={"axis": 0}, param=[FIXED])
    states = [_as_blob(net, state, x) for state in start] if exposed else []
    biases = (bias for bias in (weights.bias_x, weights.bias_h) if bias is not None)
    blobs = [weights.x, sum(biases, torch.zeros(4 * width)), weights.h]
    settings = {"num_output": width} | ({"expose_hidden": True} if exposed else {})
    tops = net.add_message(
        schema.text().LayerParameter(type="LSTM", recurrent_param=settings),
        [x, cont, *states],
        [(steps, streams, width), *(state.shape for state in states)],
        [with_last_gates_swapped(blob) for blob in blobs],
        main=True,
    )
    return tops if exposed else [tops[0], narrow(net, tops[0], 0, steps - 1, steps)]


def _unrolled(
    step: Step, net: Draft, x: Blob, start: Sequence[State], weights: _Weights
) -> list[Blob]:
    """The outputs, then the last states."""
    scope, states, outputs = net.scope, [_as_blob(net, state, x) for state in start], []

    def shared(*names: str) -> list[dict[str, str]]:
        return [{"name": claim_name(f"{scope}_{name}", net.param_names)} for name in names]

    recurrent = shared("weight_hh", *["bias_hh"] * (weights.bias_h is not None))
    projecting = shared("weight_hr")
    driven = cut_evenly(net, linear(net, x, weights.x, weights.bias_x), 0, x.shape[0])
    for time, share in enumerate(driven):
        net.scope = f"{scope}_t{time}"
        fed = linear(net, states[0], weights.h, weights.bias_h, param=recurrent)
        states = step(net, share, fed, states)
        if weights.projection is not None:
            states[0] = linear(net, states[0], weights.projection, param=projecting)
        outputs.append(states[0])
    net.scope = scope
    return [join(net, outputs, 0), *states]


def _as_blob(net: Draft, state: State, x: Blob) -> Blob:
    """A constant state is added to zeros that are made from x, so that it follows the batch."""
    if isinstance(state, Blob):
        return state
    for axis in {0, len(x.shape) - 1} - {len(x.shape) - 2}:
        x = narrow(net, x, axis, 0, 1)
    zeros = net.add("Power", [x], power_param={"scale": 0}, propagate_down=[False])
    zeros = tile_to(net, zeros, with_size(x.shape, len(x.shape) - 1, state.shape[-1]))
    return add(net, zeros, for_any_batch(state, -2)) if state.any() else zeros


def _listed(states: State | Sequence[State]) -> Sequence[State]:
    return [states] if isinstance(states, Blob | Tensor) else states


_STEPS: dict[str, Step] = {
    "lstm": _lstm_step,
    "gru": _gru_step,
    "rnn_tanh": partial(_rnn_step, "TanH"),
    "rnn_relu": partial(_rnn_step, "ReLU"),
}
for _name, _step in _STEPS.items():
    rule(f"{_name}.input")(partial(_stack, _step))
    rule(f"{_name}_cell")(partial(_cell, _step))
