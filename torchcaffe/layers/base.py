"""The contract that every layer type follows. docs/extending.md explains it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor, nn

from ..core.fillers import Filler
from ..core.shapes import Shape
from ..errors import UsageError
from ..formats import StoredBlob
from ..formats.schema import Message
from ..kernels.convolution import Sliding
from ..kernels.onednn import Kernel, Rectifier
from .context import Context
from .forms import Form, tensors_of

Tops = Tensor | Sequence[Tensor]
Diffs = Tensor | Sequence[Tensor | None] | None
Origin = Literal["stock", "fork", "user"]

MANY = 2**31


@dataclass(frozen=True)
class Param:
    """A parameter blob that a layer asks for."""

    name: str  # its key in a state_dict, after the layer's
    shape: Shape
    filler: Filler = field(default_factory=Filler)
    learned: bool = True  # false for statistics, which become buffers
    multiplier: float | None = None  # its lr_mult and decay_mult, if a file's do not count


class Product(NamedTuple):
    """A layer of one bottom, a weight and perhaps a bias, whose top has its channels on axis 1."""

    sliding: Sliding | None  # None for a matrix, which multiplies each flattened item
    transposed: bool  # the weight's axis 0 is the bottom's, not the top's


class Normaliser(NamedTuple):
    """Caffe's BatchNorm, with its three sums, in one mode."""

    eps: float
    fraction: float  # by which the sums fade
    uses_stored: bool


class Placement(NamedTuple):
    """Along one axis, the middle of a top's cell p lies at `step * p + start` in the bottom."""

    step: Fraction = Fraction(1)
    start: Fraction = Fraction(0)

    @classmethod
    def of_window(cls, extent: int, stride: int, pad: int) -> "Placement":
        return cls(Fraction(stride), Fraction(extent - 1, 2) - pad)


