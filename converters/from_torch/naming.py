"""Names a draft's layers and blobs. As in Caffe, a layer and a blob may have one name."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from .draft import Blob, DraftLayer


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._uses: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted] + 1}"
        self._taken.add(name)
        return name


def name_layers(layers: Sequence[DraftLayer]) -> Names:
    names = Names()
    for layer in sorted(layers, key=lambda n: (not n.main, not n.inherits_name, not n.weights)):
        suffix = "" if layer.main else f"_{layer.message.type.lower()}"
        layer.message.name = names.claim(layer.wanted_name + suffix)
    return names


def name_blobs(layers: Sequence[DraftLayer], ends: Mapping[Blob, str]) -> dict[Blob, str]:
    """`ends` has the names of the inputs and outputs."""
    first = _in_place_tops(layers, ends)
    found = {first.get(blob, blob): name for blob, name in ends.items()}
    names = Names(ends.values())
    tops = [(layer, index, top) for layer in layers for index, top in enumerate(layer.tops)]
    # Where layers in place had to be taken apart, the last holds what Caffe had under that name.
    for _, _, top in reversed(tops):
        if top.original_name and first.get(top, top) not in found:
            found[first.get(top, top)] = names.claim(top.original_name)
    for layer, index, top in tops:
        if top not in first and top not in found:
            own = layer.message.name
            found[top] = names.claim(own if len(layer.tops) == 1 else f"{own}_{index}")
    return found | {top: found[blob] for top, blob in first.items()}


def _in_place_tops(layers: Sequence[DraftLayer], ends: Mapping[Blob, str]) -> dict[Blob, Blob]:
    """The tops that were in place and can be again, each with the first blob of its chain."""
    readers = Counter(blob for layer in layers for blob in layer.bottoms)
    memory: dict[Blob, Blob] = {}
    last_read: dict[Blob, DraftLayer] = {}  # by memory
    for layer in layers:
        last_read |= {memory.get(blob, blob): layer for blob in layer.bottoms}
        if layer.shares_data and layer.bottoms:
            memory |= dict.fromkeys(layer.tops, memory.get(layer.bottoms[0], layer.bottoms[0]))
    outputs = {memory.get(blob, blob) for blob in ends if blob.maker}

    first: dict[Blob, Blob] = {}
    for layer in layers:
        for bottom, top in zip(layer.bottoms, layer.tops, strict=False):
            start, place = first.get(bottom, bottom), memory.get(bottom, bottom)
            if (
                top.was_in_place
                and top.original_name == (bottom.original_name or ends.get(bottom))
                and readers[bottom] == 1
                and last_read[place] is layer
                and place not in outputs
                and (place.maker is None or place.maker.bottoms)  # a Parameter's top is its weights
                and not (top in ends and start in ends)
            ):
                first[top] = start
    return first
