"""Gives a graph's parameters their values: from a weights file by layer name, or from fillers."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Array
from ..core.blob import to_array, to_tensor
from ..core.shapes import count, show
from ..errors import ShapeError, WeightsError, quoted, warn
from ..formats import StoredBlob, StoredLayer, StoredWeights, read_weights
from ..formats.files import FilePath
from ..formats.hdf5 import group_name
from ..layers import find_layer_type
from .merged_scales import with_scales_apart
from .nodes import Graph, GraphParam, Node
from .params import check_fit, is_borrowed

WeightsLike = FilePath | StoredWeights

_SETTLED_BY_WEIGHTS = (
    " (forks differ in this type's blobs: to have the weights choose, give them when the net is "
    "built)"
)

_log = logging.getLogger("torchcaffe")


@dataclass
class Match:
    """How a weights file meets a graph."""

    values: dict[GraphParam, StoredBlob] = field(default_factory=dict)
    offered: dict[Node, StoredLayer] = field(default_factory=dict)  # whether it fits or not
    faults: dict[Node, str] = field(default_factory=dict)  # why a layer's blobs do not fit
    uncovered: list[str] = field(default_factory=list)  # the graph's layers that need weights
    zeroed: list[str] = field(default_factory=list)  # those of them whose weights start at zero
    unused: list[str] = field(default_factory=list)  # the file's
    namesakes: list[str] = field(default_factory=list)

    @property
    def misfits(self) -> list[str]:
        return list(self.faults.values())


def is_settled_by_weights(type_name: str) -> bool:
    """Whether dialects.py reads the type's meaning from its blobs. A user's has but one."""
    kind = find_layer_type(type_name)
    return kind is not None and kind.differs_by_fork and kind.comes_from != "user"


def spelling(weights: StoredWeights) -> Callable[[str], str]:
    """How those weights write a layer's name."""
    return group_name if weights.hdf5 else str


def match_weights(graph: Graph, weights: StoredWeights) -> Match:
    spell = spelling(weights)
    weights = with_scales_apart(graph.definition, weights, spell)
    offered: dict[str, list[StoredLayer]] = defaultdict(list)
    for layer in weights.layers:
        if layer.blobs:
            offered[layer.name].append(layer)
    holders = {spell(node.name) for node in graph.nodes if node.params or not node.ready}

    match = Match()
    # An owner may have been pruned, and HDF5 has shared values under the owner only.
    pruned_owners = {param.owner for param in graph.params} - set(graph.nodes)
    for node in (*sorted(pruned_owners, key=lambda owner: owner.origin or 0), *graph.nodes):
        candidates = offered.get(spell(node.name), [])
        if not node.params and spell(node.name) in holders:
            continue
        if node.params and (node.occurrence or len(candidates) > 1):
            match.namesakes.append(node.name)
        if node.occurrence >= len(candidates):
            continue
        match.offered[node] = candidates[node.occurrence]
        try:
            stored = node.layer.arrange_stored(match.offered[node].blobs)
            check_fit(node, stored, "the weights", sparse=weights.hdf5)
        except WeightsError as error:
            hint = _SETTLED_BY_WEIGHTS if is_settled_by_weights(node.type) else ""
            match.faults[node] = f"{node.label}: {error}{hint}"
        else:
            match.values.update({node.params[index]: blob for index, blob in stored.items()})
    names = {spell(node.name) for node in graph.nodes}
    match.unused = [name for name in offered if name not in names]
    strays = {_sizes(layer) for name in match.unused for layer in offered[name]}
    find_uncovered(graph, match, strays)
    return match


def find_uncovered(graph: Graph, match: Match, strays: set[tuple[int, ...]]) -> None:
    """`strays` has the sizes of each unused layer's blobs."""
    for node in graph.nodes:
        missing = [p for p in node.params if p not in match.values and not p.inline]
        if missing and node not in match.faults and not _needs_no_weights(node, missing, strays):
            match.uncovered.append(node.name)
            if missing[0].index == 0 and missing[0].spec.learned and _is_zero(missing[0]):
                match.zeroed.append(node.name)


def _sizes(layer: StoredLayer) -> tuple[int, ...]:
    return tuple(blob.data.size for blob in layer.blobs.values())


def _is_zero(param: GraphParam) -> bool:
    return param.spec.filler.type == "constant" and param.spec.filler.value == 0


def _needs_no_weights(node: Node, missing: list[GraphParam], strays: set[tuple[int, ...]]) -> bool:
    """Whether the prototxt itself gives the layer's values, as for bilinear upsampling.

    A trained layer that was frozen later looks the same. It gives itself away by weights of zero,
    Caffe's default, or by an unused layer of the file that would fit it.
    """
    fillers = {param.spec.filler.type for param in missing}
    frozen = all(param.lr_mult == 0 and param.spec.learned for param in missing)
    if not frozen or not fillers <= {"constant", "bilinear"} or missing != node.params:
        return False
    misnamed = tuple(count(param.spec.shape) for param in missing) in strays
    return "bilinear" in fillers or not (misnamed or _is_zero(missing[0]))


