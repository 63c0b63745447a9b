"""What a layer may know of the call that it is in."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from ..core.shapes import Shape
from ..errors import UsageError


class _Undeclared:
    """Stands for blobs that a layer did not ask to have in backward."""

    def __init__(self, member: str) -> None:
        self._member = member

    def _refuse(self, *unused: object) -> NoReturn:
        raise UsageError(
            f"it reads ctx.{self._member}, which only backward has, and only if the class sets "
            f"reads_{self._member} = True"
        )

    __getitem__ = __iter__ = __len__ = _refuse


_NO_INPUTS: Any = _Undeclared("inputs")
_NO_TOPS: Any = _Undeclared("tops")


class Leeway(NamedTuple):
    """The liberties that a layer may take in one call."""

    spare: tuple[int, ...] = ()  # bottoms that nothing else sees, which a kernel may overwrite
    finite: bool = False  # it may assume that no value is or becomes NaN or infinite
    any_zero: bool = False  # no reader of its tops can tell -0 from 0
    fixed_params: bool = False  # the learned ones never change, so a kernel may keep them


NO_LEEWAY = Leeway()


class Context:
    """One call of a layer. A layer's inputs are its bottoms, then its parameters."""

    inputs: Sequence[Tensor] = _NO_INPUTS  # in backward, with `reads_inputs`
    tops: Sequence[Tensor] = _NO_TOPS  # in backward, with `reads_tops`
    state: Sequence[Tensor] = ()  # what the last forward left for this one
    new_state: Sequence[Tensor] = ()
    private: Sequence[Tensor] = ()
    private_is_constant = False

    def __init__(
        self,
        training: bool,
        needs: Sequence[bool],
        shapes: Sequence[Shape],
        leeway: Leeway = NO_LEEWAY,
    ) -> None:
        self.training = training
        self.needs = needs  # for each input, whether backward must give its diff
        self.shapes = shapes  # of the inputs
        self.spare, self.finite, self.any_zero, self.fixed_params = leeway

    def save(self, *tensors: Tensor, constant: bool = False) -> None:
        """Keep private values for backward. Whatever overwrites a blob leaves these alone.

        `constant` says that none depends on an input that can have a gradient. For the others, a
        second derivative runs forward again.
        """
        if any(self.needs):
            self.private, self.private_is_constant = tensors, constant

    @property
    def saved(self) -> Sequence[Tensor]:
        """What forward saved for backward. It raises if there is nothing."""
        if not self.private:
            raise UsageError("backward needs values from this layer's forward; run that first")
        return self.private
