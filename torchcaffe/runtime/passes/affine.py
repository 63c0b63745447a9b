"""Folds each run of layers that only scale and shift, such as BatchNorm and Scale, into one."""

from collections.abc import Mapping

from torch import Tensor

from ...kernels import elementwise
from ...kernels.onednn import Kernel
from ...layers import Context
from ...layers.helpers import per_channel
from ..program import Program, Step
from .composite import Composite

Terms = tuple[Tensor, Tensor]  # a factor and an offset: one for each channel, or one for all


class Affine(Composite):
    makes_new_top = takes_any_layout = True
    mixed_precision = "any"

    def forward(self, ctx: Context, x: Tensor, factor: Tensor, offset: Tensor) -> Tensor:  # type: ignore[override]
        if x.dim() < 2:
            return offset.addcmul(x, factor).reshape(x.shape)
        return per_channel(offset, x).addcmul(x, per_channel(factor, x))

    def kernel(self, ctx: Context, x: Tensor, factor: Tensor, offset: Tensor) -> Kernel | None:
        in_place = ctx.spare and x.dim() > 1 and x.dtype == factor.dtype
        return elementwise.scaling_in_place((-1, *[1] * (x.dim() - 2))) if in_place else None

    def top_bound(self, largest: float, *params: Tensor) -> float:
        return self.largest_on_the_way(largest)


def affine_run(first: Step | None, readers: Mapping[int, Step]) -> tuple[list[Step], Terms | None]:
    """Such steps from `first` on, each the only reader of the last; and their terms, in float64."""
    run, total, step = list[Step](), None, first
    while step is not None and step.unit is not None and (terms := step.unit.affine()):
        total = (total[0] * terms[0], total[1] * terms[0] + terms[1]) if total else terms
        run.append(step)
        step = readers.get(step.tops[0])
    return run, total


def fold_affine(program: Program, like: Tensor) -> Program:
    readers, steps, folded = program.sole_readers(), [], set[Step]()
    for step in program.steps:
        if step not in folded:
            run, terms = affine_run(step, readers)
            if terms and len(run) > 1:
                folded.update(run)
                step = Affine(run).as_step(
                    {"factor": terms[0].to(like), "offset": terms[1].to(like)}
                )
            steps.append(step)
    return program.with_steps(steps)
