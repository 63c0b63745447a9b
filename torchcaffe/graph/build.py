"""Sets a definition's layers up in order, as Caffe's Net::Init does, but allocating nothing.

A fault is recorded on its layer and the walk goes on, so that one error can list them all.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest

from ..core.shapes import Shape, check_blob_shape, count, show
from ..data.opening import FEEDS
from ..errors import (
    CaffeError,
    DefinitionError,
    ShapeError,
    UnsupportedError,
    UsageError,
    did_you_mean,
    quoted,
)
from ..formats import Definition
from ..formats.schema import Message, to_text
from ..layers import Layer, Source, find_layer_type, layer_types
from ..layers.base import MANY
from ..layers.flags import check_flags
from ..layers.forks.choices import check_fork_settings
from ..layers.forks.refusals import REFUSALS
from ..layers.registry import find_variant
from ..layers.stock.python import refusal
from ..layers.stock.sources import DataStandIn
from .early_blobs import EarlyBlobs
from .nodes import AUTOMATIC, Graph, GraphBlob, Node
from .params import ParamTable
from .reading import DefinitionLike, definition_of
from .splits import insert_splits
from .state import TRAIN, Phase, State

StoredShapes = Mapping[int | None, Mapping[int, Shape]]  # by a layer's origin and a blob's index
LayerMaker = Callable[[Message], Layer | None]

_HINTS = 5  # each one searches all the blobs' names


def resolve(
    definition: DefinitionLike,
    *,
    phase: Phase = "test",
    level: int = 0,
    stages: Iterable[str] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    stored_shapes: StoredShapes | None = None,
    make_layer: LayerMaker | None = None,
    early_blobs: EarlyBlobs | None = None,
) -> Graph:
    """Resolve as much of a net as can be. Call `check` on the result before running it.

    With `stored_shapes`, layers whose bottoms have unknown shapes get their parameters from those.
    `make_layer` is asked for each layer before the registry is. `early_blobs` collects the blobs
    that Python layers have seen.
    """
    definition = definition_of(definition)
    state = State.of(definition.message, phase, level, stages)
    nodes = insert_splits(_select(definition, state))
    given = {name: _as_shape(name, sizes) for name, sizes in (input_shapes or {}).items()}
    early_blobs = EarlyBlobs() if early_blobs is None else early_blobs
    builder = _Builder(definition, given, stored_shapes, make_layer, early_blobs)
    for node in nodes:
        if not node.message.HasField("phase"):
            node.message.phase = state.phase
        builder.add(node)
    _number_namesakes(nodes)

    inputs = [top for node in nodes if node.is_input for top in node.tops]
    outputs = sorted(builder.unread.values(), key=lambda blob: blob.name.encode())
    graph = Graph(definition, state, nodes, builder.blobs, inputs, outputs, builder.input_shapes)
    names = [blob.name for blob in inputs]
    strangers = [name for name in input_shapes or () if name not in names]
    if strangers and not any(node.problems for node in nodes):
        raise UsageError(
            f"{definition.source}: input_shapes names {quoted(strangers)}, but the inputs in this "
            f"phase are {quoted(names)}"
        )
    return graph


def _select(definition: Definition, state: State) -> list[Node]:
    nodes = []
    for layer, origin in zip(definition.message.layer, definition.origins, strict=True):
        both_rules = bool(layer.include and layer.exclude)
        if both_rules or state.keeps(layer):
            node = Node(to_text(layer), origin)
            node.training = layer.phase == TRAIN if layer.HasField("phase") else None
            if both_rules:
                node.problems.append(
                    DefinitionError("give include rules or exclude rules, not both")
                )
            nodes.append(node)
    if not nodes:
        raise DefinitionError(f"{definition.source}: no layer is in this phase, stage and level")
    return nodes


class _Builder:
    def __init__(
        self,
        definition: Definition,
        input_shapes: Mapping[str, Shape],
        stored_shapes: StoredShapes | None,
        make_layer: LayerMaker | None,
        early_blobs: EarlyBlobs,
    ) -> None:
        self.blobs: list[GraphBlob] = []
        self.unread: dict[str, GraphBlob] = {}
        self._by_name: dict[str, GraphBlob] = {}
        self.input_shapes, self._given = dict(input_shapes), frozenset(input_shapes)
        self._stored_shapes = stored_shapes
        self._make_layer, self._early_blobs = make_layer, early_blobs
        self._params, self._unknown_bottoms = ParamTable(), 0
        self._has_unknown_field = {field.layer for field in definition.unknown} - {None}
        self._has_unknown_type = {f.layer for f in definition.unknown if f.path == ("type",)}

    def add(self, node: Node) -> None:
        self._connect(node)
        shapes = [bottom.shape for bottom in node.bottoms]
        is_replaced = not node.bottoms and not self._given.isdisjoint(node.message.top)
        if node.origin is not None and node.origin in self._has_unknown_type and not is_replaced:
            return
        try:
            made = self._make_layer(node.message) if self._make_layer else None
            kind = type(made) if made else _layer_class(node.message, is_replaced)
            if node.origin in self._has_unknown_field and not issubclass(kind, Source):
                return  # that field may change its shapes
            check_fork_settings(node.message, kind)
            node.layer = made or kind(node.message)
            check_flags(node.layer)
            node.is_replaced = is_replaced and kind is DataStandIn
            self._check_connections(node)
            self._early_blobs.add(node)
            if isinstance(node.layer, Source):
                self._shape_source(node, node.layer)
            elif None not in shapes:
                self._set_up(node, [shape for shape in shapes if shape is not None])
            elif self._stored_shapes is not None:
                self._guess_params(node, self._stored_shapes.get(node.origin, {}))
        except CaffeError as error:
            node.problems.append(error)

    def _connect(self, node: Node) -> None:
        for name in node.message.bottom:
            if name not in self._by_name:
                self._unknown_bottoms += 1
                hint = did_you_mean(name, self._by_name) if self._unknown_bottoms <= _HINTS else ""
                node.problems.append(
                    DefinitionError(
                        f"no earlier layer in this phase makes its bottom {name!r}{hint}"
                    )
                )
                self._by_name[name] = GraphBlob(name)
            node.bottoms.append(self._by_name[name])
            self.unread.pop(name, None)
        for index, name in enumerate(node.message.top):
            if name not in node.message.bottom[index : index + 1]:
                if name in self._by_name:
                    node.problems.append(
                        DefinitionError(
                            f"blob {name!r} is produced by multiple sources; give this top a new "
                            "name. A layer works in place only on the bottom at the top's "
                            "position, and only if no other layer has read it"
                        )
                    )
                self._by_name[name] = self._new_blob(name)
            node.tops.append(self._by_name[name])
            self.unread[name] = self._by_name[name]

    def _new_blob(self, name: str) -> GraphBlob:
        self.blobs.append(GraphBlob(name))
        return self.blobs[-1]

    def _check_connections(self, node: Node) -> None:
        layer, message = node.layer, node.message
        if layer.is_loss and not node.tops:
            node.tops.append(self._new_blob(AUTOMATIC))
        _check_count("bottom", len(node.bottoms), *layer.bottom_count)
        _check_count("top", len(node.tops), *layer.top_count)
        if len(message.propagate_down) not in (0, len(node.bottoms)):
            raise DefinitionError("give one propagate_down for each bottom, or none")
        if node.in_place and not layer.allows_in_place:
            raise DefinitionError("this type cannot work in place; give its top a new name")
        if node.in_place and layer.shares_diff == "from reshape":
            # It writes nothing. Earlier layers keep the blob in the shape that they know.
            name = node.tops[0].name
            node.tops[0] = self._by_name[name] = self.unread[name] = self._new_blob(name)

        weights = list(message.loss_weight) or [float(layer.is_loss)][: len(node.tops)]
        if len(weights) == 1 and (layer.is_loss or not message.loss_weight):
            weights += [0.0] * (len(node.tops) - 1)
        if len(weights) != len(node.tops):
            raise DefinitionError("give one loss_weight for each top, or none")
        node.loss_weights = weights
        for top, weight in zip(node.tops, weights, strict=True):
            top.loss_weight = weight
            if layer.shares_data and node.bottoms and top is not node.bottoms[0]:
                top.view_of = node.bottoms[0].memory

    def _shape_source(self, node: Node, layer: Source) -> None:
        for top, shape in zip_longest(node.tops, layer.declared_shapes() or ()):
            if node.is_input:
                shape = self.input_shapes.get(top.name, shape)
            if shape is not None:
                self.input_shapes[top.name] = shape
                check_blob_shape(shape)
            top.shape = shape
        node.top_shapes = [top.shape for top in node.tops if top.shape is not None]
        node.ready = len(node.top_shapes) == len(node.tops)

    def _guess_params(self, node: Node, stored: Mapping[int, Shape]) -> None:
        inline = {i: tuple(blob.shape.dim) for i, blob in enumerate(node.message.blobs)}
        if bottoms := node.layer.guess_bottoms(stored or inline):
            node.param_specs, node.guessed = list(node.layer.setup(*bottoms)), True
            self._params.add(node)

    def _set_up(self, node: Node, shapes: list[Shape]) -> None:
        node.bottom_shapes = shapes
        node.param_specs = list(node.layer.setup(*shapes))
        node.top_shapes = [tuple(shape) for shape in node.layer.reshape(*shapes)]
        _check_count("top", len(node.tops), len(node.top_shapes), len(node.top_shapes))
        for shape in (*node.top_shapes, *(spec.shape for spec in node.param_specs)):
            check_blob_shape(shape)
        for index in node.in_place:
            if count(shapes[index]) != count(node.top_shapes[index]):
                raise ShapeError(
                    f"it cannot turn shape {show(shapes[index])} into "
                    f"{show(node.top_shapes[index])} in place; give its top a new name"
                )
        self._params.add(node)
        for top, shape in zip(node.tops, node.top_shapes, strict=True):
            top.shape = shape
        node.ready = True


def _layer_class(message: Message, is_replaced: bool) -> type[Layer]:
    """With `is_replaced`, input_shapes names its tops, so that any fork's data layer will do."""
    if kind := find_variant(message) or find_layer_type(message.type):
        return kind
    if (is_replaced or message.type in FEEDS or message.type == "Python") and not message.bottom:
        return DataStandIn
    if not message.type:
        raise DefinitionError("the layer has no type")
    if message.type == "Python":
        raise UnsupportedError(refusal(message))
    if message.type in REFUSALS:
        hint = f": {REFUSALS[message.type]}"
    else:
        hint = did_you_mean(message.type, [*layer_types(), *{*FEEDS, "Python"} - {message.type}])
    if message.top and not message.bottom:
        hint += f"; to feed {quoted(message.top)} yourself, give their shapes in input_shapes"
    raise UnsupportedError(f"layer type {message.type!r} is not supported{hint}")


def _check_count(noun: str, given: int, fewest: int, most: int) -> None:
    if not fewest <= given <= most:
        span = "" if fewest == most else " or more" if most == MANY else f" to {most}"
        raise DefinitionError(f"it takes {fewest}{span} {noun}(s), but has {given}")


def _as_shape(name: str, sizes: Sequence[int]) -> Shape:
    try:
        return tuple(map(operator.index, sizes))
    except TypeError:
        raise UsageError(f"input_shapes[{name!r}] must list integers, but is {sizes!r}") from None


def _number_namesakes(nodes: list[Node]) -> None:
    holders: Counter[str] = Counter()
    unknown: Counter[tuple[str, str]] = Counter()  # holders too, if a later one of their type is
    for node in nodes:
        node.occurrence = holders[node.name] + unknown[node.name, node.type]
        holders[node.name] += bool(node.params)
        unknown[node.name, node.type] += not (node.ready or node.guessed)