def stored_values(
    graph: Graph, weights: WeightsLike | None, strict: bool, quiet: bool = False
) -> dict[GraphParam, StoredBlob]:
    """The values that a weights file has for a graph. Nothing is left out silently."""
    if weights is None:
        return {}
    if not isinstance(weights, StoredWeights):
        weights = read_weights(weights)
    return checked_values(graph, match_weights(graph, weights), weights.source, strict, quiet)


def checked_values(
    graph: Graph, match: Match, source: str, strict: bool, quiet: bool = False
) -> dict[GraphParam, StoredBlob]:
    """Raises, warns or logs for whatever the match with that file leaves over."""
    files = f"{source} for {graph.definition.source}"
    if match.faults:
        raise WeightsError(
            f"the weights in {files} do not fit:\n  " + "\n  ".join(match.misfits) + "\n"
            "Check that the files belong together. To fine-tune, rename a layer in the prototxt, "
            "or name it in load's num_outputs, and it starts anew."
        )
    if match.uncovered and not match.values:
        raise WeightsError(
            f"the weights in {files} cover none of its layers, which are matched by name: the net "
            f"has {quoted(match.uncovered[:5])}, and the file {quoted(match.unused[:5])}"
        )
    if match.uncovered:
        text = f"the weights in {files} do not cover these layers: {quoted(match.uncovered)}"
        if match.unused:
            text += f" (the file's {quoted(match.unused[:5])} went unused)"
        if strict:
            raise WeightsError(
                f"{text}. Their results would be made up. Layers are matched by name: correct the "
                "names, or stop before these layers with `outputs`. To fine-tune them from their "
                'fillers, load with phase="train" or strict=False (--no-strict), and known shapes'
            )
        if match.zeroed:
            warn(
                f"{text}; they keep their initial values. {quoted(match.zeroed)} start at zero, "
                "where two layers in a row never learn: give them a weight_filler"
            )
        else:
            warn(f"{text}; they keep their initial values")
    if match.namesakes and not quiet:
        names = quoted(dict.fromkeys(match.namesakes))
        warn(f"{files}: several layers with weights are named {names}; they are matched in order")
    if match.unused:
        _log.info("%s: ignoring source layers %s", files, quoted(match.unused))
    return match.values


def initial_tensor(
    param: GraphParam,
    stored: StoredBlob | None,
    dtype: torch.dtype,
    device: torch.device,
    adopt: bool = False,
) -> Tensor:
    """A parameter's first values, in its owner's shape. Fillers run only where they must.

    With `adopt`, nobody else holds the stored array, so it need not be copied.
    """
    adopt = adopt and stored is not None and stored.data.flags.carray
    stored, shape = stored or param.inline, param.spec.shape
    with torch.inference_mode(False):
        if device.type == "meta":
            return torch.empty(shape, dtype=dtype, device=device)
        if stored is not None and dtype == torch.float16:
            _check_range(param, stored.data)
        if stored is not None and adopt and stored.data.dtype == np.float32:
            return torch.from_numpy(stored.data.reshape(shape)).to(device, dtype)
        if stored is not None:
            return to_tensor(stored.data.reshape(shape), dtype).to(device)
        # Drawn on the CPU, so that one seed gives the same net on every device.
        try:
            blank = torch.empty(shape, dtype=dtype, device="cpu")
        except RuntimeError:
            raise ShapeError(
                f"{param.owner.label}: its {param.spec.name} of shape {show(shape)} does not fit "
                "in memory; check num_output and the input's shape"
            ) from None
        return param.spec.filler.fill(blank).to(device)


def _check_range(param: GraphParam, values: Array) -> None:
    largest = np.abs(values[np.isfinite(values)]).max(initial=0)
    if largest > torch.finfo(torch.float16).max:
        raise WeightsError(
            f"{param.owner.label}: its {param.spec.name} holds {largest:g}, which is too large for "
            "float16; use bfloat16 or float32"
        )


def to_stored(
    graph: Graph,
    data: Callable[[GraphParam], Tensor],
    diff: Callable[[GraphParam], Tensor] | None = None,
) -> StoredWeights:
    """What to write for a graph: like Caffe, every layer, and shared values under each sharer."""

    def blob(node: Node, index: int) -> StoredBlob:
        param, shape = node.params[index], node.param_specs[index].shape
        shape = node.layer.saved_shape(shape)
        stored_diff = to_array(diff(param)).reshape(shape) if diff else None
        return StoredBlob(to_array(data(param)).reshape(shape), stored_diff)

    layers = []
    for node in graph.nodes:
        indices = range(len(node.params))
        shared = frozenset(index for index in indices if is_borrowed(node, index))
        layers.append(
            StoredLayer(node.name, {i: blob(node, i) for i in indices}, shared, node.message)
        )
    return StoredWeights(layers, graph.definition.message.name)
