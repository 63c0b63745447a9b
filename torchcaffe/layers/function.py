"""Runs a layer's forward and backward as a torch.autograd.Function."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..core.precision import exact, is_tf32_allowed
from ..errors import CaffeError, UsageError, warn
from ..kernels.modes import forward_mode_depth, runs_while_tracing, uncompiled
from . import derivatives
from .base import Layer
from .calling import Prepared
from .context import Context


class Notice:
    """A warning that a net gives only once."""

    def __init__(self) -> None:
        self._is_given = False

    def give(self, label: str, flaw: str) -> None:
        if not self._is_given:
            self._is_given = True
            warn_of_flaw(label, flaw)


@runs_while_tracing
def warn_of_flaw(label: str, flaw: str) -> None:
    warn(
        f"{label}: {flaw}. The gradient is Caffe's, and not the true derivative; for that, give "
        "the in-place layer a top of its own"
    )


@dataclass
class Call:
    prepared: Prepared
    label: str
    in_place: tuple[int, ...]  # the bottoms that this layer overwrites
    late: tuple[int, ...]  # positions in `reads` of the blobs that later layers overwrite
    flaw: str | None  # how working in place makes Caffe's gradient false
    notice: Notice | None
    top_count: int
    new_state_count: int = 0  # these two are for TransformableFunction, whose forward sets them
    private_is_constant: bool = False


def reads(layer: Layer, inputs: Sequence[Any], tops: Sequence[Any]) -> list[Any]:
    """Those of a layer's inputs and tops that its backward reads."""
    return [*(inputs if layer.reads_inputs else ()), *(tops if layer.reads_tops else ())]


