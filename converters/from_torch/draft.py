"""A Caffe net under construction. Names are given at the end, when all layers are known."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from torchcaffe.core.shapes import Shape
from torchcaffe.formats import schema
from torchcaffe.formats.schema import Message
from torchcaffe.layers import find_layer_type


class Inexpressible(Exception):
    """An operation has no exact form in Caffe 1.0. The message says why, or what to use instead."""


class Batch(NamedTuple):
    """Where a blob seems to have the batch. A wrong guess costs only the freedom of its size."""

    axis: int = 0
    lead: int = 1  # what is merged into that axis ahead of it, as T is in (T * N, H)


class Call(NamedTuple):
    operator: str
    args: Sequence[Any]


@dataclass(eq=False)
class Blob:
    shape: Shape
    maker: "DraftLayer | None" = None
    batch: Batch = field(default_factory=Batch)
    call: Call | None = None  # the first operation that gave it
    size_varies: bool = False  # with the values, so that `shape` is a guess
    original_name: str = ""  # in a model that came from Caffe
    was_in_place: bool = False


@dataclass(eq=False)
class DraftLayer:
    message: Message
    bottoms: Sequence[Blob]
    weights: Sequence[Tensor]
    wanted_name: str
    main: bool  # it does the work of its operation, and the others help
    tops: list[Blob] = field(default_factory=list)
    inherits_name: bool = False  # from a Caffe layer, so that it has the first claim
    shares_data: bool = False  # its tops are views of its first bottom


class Draft:
    def __init__(self, fork_types: Collection[str] = ()) -> None:
        self.fork_types = fork_types  # which may take the place of stock constructions
        self.layers: list[DraftLayer] = []
        self.batch_size = 1
        self.sequences: list[Blob] = []  # what recurrent layers step through, along axis 0
        self.scope = ""  # names the layers of the operation at hand
        self.expected: Shape = ()  # that operation's first result
        self.used: Collection[int] = ()  # those of its results that are read, if it has several
        self.assumed: list[tuple[Blob, int]] = []
        self.fills: dict[Tensor, Blob] = {}  # constants from zeros_like and its kin; their models
        self.param_names: set[str] = set()

    def assume(self, x: Blob, axes: Iterable[int]) -> None:
        """The layers at hand are right only while the blob keeps its size on those axes."""
        self.assumed += [(x, axis) for axis in axes]

    def assume_all_but_batch(self, x: Blob) -> None:
        self.assume(x, (axis for axis in range(len(x.shape)) if axis != x.batch.axis))

    def add(
        self,
        kind: str,
        bottoms: Sequence[Blob],
        shape: Sequence[int] | None = None,
        weights: Sequence[Tensor] = (),
        main: bool = False,
        **settings: Any,
    ) -> Blob:
        """Add a layer with one top, whose shape is by default the first bottom's."""
        message = schema.text().LayerParameter(type=kind, **settings)
        top = bottoms[0].shape if shape is None else tuple(shape)
        return self.add_message(message, bottoms, [top], weights, main)[0]

    def add_message(
        self,
        message: Message,
        bottoms: Sequence[Blob],
        shapes: Sequence[Shape],
        weights: Sequence[Tensor] = (),
        main: bool = False,
    ) -> list[Blob]:
        layer = DraftLayer(message, bottoms, weights, self.scope, main)
        batch = bottoms[0].batch if bottoms else Batch()
        layer.tops = [Blob(s, layer, batch if batch.axis < len(s) else Batch()) for s in shapes]
        layer.shares_data = getattr(find_layer_type(message.type), "shares_data", False)
        self.layers.append(layer)
        return layer.tops

    def blob(self, value: Blob | Tensor) -> Blob:
        """A constant becomes a Parameter layer that does not learn."""
        if isinstance(value, Blob):
            return value
        if value in self.fills:
            settings = {"scale": 0, "shift": float(value.max())}
            return self.add("Power", [self.fills[value]], power_param=settings)
        shape = {"shape": {"dim": value.shape}}
        return self.add("Parameter", [], value.shape, [value], parameter_param=shape, param=[FIXED])


FIXED = {"lr_mult": 0, "decay_mult": 0}
