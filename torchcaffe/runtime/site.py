"""Where a layer stands in its net."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.shapes import Shape
from ..formats.schema import Message
from ..graph import Node
from ..layers import Param


@dataclass(frozen=True)
class Site:
    name: str
    type: str
    label: str  # for errors: the file and the layer. Empty where inner layers give their own
    bottom_count: int
    top_count: int
    params: Sequence[Param] = ()
    in_place: tuple[int, ...] = ()  # the bottoms that it overwrites
    training: bool | None = None  # the layer's own `phase`, which overrides the net's mode
    bottom_shapes: Sequence[Shape] = ()  # as it was set up
    top_shapes: Sequence[Shape] = ()
    message: Message = None  # its LayerParameter

    @classmethod
    def of(cls, node: Node, source: str) -> "Site":
        return cls(
            node.name,
            node.type,
            f"{source}: {node.label}",
            len(node.bottoms),
            len(node.tops),
            node.param_specs,
            node.in_place,
            node.training,
            node.bottom_shapes,
            node.top_shapes,
            node.message,
        )

    def __deepcopy__(self, memo: dict[int, object]) -> "Site":
        return self
