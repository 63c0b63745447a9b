"""Computes what depends on shapes alone, such as an SSD's priors, only when those change."""

from torch import Tensor

from ...kernels.onednn import Kernel
from ...layers import Context
from ..program import Program, Step
from .composite import Composite


class Remembered(Composite):
    def kernel(self, ctx: Context, *bottoms: Tensor) -> Kernel:
        tops = self.forward(ctx, *bottoms)
        return lambda *unused: tops


def remember_constants(program: Program) -> Program:
    readers = program.readers()
    parts: dict[int, tuple[Step, ...]] = {}  # for each constant value, the steps that give it
    for step in program.steps:
        # A user's module could write into the remembered tensor.
        is_private = all(r is None or r.unit is not None for v in step.tops for r in readers[v])
        if step.unit is None or step.unit.site.params or not (step.bottoms and is_private):
            continue
        layer = step.unit.layer
        if not layer.reads_values:
            parts.update(dict.fromkeys(step.tops, (step,)))
        elif layer.only_moves_values and all(value in parts for value in step.bottoms):
            earlier = dict.fromkeys(part for value in step.bottoms for part in parts[value])
            parts.update(dict.fromkeys(step.tops, (*earlier, step)))

    def is_merged(reader: Step | None) -> bool:
        return reader is not None and len(parts.get(next(iter(reader.tops), -1), ())) > 1

    steps = []
    for step in program.steps:
        if not (step.tops and step.tops[0] in parts):
            steps.append(step)
        elif not all(is_merged(reader) for value in step.tops for reader in readers[value]):
            steps.append(Remembered(parts[step.tops[0]]).as_step({}))
    return program.with_steps(steps)
