"""What a resolved net consists of. Blobs and parameters are compared by identity."""

from dataclasses import dataclass, field

from ..errors import CaffeError, DefinitionError, UnsupportedError, quoted, warn
from ..formats import Definition, StoredBlob
from ..formats.fork_fields import BLOCK_READERS
from ..formats.schema import Message
from ..layers import Layer, Param, Source
from ..layers.joining import Crop
from ..layers.python import refusal
from ..shapes import Shape
from .crop_offsets import describe_shift, shifted_crops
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

    def problems(self, need_shapes: bool = True) -> list[CaffeError]:
        """Everything that keeps this net from running, each with its file and line."""
        source = self.definition.source
        by_origin = {node.origin: node for node in self.nodes if node.origin is not None}
        found: list[tuple[int, CaffeError]] = []
        for unknown in self.definition.unknown:
            node = None if unknown.layer is None else by_origin.get(unknown.layer)
            # The settings of a layer that does not run cannot change a result.
            if node or unknown.layer is None or not unknown.path[0].endswith("_param"):
                text = f"{node.label}: {unknown.text}" if node else unknown.text
                found.append((unknown.line, UnsupportedError(f"{source}:{unknown.line}: {text}")))
        for node in self.nodes:
            for error in node.problems:
                line = self.definition.line(node.origin)
                place = f"{source}:{line}" if line else source
                found.append((line, type(error)(f"{place}: {node.label}: {error}")))
        errors = [error for _, error in sorted(found, key=lambda item: item[0])]
        missing = [blob.name for blob in self.inputs if blob.name not in self.input_shapes]
        if missing and (need_shapes or any(node.lacks_params for node in self.nodes)):
            makers = [n for n in self.nodes if n.is_input and n.type == "Python" and not n.ready]
            or_else = "".join(f". Or run {n.label}: {refusal(n.message)}" for n in makers[:1])
            errors.append(
                DefinitionError(
                    f"{source}: the file does not declare the shapes of {quoted(missing)}; give "
                    f"them as input_shapes={{{missing[0]!r}: (N, C, H, W), ...}}, or on the "
                    f"command line as --input-shape {missing[0]}=N,C,H,W{or_else}"
                )
            )
        return errors + self._ambiguous_crops() if need_shapes else errors

    def check(self, need_shapes: bool = True, quiet: bool = False) -> None:
        """Raise one error that lists every problem. If there is none, give any warnings."""
        errors = self.problems(need_shapes)
        if any(isinstance(error, UnsupportedError) for error in errors):
            raise UnsupportedError(
                "this net cannot run:\n  " + "\n  ".join(map(str, errors)) + "\n"
                "Remove what is not supported, stop before it with load(..., outputs=[...]), or "
                "add it with torchcaffe.register_layer."
            )
        if errors:
            raise type(errors[0])("\n".join(map(str, errors)))
        for caution in () if quiet else self.cautions():
            warn(caution)

    def cautions(self) -> list[str]:
        texts = [
            f"{node.label}: {text}"
            for node in self.nodes
            if node.ready and (text := node.layer.caution(*node.bottom_shapes))
        ]
        texts += [
            f"{node.label}: its {block.name} has no effect, since only type {reader!r} reads that"
            for node in self.nodes
            if node.layer.comes_from != "user"
            for block, _ in node.message.ListFields()
            if (reader := BLOCK_READERS.get(block.name, node.type)) != node.type and node.ready
        ]
        return [f"{self.definition.source}: {text}" for text in texts]

    def _ambiguous_crops(self) -> list[CaffeError]:
        running = {node.origin for node in self.nodes if type(node.layer) is Crop}
        net, origins = self.definition.message, self.definition.origins
        shifted = {at: cut for at, cut in shifted_crops(net).items() if origins[at] in running}
        if not shifted:
            return []
        return [DefinitionError(f"{self.definition.source}: {describe_shift(net, shifted)}")]
