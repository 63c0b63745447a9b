"""Settles what a fork's prototxt leaves open, from its weights and from the user's options.

The answer is written into a copy of the definition, as settings that its layers could have had.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..core.options import ORIGINAL_CROP, listed
from ..errors import DefinitionError, UsageError, did_you_mean, quoted, warn
from ..formats import Definition, StoredBlob, StoredWeights, read_weights
from ..formats.schema import Message, given, to_text
from ..layers.forks.choices import CLUES, FORK_OPTIONS, ForkOption
from ..layers.forks.segmentation.hed import leave_balance_undecided
from ..layers.forks.segmentation.pspnet import BN_FIELDS
from ..layers.forks.segmentation.segnet import PARSENET_BN_FIELDS
from ..layers.forks.vendors.intel import is_intels
from ..layers.forks.vendors.nvidia import asks_for_nvidias, has_unit_factor, is_old_order
from ..layers.registry import is_users_type
from .crop_offsets import (
    aligning_offsets,
    always_aligns,
    crops_align,
    describe_shift,
    has_implicit_offset,
    shifted_crops,
)
from .merged_scales import with_scales_apart
from .reading import DefinitionLike, definition_in, definition_of, is_whole_model
from .weights import WeightsLike, is_settled_by_weights, spelling

_Blobs = dict[int, StoredBlob]

FORK_OPTIONS["hed_crop"] = ForkOption(
    "a Crop without settings aligns its bottoms, as in HED and the first FCNs", None, ["bvlc_crop"]
)
FORK_OPTIONS["bvlc_crop"] = ForkOption(
    "a Crop without settings cuts at 0, as in BVLC Caffe and OpenCV"
)


def add_fork_option(parser: argparse.ArgumentParser) -> None:
    """Gives `args.fork_options`, for the argument of that name."""
    parser.add_argument(
        "--fork-option",
        dest="fork_options",
        action="append",
        default=[],
        choices=sorted(FORK_OPTIONS),
        metavar="OPTION",
        help="what a fork's files cannot tell; repeat for several. "
        + ". ".join(f"{name}: {FORK_OPTIONS[name].meaning}" for name in sorted(FORK_OPTIONS)),
    )


def settle(
    prototxt: DefinitionLike, weights: WeightsLike | None, fork_options: Iterable[str] = ()
) -> tuple[Definition, StoredWeights | None]:
    """Read both files. The definition that comes back needs nothing else to be resolved."""
    options = _read_options(fork_options)
    if weights is None and is_whole_model(prototxt):
        definition, weights = definition_in(prototxt), prototxt
    else:
        definition = definition_of(prototxt)
    if weights is not None and not isinstance(weights, StoredWeights):
        weights = read_weights(weights)
    if weights:
        weights = with_scales_apart(definition, weights, spelling(weights))
    stored = list(_stored_blobs(definition.message, weights)) if weights else []
    used = {layer.type for layer in definition.message.layer}
    clues = [clue for types, clue in CLUES if not all(map(is_users_type, types & used))]
    has_crops = any(map(has_implicit_offset, definition.message.layer))
    if not (stored or options or clues or has_crops):
        return definition, weights

    definition = replace(definition, message=to_text(definition.message))
    layers = definition.message.layer
    from_intel = definition.message.engine.startswith("MKL")
    from_digits = any(is_old_order(blobs) and blobs[0].data.size > 1 for _, blobs in stored)
    for position, blobs in stored:
        layer = layers[position]
        if layer.type == "BatchNorm":
            looks_nvidias = not from_intel and (from_digits or has_unit_factor(blobs))
            _settle_batch_norm(layer, max(blobs) + 1, looks_nvidias)
        elif layer.type == "BN" and len(blobs) == 2 and not given(layer.bn_param, *BN_FIELDS):
            layer.bn_param.bn_mode = layer.bn_param.bn_mode  # naming it makes the layer SegNet's
        elif layer.type == "BN" and len(blobs) == 4 and given(layer.bn_param, *PARSENET_BN_FIELDS):
            _require_moving_average(definition, position)
        elif layer.type == "Normalize" and not layer.HasField("normalize_param"):
            layer.norm_param.SetInParent()
    for edit in filter(None, (FORK_OPTIONS[name].edit for name in options if name in FORK_OPTIONS)):
        for layer in layers:
            if not is_users_type(layer.type):
                edit(layer)
    if has_crops and "bvlc_crop" in options:  # first, so that no clue takes the net for HED's
        _settle_crops(definition, options)
    for clue in clues:
        clue(definition.message, dict(stored))
    if "hed_crop" in options:
        leave_balance_undecided(layers)
    if has_crops:
        _settle_crops(definition, options)
    return definition, weights


def _read_options(fork_options: Iterable[str]) -> list[str]:
    options = listed(fork_options)
    for option in options:
        if option not in (*FORK_OPTIONS, ORIGINAL_CROP):
            hint = did_you_mean(str(option), FORK_OPTIONS)
            raise UsageError(
                f"unknown fork option {option!r}{hint}; the options are {quoted(FORK_OPTIONS)}"
            )
    for one in (name for name in FORK_OPTIONS if name in options):
        if other := next((name for name in FORK_OPTIONS[one].excludes if name in options), None):
            raise UsageError(f"choose one of the fork options {one!r} and {other!r}")
    return options


def _stored_blobs(net: Message, weights: StoredWeights) -> Iterator[tuple[int, _Blobs]]:
    """The layers whose blobs may say which fork they are from, by position."""
    offered: dict[str, list[_Blobs]] = defaultdict(list)
    for stored in weights.layers:
        if stored.blobs:
            offered[stored.name].append(stored.blobs)
    seen: Counter[str] = Counter()
    for position, layer in enumerate(net.layer):
        name = spelling(weights)(layer.name)
        if is_settled_by_weights(layer.type) or any(layer.type in types for types, _ in CLUES):
            # Layers of one name take its entries in order, or are one layer in different phases.
            if candidates := offered[name]:
                yield position, candidates[min(seen[name], len(candidates) - 1)]
            seen[name] += 1


def _settle_batch_norm(layer: Message, size: int, looks_nvidias: bool) -> None:
    """Of five blobs, Intel divides the first two by the third. NVCaffe keeps that one at 1."""
    settings = layer.batch_norm_param
    if asks_for_nvidias(settings):
        return
    if size == 3:
        if given(settings, "filler", "bias_filler", "bias_term", "use_weight_bias"):
            settings.use_weight_bias = False  # as Intel's CAFFE engine has it
    elif size == 5 and looks_nvidias and not is_intels(layer):
        settings.scale_bias = True
    elif size in (4, 5) and settings.use_weight_bias:
        settings.use_weight_bias, settings.engine = True, "MKLDNN"
        if not given(settings, "bias_term"):
            settings.bias_term = size == 5


def _require_moving_average(definition: Definition, position: int) -> None:
    if not definition.message.layer[position].bn_param.HasField("moving_average"):
        raise DefinitionError(
            f"{_place(definition, position)}: forks with four blobs differ in the default of "
            "moving_average; give it, as true to use the stored statistics in TEST"
        )


def _settle_crops(definition: Definition, options: list[str]) -> None:
    """The user's choice comes first, then what the other layers tell."""
    net, chosen = definition.message, {"hed_crop", "bvlc_crop"} & set(options)
    aligns = "hed_crop" in chosen if chosen else crops_align(net)
    if aligns is None and ORIGINAL_CROP in options:
        aligns = False
        if shifted := shifted_crops(net):
            warn(f"{definition.source}: {describe_shift(net, shifted)}")
    for position, offsets in aligning_offsets(net, bool(aligns)).items():
        layer = net.layer[position]
        if offsets is None:
            asker = "hed_crop" if chosen and not always_aligns(layer) else "its fork"
            raise DefinitionError(
                f"{_place(definition, position)}: no whole offset aligns {quoted(layer.bottom)}, "
                f"as {asker} asks; give this layer a crop_param with its offset"
            )
        layer.crop_param.offset.extend(offsets)
    for layer in filter(has_implicit_offset, net.layer if aligns is False else ()):
        layer.crop_param.SetInParent()


def _place(definition: Definition, position: int) -> str:
    layer, line = definition.message.layer[position], definition.line(definition.origins[position])
    return f"{definition.source}:{line}: layer {layer.name!r} ({layer.type})"
