"""Drops the layers that only hand their bottom on: Split, and Dropout outside training."""

from ..layers.dropout import Dropout
from ..layers.views import Split
from .program import Op, Program


def drop_copies(program: Program) -> None:
    copies, originals = [], dict[int, int]()
    for op in program.ops:
        op.inputs = [originals.get(value, value) for value in op.inputs]
        if _is_copy(op):
            copies.append(op)
            originals.update(dict.fromkeys(op.outputs, op.inputs[0]))
    program.outputs = [originals.get(value, value) for value in program.outputs]
    program.remove(copies)


def _is_copy(op: Op) -> bool:
    kind = type(op.layer)
    return kind is Split or (kind is Dropout and not op.source._fixed_training)
