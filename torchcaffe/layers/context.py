"""What a layer may know of the call that it is in."""

from collections.abc import Sequence
from typing import Any, NoReturn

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
        spare: Sequence[int] = (),
        finite: bool = False,
    ) -> None:
        self.training = training
        self.needs = needs  # for each input, whether backward must give its diff
        self.shapes = shapes  # of the inputs
        self.spare = spare  # bottoms that nothing else sees, so that a kernel may overwrite them
        self.finite = finite  # the layer may assume that no value is or becomes NaN or infinite

    def save(self, *tensors: Tensor, constant: bool = False) -> None:
        """Keep private values for backward. Whatever overwrites a blob leaves these alone.

        `constant` says that none depends on an input that can have a gradient. For the others, a
        second derivative runs forward again.
        """
        if any(self.needs):
            self.private, self.private_is_constant = tensors, constant

    @property
    def saved(self) -> Sequence[Tensor]:
        if not self.private:
            raise UsageError("backward needs values from this layer's forward; run that first")
        return self.private
