"""The contract that every layer type follows. docs/extending.md explains it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from ..errors import ShapeError, UsageError
from ..fillers import Filler
from ..formats import StoredBlob
from ..formats.schema import Message
from ..limits import MAX_AXES
from ..shapes import Shape

aten = torch.ops.aten

Tops = Tensor | Sequence[Tensor]
Diffs = Tensor | Sequence[Tensor | None] | None

MANY = 2**31


@dataclass(frozen=True)
class Param:
    """A parameter blob that a layer asks for."""

    name: str  # its key in a state_dict, after the layer's
    shape: Shape
    filler: Filler = field(default_factory=Filler)
    learned: bool = True  # false for statistics, which become buffers
    multiplier: float | None = None  # its lr_mult and decay_mult, if a file's do not count


class Context:
    """One call of a layer: what its forward and backward may know.

    A layer's inputs are its bottoms, then its parameters.
    """

    spare: Sequence[int] = ()  # bottoms that nothing else sees, so that a top may go there

    def __init__(
        self,
        training: bool,
        needs: Sequence[bool],
        shapes: Sequence[Shape],
        state: Sequence[Tensor] = (),
    ) -> None:
        self.training = training
        self.needs = needs  # for each input, whether backward must give its diff
        self.shapes = shapes  # of the inputs
        self.state = state  # what the last forward left for this one
        self.new_state: Sequence[Tensor] = ()
        self.inputs: Sequence[Tensor] = ()  # in backward, with `reads_inputs`
        self.tops: Sequence[Tensor] = ()  # in backward, with `reads_tops`
        self.private: Sequence[Tensor] = ()

    def save(self, *tensors: Tensor) -> None:
        """Keep private values for backward. Whatever overwrites a blob leaves these alone."""
        if any(self.needs):
            self.private = tensors

    @property
    def saved(self) -> Sequence[Tensor]:
        if not self.private:
            raise UsageError("backward needs values from this layer's forward; run that first")
        return self.private


class Layer:
    """A layer type: its checks, its shapes and its arithmetic.

    An instance holds plain values only: no tensors, and no messages. Forward and backward never
    write into their arguments, unless `ctx.spare` allows. Errors need not name the layer; its
    driver adds that.
    """

    type: ClassVar[str]
    function: ClassVar[Any]  # the torch.autograd.Function that register_layer makes

    # The fewest and the most.
    bottom_count: tuple[int, int] = (1, 1)
    top_count: tuple[int, int] = (1, 1)

    # Caffe has no tape: backward sees these blobs as they are then, overwritten or not.
    reads_inputs = False
    reads_tops = False
    # In place, backward gets a copy of the bottom, unless Caffe reads the top in its stead.
    reads_own_overwrite = False
    allows_in_place = True

    refused_bottoms: tuple[int, ...] = ()  # asking for their diff is an error
    unforced_bottoms: tuple[int, ...] = ()  # force_backward passes them over
    constant_tops: tuple[int, ...] = ()  # no gradient enters through them
    writes_all_diffs = False  # backward, if it runs, ignores propagate_down
    overwrites_param_diffs = False  # in a Net, where other layers add to them
    is_loss = False  # its first top is implied, and has weight 1 by default

    shares_data = False  # the tops are views of the first input
    shares_diff: Literal["never", "from reshape", "from backward"] = "never"
    shapes_depend_on_values = False
    unrolls_axis_0 = False  # forward loops over it, so an export fixes its size
    carries_state = False  # from one forward to the next
    makes_new_top = False  # in memory of its own, which it does not save
    takes_any_layout: ClassVar[bool] = True  # users' types get contiguous tensors instead

    def __init__(self, spec: Message) -> None:
        """Read and check the settings in `spec`, a LayerParameter."""

    def setup(self, /, *bottoms: Any, **unused: Any) -> Sequence[Param]:
        """Called once, with the bottoms' shapes. Return the parameters."""
        return ()

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> Sequence[Shape] | None:
        """Shapes for `setup` that would give these stored parameters, where the net declares none.

        Any may be missing or wrong. The sizes that they do not settle do not matter.
        """
        return None

    def reshape(self, /, *bottoms: Any, **unused: Any) -> Sequence[Shape]:
        """Check the bottoms' shapes and return the tops'."""
        return [bottoms[0]]

    def forward(self, ctx: Context, /, *inputs: Any, **unused: Any) -> Tops:
        """Compute the tops."""
        raise NotImplementedError

    def backward(self, ctx: Context, /, *top_diffs: Any, **unused: Any) -> Diffs:
        """Return a diff for each input, or None for one that gets none."""
        raise UsageError("this layer type has no backward pass")

    def keep_state(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        """Take the `ctx.new_state` of a forward. Return the next one's `ctx.state`."""
        return state

    def arrange_stored(self, stored: dict[int, StoredBlob]) -> dict[int, StoredBlob]:
        """A weights file's blobs for this layer, by the positions of its parameters."""
        return stored

    def accepts_stored(self, stored: Shape, wanted: Shape) -> bool:
        """Whether to load a parameter that has the right count but, for Caffe, the wrong shape."""
        return all(size == 1 for size in wanted)

    def caution(self, /, *bottoms: Any, **unused: Any) -> str | None:
        """A warning about these shapes, given when the net is built."""
        return None

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        """Twice the multiply-adds in the matrix products of a forward pass."""
        return 0

    def describe(self) -> dict[str, object]:
        """The settings worth printing."""
        return {name: value for name, value in vars(self).items() if _is_setting(name, value)}


class Source(Layer):
    """A layer without bottoms. Its tops are shaped once, and keep any shape that a user gives."""

    bottom_count = (0, 0)
    top_count = (1, MANY)

    # One for each top. Without them or `feeds`, the tops are inputs of the net.
    fillers: Sequence[Filler] = ()
    feeds = False  # its forward gives the tops

    def declared_shapes(self) -> Sequence[Shape] | None:
        return None


def shape_from_axis(axis: int, sizes: Shape) -> Shape:
    """A shape that has those sizes from `axis` on, and is 1 elsewhere."""
    if abs(axis) > MAX_AXES:
        raise ShapeError(f"axis {axis} is past a blob's limit of {MAX_AXES} axes")
    return (*[1] * axis, *sizes, *[1] * (-axis - len(sizes)))


def differ_only_in_ones(a: Shape, b: Shape) -> bool:
    return [size for size in a if size != 1] == [size for size in b if size != 1]


def copied(x: Tensor) -> Tensor:
    """In row order, and never a view: a top must not share memory with a bottom by chance."""
    return x.clone(memory_format=torch.contiguous_format)


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _is_setting(name: str, value: object) -> bool:
    simple = isinstance(value, int | float | str | tuple)
    return simple and not name.startswith("_") and not hasattr(Layer, name)


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """One value for each channel, or one for all, lined up with axis 1 of `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 2))
