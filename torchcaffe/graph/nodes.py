"""What a resolved net consists of. Blobs and parameters are compared by identity."""

from dataclasses import dataclass, field

from ..core.shapes import Shape
from ..errors import CaffeError
from ..formats import Definition, StoredBlob
from ..formats.schema import Message
from ..layers import Layer, Param, Source
from .state import State

AUTOMATIC = "(automatic)"


@dataclass(eq=False)
class GraphBlob:
    name: str
    shape: Shape | None = None  # None where something above it is unsupported or unknown
    loss_weight: float = 0.0
    view_of: "GraphBlob | None" = None  # the first blob in the same memory

    @property
    def memory(self) -> "GraphBlob":
        return self.view_of or self


@dataclass(eq=False)
class GraphParam:
    """The values of a parameter, which several layers may share."""

    owner: "Node"
    index: int
    lr_mult: float = 1.0
    decay_mult: float = 1.0
    inline: StoredBlob | None = None

    @property
    def spec(self) -> Param:
        return self.owner.param_specs[self.index]


@dataclass(eq=False)
class Node:
    """A layer in its place in the net."""

    message: Message  # with its phase set, and its bottoms renamed after Splits
    origin: int | None  # its position in the file
    inserted: bool = False  # a Split that the file does not have
    is_replaced: bool = False  # a data layer whose tops `input_shapes` has made inputs
    training: bool | None = None  # the layer's own `phase`, which overrides the net's
    layer: Layer = field(default_factory=lambda: Layer(None))  # until its type is known
    bottoms: list[GraphBlob] = field(default_factory=list)
    tops: list[GraphBlob] = field(default_factory=list)
    bottom_shapes: list[Shape] = field(default_factory=list)
    top_shapes: list[Shape] = field(default_factory=list)
    loss_weights: list[float] = field(default_factory=list)
    param_specs: list[Param] = field(default_factory=list)
    params: list[GraphParam] = field(default_factory=list)
    ready: bool = False  # set up, with known shapes
    guessed: bool = False  # not ready, but its parameters are known from stored ones
    occurrence: int = 0  # how many earlier layers with parameters have this name
    problems: list[CaffeError] = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.message.name)

    @property
    def type(self) -> str:
        return str(self.message.type)

    @property
    def label(self) -> str:
        return f"layer {self.name!r} ({self.type or 'no type'})"

    @property
    def is_input(self) -> bool:
        return isinstance(self.layer, Source) and not (self.layer.fillers or self.layer.feeds)

    @property
    def in_place(self) -> tuple[int, ...]:
        """The bottoms that it overwrites."""
        return tuple(i for i, bottom in enumerate(self.bottoms) if bottom in self.tops[i : i + 1])

    @property
    def lacks_params(self) -> bool:
        """Whether it may have parameters, but could not be set up."""
        return not (self.ready or self.guessed) and type(self.layer).setup is not Layer.setup

    def own_lr_mult(self, index: int) -> float:
        """As this layer's `param` entry has it. Without one it is 1, for statistics too."""
        return float(self.message.param[index].lr_mult) if index < len(self.message.param) else 1.0


@dataclass
class Graph:
    definition: Definition
    state: State
    nodes: list[Node]
    blobs: list[GraphBlob]
    inputs: list[GraphBlob]
    outputs: list[GraphBlob]
    input_shapes: dict[str, Shape]  # those that are known, before any in-place layer

    @property
    def params(self) -> list[GraphParam]:
        return list(dict.fromkeys(param for node in self.nodes for param in node.params))
