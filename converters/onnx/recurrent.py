"""Rules for LSTM and RNN.

ONNX's operators cannot start anew within a sequence. So the plain operator is followed by an If,
which goes through the steps one by one whenever `cont` asks for that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchcaffe.errors import ConversionError
from torchcaffe.layers.plain import recurrent as plain

from ..sequences import WAYS_OUT, Starting
from .graph import Node, Slot, Unwritable
from .values import Value, graph, module_rule, op, ops, slot_of

# ONNX has an LSTM's gates as i, o, f, g; and a GRU's as z, r, n.
_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN_TANH": [0]}

Cell = Callable[[Any, Sequence[Any]], list[Any]]  # from x and the states to y and the states


def _cell(module: nn.RNNBase, level: int = 0) -> Cell:
    """One level of the module. Each state is (directions, N, H), and may be left out."""
    if module.mode not in _GATES or module.proj_size or (module.training and module.dropout):
        raise Unwritable("ONNX has no such recurrent operator")
    order, sides = _GATES[module.mode], ["", "_reverse"][: 1 + module.bidirectional]

    def stacked(name: str) -> Tensor:
        gates = [getattr(module, f"{name}_l{level}{side}").chunk(len(order)) for side in sides]
        return torch.stack([torch.cat([each[gate] for gate in order]) for each in gates])

    tensors = [stacked("weight_ih"), stacked("weight_hh")]
    tensors += [torch.cat([stacked("bias_ih"), stacked("bias_hh")], 1)] if module.bias else []
    weights: list[Any] = [*(Value(slot_of(tensor)) for tensor in tensors), None, None][:4]
    settings: dict[str, Any] = {"hidden_size": module.hidden_size}
    settings |= {"direction": "bidirectional"} if module.bidirectional else {}
    settings |= {"linear_before_reset": 1} if module.mode == "GRU" else {}

    def run(x: Any, states: Sequence[Any]) -> list[Any]:
        results = 3 if module.mode == "LSTM" else 2
        y, *last = ops(module.mode.removesuffix("_TANH"), results, x, *weights, *states, **settings)
        return [y.transpose(1, 2).flatten(2) if module.bidirectional else y.squeeze(1), *last]

    return run


@module_rule(nn.LSTM, nn.GRU, nn.RNN)
def _torchs(module: nn.RNNBase, x: Value, hx: Any = None) -> Any:
    if x.ndim != 3:
        raise Unwritable("a sequence needs a batch axis")
    given = [] if hx is None else hx if isinstance(hx, tuple) else [hx]
    y, finals, sides = x.transpose(0, 1) if module.batch_first else x, [], 1 + module.bidirectional
    for level in range(module.num_layers):
        y, *last = _cell(module, level)(y, [s.narrow(0, level * sides, sides) for s in given])
        finals.append(last)
    states = tuple(torch.cat(each) for each in zip(*finals, strict=True))
    return y.transpose(0, 1) if module.batch_first else y, states if len(states) > 1 else states[0]


@module_rule(Starting)
def _from_a_start(module: Starting, x: Value, cont: Any, start: Any = None) -> Any:
    net = module.recurrence
    cell = _cell(net.lstm if isinstance(net, plain.LSTM) else net.get_submodule("rnn"))  # type: ignore[arg-type]
    if module.is_whole:
        y, *last = cell(x, [] if start is None else list(start))
    else:
        if start is not None:
            states = list(start)
        else:
            states = [] if module.from_zero else _checked_zeros(net, cont)
        scaled = states if start is None else [state * cont[0][:, None] for state in states]
        y, *last = cell(x, scaled)
        goes_on = (cont[1:] == 1).all()
        if isinstance(goes_on, Value) or not goes_on:
            y, *last = _unless(goes_on, [y, *last], lambda: _stepwise(net, cell, x, cont, states))
    return net.output(y).tanh() if isinstance(net, plain.RNN) else y, torch.stack(last)


def _checked_zeros(net: plain.Recurrence, cont: Any) -> list[Any]:
    """Zero states. A stream that would go on from the last call asks for a row that is missing."""
    resumes = cont[0] != 0
    if isinstance(resumes, Tensor):
        if resumes.any():
            raise ConversionError(f"its cont does not start at 0, so it needs a state. {WAYS_OUT}")
        return []
    row = resumes.long()
    with graph().naming(f"{graph().layer}/cont_must_start_at_0"):
        return [op("Gather", torch.zeros(1, 1, net.hidden_size), row, axis=1)] * net.states


def _stepwise(net: plain.Recurrence, cell: Cell, x: Any, cont: Any, states: list[Any]) -> list[Any]:
    states = states or [x.new_zeros(1, x.size(1), net.hidden_size)] * net.states
    given = [slot_of(each) for each in (*states, x, cont)]
    inner = [Slot(slot.dtype, slot.dims) for slot in given[:-2]]
    inner += [Slot(slot.dtype, (slot.dims or ())[1:]) for slot in given[-2:]]
    with graph().body(*inner) as body:
        *before, row, flags = map(Value, inner)
        y, *after = cell(row.unsqueeze(0), [torch.mul(s, flags.unsqueeze(1)) for s in before])  # type: ignore[arg-type]
        body.outputs.extend(map(slot_of, [*after, y.squeeze(0)]))
    made = [Slot(slot.dtype, slot.dims) for slot in given[:-2]]
    made.append(Slot(x.dtype, (*x.dims[:2], net.hidden_size)))
    settings = {"body": body, "num_scan_inputs": 2}
    graph().nodes.append(Node("Scan", list(given), made, settings, graph().layer))
    return [Value(slot) for slot in (made[-1], *made[:-1])]


def _unless(condition: Any, usual: list[Any], other: Callable[[], list[Any]]) -> list[Any]:
    if isinstance(condition, Tensor):
        return other()
    with graph().body() as first:
        first.outputs.extend(op("Identity", x).slot for x in usual)
    with graph().body() as second:
        second.outputs.extend(map(slot_of, other()))
    made = [Slot(x.dtype, x.dims) for x in usual]
    branches = {"then_branch": first, "else_branch": second}
    graph().nodes.append(Node("If", [condition.slot], made, branches, graph().layer))
    return [Value(slot) for slot in made]