class Layer:
    """A layer type: its checks, its shapes and its arithmetic.

    An instance holds plain values only: no tensors, and no messages. Forward and backward never
    write into their arguments. Errors need not name the layer; its driver adds that.
    """

    type: ClassVar[str]  # the name under which the class was first registered
    comes_from: ClassVar[Origin] = "user"

    # The fewest and the most.
    bottom_count: tuple[int, int] = (1, 1)
    top_count: tuple[int, int] = (1, 1)

    # What backward reads. Caffe has no tape: it sees these as they are then, overwritten or not.
    reads_inputs = False
    reads_tops = False
    reads_own_overwrite = False  # in place, it gets the top instead of a copy of the bottom

    # Caffe's rules for the type.
    allows_in_place = True
    refused_bottoms: tuple[int, ...] = ()  # asking for their diff is an error
    unforced_bottoms: tuple[int, ...] = ()  # force_backward passes them over
    constant_tops: tuple[int, ...] = ()  # no gradient enters through them
    writes_all_diffs = False  # backward, if it runs, ignores propagate_down
    overwrites_param_diffs = False  # in a Net, where other layers add to them
    is_loss = False  # its first top is implied, and has weight 1 by default
    shares_data = False  # the tops are views of the first input
    shares_diff: Literal["never", "from reshape", "from backward"] = "never"  # and so is the diff
    differs_by_fork = False  # its stored blobs tell which fork's meaning it has
    newer_than_1_0 = False  # only the master branch has it, or has these settings

    # What its drivers must allow for.
    shapes_depend_on_values = False  # `reshape` gives only a first guess
    unrolls_axis_0 = False  # forward loops over it, so an export fixes its size
    carries_state = False  # from one forward to the next
    normalises_batches = False  # it is a BatchNorm to whoever looks for those
    is_opaque = False  # it works outside torch, where no tracer or transform can follow
    discrete_tops: tuple[int, ...] = ()  # rounding can change their values by a whole step
    # In mixed precision, its inputs have the narrow type, the widest bottom's, or float32.
    mixed_precision: Literal["narrow", "any", "full"] = "full"
    kept_in_pickles: tuple[str, ...] = ()  # the attributes that its settings do not give again

    # Promises, which are not checked. See `_PROMISES` for the rest.
    makes_new_top = False  # in memory of its own, which it does not save
    takes_any_layout = False  # else it gets contiguous tensors
    reads_values = True  # else its tops depend on the bottoms' shapes alone
    only_moves_values = False  # each value of a top is one of a bottom's, chosen by position
    keeps_positions = False  # each cell of a top's map lies where it did in the first bottom
    passes_zeros = False  # a bottom's -0 at most makes a top's 0 a -0; it makes none itself
    trusts_finite = False  # it is quicker under `ctx.finite`

    def __init_subclass__(cls) -> None:
        """What a base class promised of its arithmetic does not hold for another's."""
        super().__init_subclass__()
        own = vars(cls)
        for name in _PROMISES if "forward" in own or "backward" in own else ():
            if name not in own:
                setattr(cls, name, vars(Layer)[name])
        cls.comes_from = "user"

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

    def kernel(self, ctx: Context, /, *inputs: Any, **unused: Any) -> Kernel | None:
        """A faster equal of `forward`, for every call with such a context and such inputs.

        It is asked again when shapes, types, device or mode change, and never under a tracer.
        """
        return None

    def as_torch(self, bottoms: Sequence[Shape], /, *params: Any) -> Form | None:
        """The layer in plain PyTorch, for `to_torch`; or None, to be refused there.

        It must be right at every batch and size. `bottoms` gives the ranks and the channels.
        """
        return None

    def as_tied_torch(self, bottoms: Sequence[Shape], /, *params: Any) -> Form | None:
        """`as_torch`, for parameters that another layer shares: it must not rearrange them."""
        return self.as_torch(bottoms, *params)

    def from_torch(self, module: nn.Module) -> Sequence[Tensor]:
        """The parameters, from the module of `as_torch` that holds them. Any shapes will do."""
        return tensors_of(module)

    def passes_through(self, training: bool) -> bool:
        """Whether, in that mode, every top is the first bottom."""
        return False

    def affine(self, training: bool, /, *params: Any) -> tuple[Tensor, Tensor] | None:
        """A factor and an offset, if it only applies those: for all values, or by channel."""
        return None

    def as_product(self) -> Product | None:
        """The layer as a convolution or inner product that `optimize` may fuse, if it is one."""
        return None

    def as_rectifier(self) -> Rectifier | None:
        """The layer as a ReLU of some kind that `optimize` may fuse, if it is one."""
        return None

    def as_normaliser(self, training: bool) -> Normaliser | None:
        """Its settings in that mode, if it is Caffe's BatchNorm."""
        return None

    def scales_channels(self) -> bool:
        """Whether its parameters are a factor for each channel, and perhaps an offset for each."""
        return False

    def adds_two_bottoms(self) -> bool:
        """Whether the top is the plain sum of two bottoms, which `optimize` may fuse."""
        return False

    def placements(self) -> Sequence[Placement] | None:
        """Where a top's rows and columns lie in its bottom, if they move. Asked before `setup`."""
        return None

    def top_bound(self, largest: float, /, *params: Any) -> float:
        """A size that no value passes on its way to the tops, given one for the bottoms'."""
        return largest if self.only_moves_values else math.inf

    def keeps_signs(self) -> bool:
        """Whether each value keeps its sign, or else becomes 0 and gets no gradient."""
        return False

    def reads_signs(self) -> bool:
        """Whether backward asks no more of the bottom than which values are above 0."""
        return False

    def survives_own_overwrite(self) -> bool:
        """Whether backward gives the same diff from the top as from the bottom."""
        return self.keeps_signs() and self.reads_signs()

    def following_the_mode(self) -> "Layer":
        """The same layer, without any setting that overrides `ctx.training`."""
        return self

    def resumes(self, /, *bottoms: Any, **unused: Any) -> Tensor:
        """With `carries_state`: whether a call on these bottoms reads that state."""
        return bottoms[0].new_ones(()).bool()

    def keep_state(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        """Take the `ctx.new_state` of a forward. Return the next one's `ctx.state`."""
        return state

    def arrange_stored(self, stored: dict[int, StoredBlob]) -> dict[int, StoredBlob]:
        """A weights file's blobs for this layer, by the positions of its parameters."""
        return stored

    def accepts_stored(self, stored: Shape, wanted: Shape) -> bool:
        """Whether to load a parameter that has the right count but, for Caffe, the wrong shape."""
        return all(size == 1 for size in wanted)

    def saved_shape(self, shape: Shape) -> Shape:
        """The shape in which a file holds a parameter of that shape."""
        return shape

    def caution(self, /, *bottoms: Any, **unused: Any) -> str | None:
        """A warning about these shapes, given when the net is built."""
        return None

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        """Twice the multiply-adds in the matrix products of a forward pass."""
        return 0

    def describe(self) -> dict[str, object]:
        """The settings worth printing."""
        return {name: value for name, value in vars(self).items() if _is_setting(name, value)}


_PROMISES = (
    *("makes_new_top", "takes_any_layout", "reads_values", "only_moves_values", "trusts_finite"),
    *(
        "kernel",
        "as_torch",
        "as_tied_torch",
        "passes_through",
        "affine",
        "as_product",
        "as_rectifier",
        "adds_two_bottoms",
        "top_bound",
    ),
    *("keeps_positions", "placements", "passes_zeros", "as_normaliser", "scales_channels"),
    *("keeps_signs", "reads_signs", "survives_own_overwrite"),
)


class Source(Layer):
    """A layer without bottoms. Its tops are shaped once, and keep any shape that a user gives."""

    bottom_count = (0, 0)
    top_count = (1, MANY)

    # One for each top. Without them or `feeds`, the tops are inputs of the net.
    fillers: Sequence[Filler] = ()
    feeds = False  # its forward gives the tops

    def declared_shapes(self) -> Sequence[Shape] | None:
        return None


def _is_setting(name: str, value: object) -> bool:
    simple = isinstance(value, int | float | str | tuple)
    is_flag = hasattr(Layer, name) and not callable(getattr(Layer, name))
    return simple and not (name.startswith("_") or is_flag)
