"""Refuses a layer whose flags contradict each other."""

from ..errors import UsageError
from .base import Layer


def check_flags(layer: Layer | type[Layer]) -> None:
    """A class is checked when it is registered, and an instance when a net is built."""
    if layer.shares_diff not in ("never", "from reshape", "from backward"):
        raise UsageError("shares_diff must be 'never', 'from reshape' or 'from backward'")
    if layer.mixed_precision not in ("narrow", "any", "full"):
        raise UsageError("mixed_precision must be 'narrow', 'any' or 'full'")
    if layer.shares_data and layer.makes_new_top:
        raise UsageError("shares_data and makes_new_top contradict: a view is not new memory")
    if layer.shares_data and layer.shapes_depend_on_values:
        raise UsageError("shares_data and shapes_depend_on_values contradict: a view has one size")
    if layer.shares_diff != "never" and not layer.shares_data:
        raise UsageError("shares_diff needs shares_data")
    if layer.only_moves_values and not layer.reads_values:
        raise UsageError("only_moves_values needs reads_values")
    if isinstance(layer, Layer) and layer.reads_own_overwrite and not layer.reads_inputs:
        raise UsageError("reads_own_overwrite needs reads_inputs")
