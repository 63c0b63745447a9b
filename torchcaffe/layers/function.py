"""Runs a layer's forward and backward as a torch.autograd.Function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .base import Context, Layer, as_tuple
from .tracing import in_row_order


class Call(NamedTuple):
    layer: Layer
    training: bool
    needs: tuple[bool, ...]
    input_count: int
    in_place: tuple[int, ...]  # the bottoms that this layer overwrites
    late: tuple[int, ...]  # positions in `reads` of the blobs that later layers overwrite
    in_rows: bool  # the tops go to a user's code


def reads(layer: Layer, inputs: Sequence[Any], tops: Sequence[Any]) -> list[Any]:
    """Those of a layer's inputs and tops that its backward reads."""
    return [*(inputs if layer.reads_inputs else ()), *(tops if layer.reads_tops else ())]


class LayerFunction(torch.autograd.Function):
    """`apply(call, *inputs, *state)` gives the tops, a probe for each late blob, and new state.

    Caffe's backward reads a blob after later in-place layers have changed it, which a tape cannot
    know when it records. So the blob's final value comes back as the gradient of its probe; see
    module/overwrites.py.
    """

    @staticmethod
    def forward(tape: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        layer, inputs = call.layer, list(tensors[: call.input_count])
        shapes = [tuple(tensor.shape) for tensor in inputs]
        ctx = Context(call.training, call.needs, shapes, tensors[call.input_count :])
        # Autograd forbids later in-place operations on an input or a view that we return.
        tops = [
            top.clone() if any(top is tensor for tensor in inputs) else top.detach()
            for top in as_tuple(layer.forward(ctx, *inputs))
        ]
        tops = in_row_order(tops) if call.in_rows else tops
        if layer.reads_own_overwrite:
            for index in call.in_place:
                inputs[index] = tops[index]
        blobs = reads(layer, inputs, tops)
        probes = [blobs[i].new_zeros(()).expand_as(blobs[i]) for i in call.late]

        tape.call, tape.shapes, tape.state_count = call, shapes, len(ctx.state)
        tape.top_shapes, tape.blob_count = [tuple(top.shape) for top in tops], len(blobs)
        tape.save_for_backward(*blobs, *ctx.private)
        constant = [top for index, top in enumerate(tops) if index in layer.constant_tops]
        tape.mark_non_differentiable(*constant, *ctx.new_state)
        if not torch.compiler.is_compiling():
            tape.set_materialize_grads(False)
        return (*tops, *probes, *ctx.new_state)

    @staticmethod
    @once_differentiable
    def backward(tape: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, top_count = tape.call, len(tape.top_shapes)
        given = [grad for grad in grads[:top_count] if grad is not None]
        if not given:
            return (None,) * (1 + call.input_count + tape.state_count)
        top_diffs = [
            given[0].new_zeros(shape) if grad is None else grad
            for grad, shape in zip(grads[:top_count], tape.top_shapes, strict=True)
        ]
        if not call.layer.takes_any_layout:
            top_diffs = [diff.contiguous() for diff in top_diffs]
        saved = tape.saved_tensors
        blobs = list(saved[: tape.blob_count])
        for offset, position in enumerate(call.late):
            if grads[top_count + offset] is not None:
                blobs[position] = grads[top_count + offset]

        ctx = Context(call.training, call.needs, tape.shapes)
        first_top = call.input_count if call.layer.reads_inputs else 0
        ctx.inputs, ctx.tops = blobs[:first_top], blobs[first_top:]
        ctx.private = saved[tape.blob_count :]
        diffs = as_tuple(call.layer.backward(ctx, *top_diffs))
        wanted = [
            diffs[i] if need and i < len(diffs) else None for i, need in enumerate(call.needs)
        ]
        return (None, *wanted, *[None] * tape.state_count)