class LayerFunction(torch.autograd.Function):
    """`apply(call, *inputs, *state)` gives the tops, a probe for each late blob, and new state.

    Caffe's backward reads a blob after later in-place layers have changed it, which a tape cannot
    know when it records. So the blob's final value comes back as the gradient of its probe; see
    runtime/overwrites.py.
    """

    @staticmethod
    def forward(tape: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        if torch.compiler.is_compiling():  # which cannot hand backward a size from outside
            shapes = [tuple(x.shape) for x in tensors[: len(call.prepared.shapes)]]
            call = replace(call, prepared=Prepared(*call.prepared[:2], shapes, None))
        results, ctx = _forward(call, tensors)
        for position in call.prepared.situation.leeway.spare:
            if results[0] is tensors[position]:
                tape.mark_dirty(results[0])
        _record(tape, call, tensors, results, ctx.private, ctx.private_is_constant, False)
        return results

    @staticmethod
    def backward(tape: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        again = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        return _backward(tape, grads, tape.call.prepared.situation.needs, again)


class TransformableFunction(torch.autograd.Function):
    """The same for torch.func and forward mode, at twice the cost. Private values come last."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, ctx = _forward(call, tensors)
        call.new_state_count, call.private_is_constant = len(ctx.new_state), ctx.private_is_constant
        return (*results, *(tensor.detach() for tensor in ctx.private))

    @staticmethod
    def setup_context(tape: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        call, *tensors = inputs
        private = output[call.top_count + len(call.late) + call.new_state_count :]
        _record(tape, call, tensors, output, private, call.private_is_constant, True)

    @staticmethod
    def backward(tape: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        possible = tape.call.prepared.situation.needs
        needs = [need and tape.needs_input_grad[1 + i] for i, need in enumerate(possible)]
        return uncompiled(_backward)(tape, grads, needs, True)

    @staticmethod
    def jvp(tape: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call = tape.call
        # Torch drops the outer tangents within any such rule.
        nested = "forward mode cannot be nested here; put it over reverse mode, as hessian does"
        if reason := _obstacle(call) or (nested if forward_mode_depth() > 1 else None):
            raise UsageError(f"{call.label}: it has no forward-mode derivative: {reason}")
        possible = call.prepared.situation.needs
        needs = [need and tangents[i] is not None for i, need in enumerate(possible)]
        blobs, private, sources = _unpack(tape)
        ctx = _context(call, needs, blobs, private)
        like = next(tangent for tangent in tangents if tangent is not None)
        zeros = [
            torch.zeros(shape, dtype=dtype, device=like.device) for shape, dtype in tape.top_forms
        ]
        if tape.recomputes:
            derivatives.reconnect(call.prepared, ctx, sources)
        results = derivatives.transposed(call.prepared, ctx, zeros, tangents)
        constant = call.prepared.layer.constant_tops
        results = [None if i in constant else tangent for i, tangent in enumerate(results)]
        return (*results, *[None] * (tape.result_count - len(results)))


@cache
def function_for(name: str) -> Any:
    """The Function of that layer type, which is what a `grad_fn` and a profiler show."""
    return type(name, (LayerFunction,), {})


def _forward(call: Call, tensors: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], Context]:
    input_count = len(call.prepared.shapes)
    inputs = tensors[:input_count]
    given, ctx = call.prepared.forward(inputs, tensors[input_count:])
    # Autograd forbids later in-place operations on an input or a view that we return.
    tops = [top.detach() if all(top is not x for x in inputs) else _own(top, ctx) for top in given]
    blobs = _blobs_read(call, inputs, tops) if call.late else ()
    probes = [blobs[i].new_zeros(()).expand_as(blobs[i]) for i in call.late]
    return (*tops, *probes, *ctx.new_state), ctx


def _own(bottom: Tensor, ctx: Context) -> Tensor:
    """A bottom that came back as a top. With spare ones, a kernel has overwritten it."""
    return bottom if ctx.spare else bottom.clone()


def _blobs_read(call: Call, inputs: Sequence[Tensor], tops: Sequence[Tensor]) -> list[Tensor]:
    layer = call.prepared.layer
    if layer.reads_own_overwrite and call.in_place:
        inputs = [tops[i] if i in call.in_place else x for i, x in enumerate(inputs)]
    return reads(layer, inputs, tops)


def _record(
    tape: Any,
    call: Call,
    tensors: Sequence[Tensor],
    results: Sequence[Tensor],
    private: Sequence[Tensor],
    private_is_constant: bool,
    transformable: bool,
) -> None:
    layer, needs, tops = (
        call.prepared.layer,
        call.prepared.situation.needs,
        results[: call.top_count],
    )
    blobs = _blobs_read(call, tensors[: len(needs)], tops)
    compiling = torch.compiler.is_compiling()
    varies = not private_is_constant and any(x.is_floating_point() for x in private)
    # A second derivative needs the inputs: to derive private values again, or to refuse.
    sources: Sequence[Tensor] = ()
    if (varies or call.flaw or layer.is_opaque) and not compiling:
        # Through `data`, statistics may be updated in place before backward.
        versioned = [transformable or (i < len(needs) and needs[i]) for i in range(len(tensors))]
        sources = [x if kept else x.data for x, kept in zip(tensors, versioned, strict=True)]
    tape.call, tape.recomputes, tape.counts = call, varies, (len(blobs), len(private))
    tape.tf32 = is_tf32_allowed()
    tape.tensor_count, tape.result_count = len(tensors), len(results)
    tape.top_forms = [(tuple(top.shape), top.dtype) for top in tops]
    tape.save_for_backward(*blobs, *private, *sources)
    if transformable:
        tape.save_for_forward(*blobs, *private, *sources)
    constant = [top for index, top in enumerate(tops) if index in layer.constant_tops]
    tape.mark_non_differentiable(*constant, *results[call.top_count + len(call.late) :])
    if not compiling:
        tape.set_materialize_grads(False)


def _unpack(tape: Any) -> tuple[list[Tensor], Sequence[Tensor], Sequence[Tensor]]:
    saved, (blobs, private) = tape.saved_tensors, tape.counts
    return list(saved[:blobs]), saved[blobs : blobs + private], saved[blobs + private :]


def _context(
    call: Call, needs: Sequence[bool], blobs: Sequence[Tensor], private: Sequence[Tensor]
) -> Context:
    layer, ctx = call.prepared.layer, call.prepared.context()
    ctx.needs, ctx.private = needs, private
    if layer.reads_inputs:
        ctx.inputs = blobs[: len(needs)]
    if layer.reads_tops:
        ctx.tops = blobs[len(blobs) - call.top_count :]
    return ctx


def _obstacle(call: Call) -> str | None:
    return call.flaw or ("it works outside torch" if call.prepared.layer.is_opaque else None)


def _backward(
    tape: Any, grads: Sequence[Tensor | None], needs: Sequence[bool], again: bool
) -> tuple[Tensor | None, ...]:
    """With `again`, the diffs may be differentiated in their turn."""
    call = tape.call
    given = [grad for grad in grads[: call.top_count] if grad is not None]
    if not given:
        return (None,) * (1 + tape.tensor_count)
    top_diffs = [
        given[0].new_zeros(shape, dtype=dtype) if grad is None else grad
        for grad, (shape, dtype) in zip(grads, tape.top_forms, strict=False)
    ]
    blobs, private, sources = _unpack(tape)
    for position, final in zip(call.late, grads[call.top_count :], strict=False):
        if final is not None:
            blobs[position] = final
    if call.notice is not None:
        call.notice.give(call.label, call.flaw)
    ctx = _context(call, needs, blobs, private)
    if torch.compiler.is_compiling():
        diffs = call.prepared.backward(ctx, top_diffs)
    else:
        try:
            with exact(given[0].device, tape.tf32):
                if again:
                    diffs = derivatives.differentiable_backward(
                        call.prepared, ctx, top_diffs, sources, call.label, _obstacle(call)
                    )
                else:
                    diffs = call.prepared.backward(ctx, top_diffs)
        except CaffeError as error:
            raise type(error)(f"{call.label}: {error}") from None
    return (None, *diffs, *[None] * (tape.tensor_count - len(diffs)))
