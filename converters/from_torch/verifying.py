"""Compares a written net with its module, at a tolerance that float32 can meet."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torchcaffe.core.shapes import show
from torchcaffe.errors import warn
from torchcaffe.formats.files import FilePath

from ..check import TOLERANCE, Check, describe, mismatch, repeatable, worst
from ..probing import Shapes
from ..running import working_copy
from ..trees import tree_map_only
from .trials import Trials

# Two float32 computations may differ by this many times what rounding was seen to do to one.
_MARGIN = 8
_NUDGES = 3
# Agreement to no better than this shows nothing.
_LOOSEST = 1e-2


def verify(trials: Trials, second: Shapes, shown: FilePath) -> Check:
    """On the example, on noise in its shapes, and on noise in the second shapes."""
    sizes = describe(trials.example)
    example = _check(trials, trials.args, shown, f"the example, {sizes}")
    checks = {sizes: [example]}
    for shapes in (trials.example, second)[: 1 + (second != trials.example)]:
        noise = _check(trials, trials.draw(shapes), shown, f"noise in {describe(shapes)}")
        checks.setdefault(describe(shapes), []).append(noise)
    if (best := min(each.relative for group in checks.values() for each in group)) > _LOOSEST:
        raise mismatch(
            shown,
            f"it differs by {best:.3g} of the largest value at best. Rounding alone moves the "
            "module's own outputs about as much, so that no check can tell if the net is right",
        )
    if example.relative > TOLERANCE:
        warn(
            f"{shown}: on the example, this net differs from its module by {example.relative:.3g} "
            "of the largest value. Rounding alone moves the module's own outputs about as much"
        )
    groups = {name: worst(group) for name, group in checks.items()}
    return worst([Check(name, group.difference, group.relative) for name, group in groups.items()])


def _check(trials: Trials, args: tuple[Any, ...], shown: FilePath, compared: str) -> Check:
    return compare(trials, args, trials.run_model(args), trials.run_net(args), shown, compared)


def compare(
    trials: Trials,
    args: tuple[Any, ...],
    wanted: Mapping[str, Tensor],
    got: Sequence[Tensor],
    shown: FilePath = "",
    compared: str = "",
) -> Check:
    """Raise unless each output agrees to 1e-4 of its largest value, or as far as rounding lets."""
    checks, rounded = [], None
    for (name, want), found in zip(wanted.items(), got, strict=True):
        gap, largest = _gap(want, found), _largest(want)
        if gap > TOLERANCE * largest:
            rounded = _rounded_otherwise(trials, args) if rounded is None else rounded
            if gap > _MARGIN * max(_gap(want, other[name]) for other in [wanted, *rounded]):
                detail = f"differs by up to {gap:.3g}, where its largest value is {largest:.3g}"
                if want.shape != found.shape:
                    detail = f"has shape {show(found.shape)} instead of {show(want.shape)}"
                raise mismatch(shown, f"with {compared}, {name!r} {detail}")
        checks.append(Check(compared, gap, gap / largest if gap < largest else float(gap > 0)))
    return worst(checks)


def _gap(want: Tensor, got: Tensor) -> float:
    if want.shape != got.shape:
        return math.inf
    want, got = want.cpu().double(), got.cpu().double()
    gaps = (want - got).abs()[(want != got) & ~(want.isnan() & got.isnan())]
    return float(gaps.nan_to_num(math.inf, math.inf).max()) if gaps.numel() else 0.0


def _largest(values: Tensor) -> float:
    """Pooling's empty windows hold -FLT_MAX, which would hide any difference."""
    sizes = values.cpu().double().abs()
    return float(sizes.where(sizes < 1e38, 0).max()) if sizes.numel() else 0.0


def _rounded_otherwise(trials: Trials, args: tuple[Any, ...]) -> list[dict[str, Tensor]]:
    """The module's outputs in float64, and for inputs that are off in their last bit."""
    with repeatable():
        nudged = [tree_map_only(Tensor, _nudge, args) for _ in range(_NUDGES)]
    results = []
    for each in nudged:
        with suppress(Exception):  # a module may refuse a value in any way
            results.append(trials.run_model(each))
    with suppress(Exception):  # it may not be copied, or name float32 itself
        results.append(
            trials.run_model(
                tree_map_only(Tensor, _widen, args), working_copy(trials.model).double()
            )
        )
    return results


def _nudge(x: Tensor) -> Tensor:
    """Away from 0, so that a label or an index stays what it was."""
    if not x.is_floating_point():
        return x
    step = torch.finfo(torch.float32).eps * (x.abs() if x.any() else 1)
    return x + torch.copysign(step * torch.rand(x.shape).to(x), x)


def _widen(x: Tensor) -> Tensor:
    return x.cpu().double() if x.is_floating_point() else x.cpu()
