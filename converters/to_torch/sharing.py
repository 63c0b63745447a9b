"""Keeps tied in the stock form what the net's layers share."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor, nn

from torchcaffe.errors import ConversionError
from torchcaffe.layers.forms import Branches, ForEach, Form

from .expressions import Writer
from .forms import Formed


def share_weights(formed: Sequence[Formed], source: str) -> None:
    """Twins, as in a siamese net, call one module. Other layers hold one parameter."""
    sources = {item.step: list(item.sources) for item in formed}
    for item in formed:
        if item.joined_to:
            sources[item.joined_to.step] += sources.pop(item.step)
    users: dict[int, list[Formed]] = defaultdict(list)
    for item in formed:
        own = sources.get(item.step, [])
        earlier = list({id(other): other for x in own for other in users[id(x)]}.values())
        same = [other for other in earlier if _ids(sources[other.step]) == _ids(own)]
        if twin := next((other for other in same if _kinds(other) == _kinds(item)), None):
            item.form = _swapped(item.form, dict(zip(item.holders(), twin.holders(), strict=True)))
            continue
        for index, tensor in enumerate(own):
            for owner in users[id(tensor)][:1]:
                position = _ids(sources[owner.step]).index(id(tensor))
                _tie(item, index, _held(owner, position), source)
            users[id(tensor)].append(item)


def _ids(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(id, tensors))


def _kinds(item: Formed) -> list[str]:
    return [Writer(shortens=False).constructor(module) for module in item.holders()]


def _held(item: Formed, index: int) -> Tensor | None:
    """That parameter of the layer, if a module holds it as it is."""
    assert item.unit is not None
    holders = item.holders()
    tensors = item.unit.layer.from_torch(
        holders[0] if len(holders) == 1 else nn.ModuleList(holders)
    )
    return (
        tensors[index]
        if index < len(tensors) and isinstance(tensors[index], nn.Parameter)
        else None
    )


def _tie(item: Formed, index: int, owners: Tensor | None, source: str) -> None:
    own = _held(item, index)
    if own is None or owners is None or own.shape != owners.shape:
        assert item.unit is not None
        raise ConversionError(
            f"{source}: layer {item.unit.name!r} ({item.unit.site.type}) shares a parameter that "
            "its stock form would hold in another arrangement; remove its `param { name }` to give "
            "it a copy of its own"
        )
    for module in (inner for holder in item.holders() for inner in holder.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter is own:
                setattr(module, name, owners)


def _swapped(form: Form, modules: dict[nn.Module, nn.Module]) -> Form:
    if isinstance(form, nn.Module):
        return modules.get(form, form)
    if isinstance(form, ForEach):
        return ForEach(_swapped(form.form, modules))
    if isinstance(form, Branches):
        return Branches(*(_swapped(branch, modules) for branch in form.forms))
    return form if callable(form) else [_swapped(part, modules) for part in form]
