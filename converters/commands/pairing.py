"""Decides which weights belong to which net. Where that is in doubt, it pairs nothing."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchcaffe.errors import CaffeError, quoted
from torchcaffe.formats import StoredWeights, read_weights
from torchcaffe.graph.weights import match_weights
from torchcaffe.module.loading import with_weights
from torchcaffe.module.selection import Selection

from ..resolving import resolve_for
from .finding import Found, FoundNet, stem_of

_WAY_OUT = "give the right two the same name, or convert them by themselves"

# How well weights suit a net that they fit: how near they lie, by their name, and if all are used.
_Rank = tuple[int, bool, bool]


@dataclass(frozen=True)
class Pair:
    weights: Path
    by: str  # "name", "folder" or "layers"


@dataclass(frozen=True)
class Doubt:
    reason: str
    weights: Sequence[Path]


def pair(found: Found, fork_options: Sequence[str]) -> dict[FoundNet, Pair | Doubt]:
    """Nets that no weights suit are left out. Deploy nets choose before training nets."""
    pairs: dict[FoundNet, Pair | Doubt] = {}
    # A .caffemodel wins over what may have been converted from it.
    ranked = sorted(found.weights, key=lambda path: path.suffix.lower() == ".caffemodel")
    named = {(path.parent, stem_of(path)): path for path in (*found.states, *ranked)}
    for net in found.nets:
        if path := named.get((net.path.parent, stem_of(net.path))):
            pairs[net] = Pair(path, "name")

    net_names = {(net.path.parent, stem_of(net.path)) for net in found.nets}
    unnamed = [path for path in found.weights if (path.parent, stem_of(path)) not in net_names]
    for for_training in (False, True):
        nets = [net for net in found.nets if net.for_training == for_training]
        taken = weights_in(pairs.values())
        free = [path for path in unnamed if path not in taken]
        for net in nets:
            rivals = [other for other in nets if other.path.parent == net.path.parent]
            beside = [path for path in found.weights if path.parent == net.path.parent]
            if net not in pairs and len(rivals) == len(beside) == 1 and beside[0] in free:
                pairs[net] = _only_pair(net, beside[0])
                free.remove(beside[0])
        pairs |= _by_layers([net for net in nets if net not in pairs], free, found, fork_options)
    return pairs


def weights_in(pairs: Iterable[Pair | Doubt]) -> set[Path]:
    return {path for p in pairs for path in ([p.weights] if isinstance(p, Pair) else p.weights)}


def _only_pair(net: FoundNet, path: Path) -> Pair | Doubt:
    """Whether their names and shapes fit is left to the conversion, which says what does not."""
    stored = _read(path)
    if net.selection and stored and (swapped := _out_of_order(net.selection, stored)):
        reason = f"{path.name} is from another net, in which {quoted(swapped)} are the other way"
        return Doubt(f"{reason} round; if it does belong here, give both the same name", [path])
    return Pair(path, "folder")


def _by_layers(
    nets: Sequence[FoundNet], files: Sequence[Path], found: Found, fork_options: Sequence[str]
) -> dict[FoundNet, Pair | Doubt]:
    ranks: dict[FoundNet, dict[Path, _Rank]] = {net: {} for net in nets}
    homes = {net.path.parent for net in found.nets}
    for path in files:  # one in memory at a time
        # Weights that have nets beside them are for no net elsewhere.
        near = [net for net in nets if path.parent == net.path.parent or path.parent not in homes]
        stored = _read(path) if near else None
        for net in near:
            if stored and (rank := _rank(net, path, stored, fork_options)):
                ranks[net][path] = rank

    pairs: dict[FoundNet, Pair | Doubt] = {}
    for net, fitting in ranks.items():
        claims = {path: {n: r[path] for n, r in ranks.items() if path in r} for path in fitting}
        own = {path: rank for path, rank in fitting.items() if rank == max(claims[path].values())}
        best = [path for path, rank in own.items() if rank == max(fitting.values())]
        if len(best) > 1:
            pairs[net] = Doubt(f"{_listed(best, net)} all fit it; {_WAY_OUT}", best)
        elif best:
            rivals = [n.path for n, rank in claims[best[0]].items() if rank == own[best[0]]]
            rivals.remove(net.path)
            reason = f"{_listed(best, net)} fits it, but also {_listed(rivals, net)}; {_WAY_OUT}"
            pairs[net] = Doubt(reason, best) if rivals else Pair(best[0], "layers")
    return pairs


def _rank(
    net: FoundNet, path: Path, stored: StoredWeights, fork_options: Sequence[str]
) -> _Rank | None:
    """None unless the file has each of the net's blobs, under its name and in its shape."""
    if net.selection is None or _out_of_order(net.selection, stored):
        return None
    try:
        selection, _ = with_weights(net.selection, stored, fork_options)
        match = match_weights(resolve_for(selection, stored)[0], stored)
    except CaffeError:
        return None
    is_foreign = bool(match.unused) and not path.is_relative_to(net.path.parent)
    if match.faults or match.uncovered or not match.values or is_foreign:
        return None
    shared = os.path.commonprefix([net.path.parent.parts, path.parent.parts])  # noqa: RUF071
    return len(shared), stem_of(path) == stem_of(net.path), not match.unused


def _out_of_order(selection: Selection, stored: StoredWeights) -> tuple[str, ...]:
    """A layer and its reader, if they were saved the other way round.

    That alone tells AlexNet from CaffeNet. HDF5 keeps no order.
    """
    counts = Counter(layer.name for layer in stored.layers)
    places = {x.name: place for place, x in enumerate(stored.layers) if counts[x.name] == 1}
    writers: dict[str, str] = {}
    for layer in () if stored.hdf5 else selection.definition.message.layer:
        for writer in (writers[blob] for blob in layer.bottom if blob in writers):
            if layer.name in places and places.get(writer, -1) > places[layer.name]:
                return writer, layer.name
        # A layer of another phase may be saved last.
        if not (layer.include or layer.exclude):
            writers |= dict.fromkeys(layer.top, layer.name)
    return ()


def _read(path: Path) -> StoredWeights | None:
    try:
        return read_weights(path)
    except (CaffeError, OSError):
        return None


def _listed(paths: Iterable[Path], net: FoundNet) -> str:
    return quoted(os.path.relpath(path, net.path.parent) for path in paths)
