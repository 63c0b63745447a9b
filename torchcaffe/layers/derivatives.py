"""Second derivatives and forward mode. Both come from a layer's own backward, so agree with it."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..errors import UsageError
from ..kernels.modes import can_read, is_transforming
from .calling import Prepared
from .context import Context


def differentiable_backward(
    prepared: Prepared,
    ctx: Context,
    top_diffs: Sequence[Tensor],
    sources: Sequence[Tensor],
    label: str,
    obstacle: str | None,
) -> list[Tensor | None]:
    """The diffs, with a graph of their own; or else with one that refuses when it is used.

    `sources` are the inputs and the state of forward, if it saved values derived from them.
    """
    if obstacle is None and sources and not reconnect(prepared, ctx, sources):
        obstacle = "its forward does not give the same values twice"
    if obstacle is None and (diffs := _traced(prepared, ctx, top_diffs)) is not None:
        return diffs
    layer = prepared.layer
    read = [*(ctx.inputs if layer.reads_inputs else ()), *(ctx.tops if layer.reads_tops else ())]
    ctx.private = [x.detach() for x in ctx.private]
    if layer.reads_inputs:
        ctx.inputs = [x.detach() for x in ctx.inputs]
    if layer.reads_tops:
        ctx.tops = [y.detach() for y in ctx.tops]
    with torch.no_grad():
        diffs = prepared.backward(ctx, [g.detach() for g in top_diffs])
    text = f"{label}: it has no second derivative: {obstacle or 'its backward leaves autograd'}"
    causes = (*top_diffs, *read, *sources)
    return [None if diff is None else _Refusal.apply(text, diff, *causes) for diff in diffs]


def _traced(
    prepared: Prepared, ctx: Context, top_diffs: Sequence[Tensor]
) -> list[Tensor | None] | None:
    """The diffs, unless a user's backward computes them out of autograd's sight."""
    if prepared.layer.comes_from != "user" or is_transforming():
        return prepared.backward(ctx, top_diffs)
    # Any diff that is not zero depends on the top's.
    top_diffs = [g if g.requires_grad else g.detach().requires_grad_() for g in top_diffs]
    try:
        diffs = prepared.backward(ctx, top_diffs)
    except RuntimeError:  # NumPy refuses such tensors. Any other error comes again without them
        return None
    lost = [diff for diff in diffs if diff is not None and not diff.requires_grad]
    return None if any(diff.is_meta or diff.any() for diff in lost) else diffs


def reconnect(prepared: Prepared, ctx: Context, sources: Sequence[Tensor]) -> bool:
    """Run forward again, under autograd, so that the values in `ctx` lead back to the inputs.

    They stay what they were. Returns whether forward gave them again.
    """
    inputs, state = sources[: len(prepared.shapes)], sources[len(prepared.shapes) :]
    situation = prepared.situation._replace(tuned=False)
    tops, again = prepared._replace(situation=situation, kernel=None).forward(inputs, state)
    pairs = list(zip(ctx.private, again.private, strict=True))
    ctx.private = [_with_graph_of(fresh, saved) for saved, fresh in pairs]
    if prepared.layer.reads_tops:
        ctx.tops = [_with_graph_of(y, saved) for saved, y in zip(ctx.tops, tops, strict=True)]
    return not any(fresh.requires_grad and _differ(saved, fresh) for saved, fresh in pairs)


def _with_graph_of(fresh: Tensor, saved: Tensor) -> Tensor:
    return saved.detach() + (fresh - fresh.detach()) if saved.is_floating_point() else saved


def _differ(saved: Tensor, fresh: Tensor) -> bool:
    if not (can_read(saved) and saved.numel()):
        return False
    return bool((saved - fresh).abs().amax() > 0.01 * saved.abs().amax())


def transposed(
    prepared: Prepared, ctx: Context, zeros: Sequence[Tensor], tangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The tops' tangents. Backward is linear in the tops' diffs, and this is its transpose."""

    def backward(*top_diffs: Tensor) -> dict[int, Tensor]:
        diffs = prepared.backward(ctx, top_diffs)
        return {index: diff for index, diff in enumerate(diffs) if diff is not None}

    if not backward(*zeros):
        return list(zeros)
    diffs, push = torch.func.vjp(backward, *zeros)[:2]
    return list(push({index: tangents[index] for index in diffs}))


class _Refusal(torch.autograd.Function):
    """Hands a diff on, and raises when anyone asks how that depends on its causes."""

    generate_vmap_rule = True

    @staticmethod
    def forward(text: str, diff: Tensor, *causes: Tensor) -> Tensor:
        return diff.clone()

    @staticmethod
    def setup_context(tape: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        tape.text = inputs[0]

    @staticmethod
    def backward(tape: Any, *unused: Any) -> NoReturn:
        raise UsageError(tape.text)

    @staticmethod
    def jvp(tape: Any, *unused: Any) -> NoReturn:
        raise UsageError(tape.text)
