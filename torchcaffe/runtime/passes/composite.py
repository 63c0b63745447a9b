"""Several steps as one layer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from ...core.shapes import Shape
from ...layers import Context, Layer, Param
from ...layers.base import Tops
from ..conditions import conditions_for
from ..loop import Runner
from ..program import Program, Step
from ..site import Site
from ..unit import Unit


class Composite(Layer):
    """Its shapes, its errors and its plain forward are those of its parts."""

    takes_any_layout = True
    keeps_layout = False  # as in a Runner

    def __init__(self, parts: Sequence[Step], outputs: Sequence[int] = ()) -> None:
        self.program = Program.of_steps(parts, outputs or parts[-1].tops)
        self.units = [part.unit for part in parts if part.unit is not None]

    def as_step(self, tensors: Mapping[str, Tensor], bottoms: tuple[int, ...] = ()) -> Step:
        """The step that takes the place of its parts. `bottoms` may name a value twice."""
        self.program = replace(self.program, inputs=bottoms or self.program.inputs)
        self.runner = Runner(self.program, self.keeps_layout)
        program, kinds = self.program, [unit.site.type for unit in self.units]
        params = [Param(name, tuple(x.shape)) for name, x in tensors.items()]
        counts = len(program.inputs), len(program.outputs)
        site = Site(self.units[0].name, " + ".join(kinds), "", *counts, params)
        unit = Unit(self, site, list(tensors.values())).eval()
        return Step(program.steps[0].key, program.inputs, program.outputs, unit)

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        shapes = dict(zip(self.program.inputs, bottoms, strict=True))
        for part, unit in zip(self.program.steps, self.units, strict=True):
            tops = unit.top_shapes([shapes[value] for value in part.bottoms])
            shapes.update(zip(part.tops, tops, strict=True))
        return [shapes[value] for value in self.program.outputs]

    def forward(self, ctx: Context, *inputs: Tensor) -> Tops:
        bottoms = inputs[: len(self.program.inputs)]
        return self.runner.run({}, bottoms, conditions_for(bottoms))

    def largest_on_the_way(self, largest: float) -> float:
        """`Layer.top_bound`, as if the parts formed a chain."""
        for unit in self.units:
            after = unit.top_bound(largest)
            largest = largest if after < largest else after  # so that NaN wins
        return largest

    def describe(self) -> dict[str, object]:
        return {}
