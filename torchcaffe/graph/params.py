"""Resolves a layer's `param` entries and inline blobs."""

from ..core.limits import MAX_PARAMETERS
from ..core.shapes import count, show
from ..errors import DefinitionError, ShapeError, WeightsError
from ..formats import StoredBlob, blobs
from ..formats.schema import Message, enum_name
from .nodes import GraphParam, Node


class ParamTable:
    """Parameters by name. The first layer to use a name owns the values."""

    def __init__(self) -> None:
        self._named: dict[str, GraphParam] = {}
        self._stated: set[tuple[GraphParam, str]] = set()
        self._values = 0

    def add(self, node: Node) -> None:
        entries = node.message.param
        if len(entries) > len(node.param_specs):
            raise DefinitionError(
                f"it has {len(entries)} param entries for {len(node.param_specs)} parameter blobs"
            )
        _impose_multipliers(node)
        written = (blobs.from_bytes(blob.SerializeToString()) for blob in node.message.blobs)
        if inline := dict(enumerate(written)):
            inline = node.layer.arrange_stored(inline)
            check_fit(node, inline, "its inline blobs")
        for index, spec in enumerate(node.param_specs):
            entry = entries[index] if index < len(entries) else type(node.message)().param.add()
            if not spec.learned and index < len(entries) and entry.lr_mult != 0:
                raise DefinitionError(f"{spec.name} is not learned; set its lr_mult to 0")
            if not (inline or node.guessed):
                spec.filler.check(spec.shape)
            param = GraphParam(node, index, inline=inline[index] if inline else None)
            if entry.name:
                param = self._named.setdefault(entry.name, param)
                if not (node.guessed or param.owner.guessed):
                    _check_sharing(node, index, param, entry)
            if (param.owner, param.index) == (node, index):
                self._count(count(spec.shape))
            self._take_multipliers(param, entry)
            if not spec.learned:
                param.lr_mult = 0.0
            node.params.append(param)

    def _count(self, values: int) -> None:
        before, self._values = self._values, self._values + values
        if self._values > MAX_PARAMETERS:
            self._values = before
            raise ShapeError(
                f"with its {values} parameters, the net is past the limit of {MAX_PARAMETERS}; "
                "check num_output and the input's shape"
            )

    def _take_multipliers(self, param: GraphParam, entry: Message) -> None:
        for field in filter(entry.HasField, ("lr_mult", "decay_mult")):
            value, before = getattr(entry, field), getattr(param, field)
            if (param, field) in self._stated and value != before:
                raise DefinitionError(
                    f"shared parameter {entry.name!r} has {field} {value:g} here, but {before:g} "
                    "in an earlier layer"
                )
            setattr(param, field, value)
            self._stated.add((param, field))


def _impose_multipliers(node: Node) -> None:
    """Some forks' layers rewrite their own `param` entries."""
    entries = node.message.param
    for index, spec in enumerate(node.param_specs):
        if spec.multiplier is not None:
            while len(entries) <= index:
                entries.add()
            entries[index].lr_mult = entries[index].decay_mult = spec.multiplier


def check_fit(node: Node, stored: dict[int, StoredBlob], source: str, sparse: bool = False) -> None:
    """Raise unless the blobs are this layer's. With `sparse`, shared ones may be missing."""
    wanted = range(len(node.param_specs))
    missing = [i for i in wanted if i not in stored and not (sparse and is_borrowed(node, i))]
    if missing or any(index not in wanted for index in stored):
        raise WeightsError(
            f"the definition has {len(wanted)} blob(s) "
            f"[{', '.join(show(spec.shape) for spec in node.param_specs)}], but {source} "
            f"{len(stored)} [{', '.join(show(blob.data.shape) for blob in stored.values())}]"
        )
    for index, blob in stored.items():
        spec = node.param_specs[index]
        same_count = blob.data.size == count(spec.shape)
        if not blob.fits(spec.shape) and not (
            same_count and node.layer.accepts_stored(blob.data.shape, spec.shape)
        ):
            raise WeightsError(
                f"{spec.name} has shape {show(spec.shape)} in the definition, but "
                f"{show(blob.data.shape)} in {source}"
            )


def is_borrowed(node: Node, index: int) -> bool:
    """Whether this parameter's values belong to an earlier one."""
    return (node.params[index].owner, node.params[index].index) != (node, index)


def _check_sharing(node: Node, index: int, param: GraphParam, entry: Message) -> None:
    shape, owned = node.param_specs[index].shape, param.spec.shape
    permissive = enum_name(entry, "share_mode") == "PERMISSIVE"
    if count(shape) != count(owned) or (shape != owned and not permissive):
        raise ShapeError(
            f"shared parameter {entry.name!r} has shape {show(shape)} here, but {show(owned)} in "
            f"{param.owner.label}"
        )
