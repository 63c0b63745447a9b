"""A step with its context and kernel at hand, for the next call with inputs like the last."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

from torch import Tensor

from ..errors import CaffeError
from ..layers.calling import Prepared
from .gauges import is_small
from .program import Step
from .unit import Unit

# Given the net's children and the values, it runs the step; or finds it changed, and says False.
Repeat = Callable[[Mapping[str, Any], list[Any]], bool]


def repeat_of(step: Step, unit: Unit, prepared: Prepared, freed: tuple[int, ...]) -> Repeat | None:
    """This is all that a layer costs beyond its kernel, so nothing is left for later."""
    own, held = vars(unit), []
    for param in unit.site.params:
        holder = own["_parameters" if param.name in own["_parameters"] else "_buffers"]
        tensor = holder.get(param.name)
        if tensor is None or tensor.shape != param.shape:
            return None
        held.append((holder, param.name, tensor, tensor.shape))
    params = tuple(tensor for _, _, tensor, _ in held)
    key, gauged, may_change = step.key, step.gauged, step.unit is None
    net_state = unit.net_state
    training, net_training = unit.training, net_state.training
    ctx, kernel = prepared.context(), prepared.kernel or prepared.layer.forward
    if not prepared.layer.takes_any_layout:
        kernel = lambda _, *inputs: prepared.forward(inputs)[0]  # noqa: E731
    bottoms = itemgetter(*step.bottoms) if len(step.bottoms) > 1 else itemgetter(_run(step.bottoms))
    tops = _run(step.tops)

    def repeat(children: Mapping[str, Any], values: list[Any]) -> bool:
        if may_change:
            if (
                children[key] is not unit
                or own["_forward_hooks"]
                or own["_forward_pre_hooks"]
                or own["training"] is not training
                or net_state.training is not net_training
                or "forward" in own
            ):
                return False
            for holder, name, tensor, shape in held:
                if holder.get(name) is not tensor or tensor.shape != shape:
                    return False
        for value in gauged:
            if not is_small(values[value]):
                return False
        try:
            result = kernel(ctx, *bottoms(values), *params)
        except CaffeError as error:
            raise unit.named(error) from None
        values[tops] = (result,) if isinstance(result, Tensor) else result
        for value in freed:
            values[value] = None
        return True

    return repeat


def _run(values: tuple[int, ...]) -> slice:
    return slice(values[0], values[-1] + 1) if values else slice(0, 0)
