"""The lines that Caffe logs under `debug_info`: each blob's mean absolute value."""

import logging
import math
import sys
from collections.abc import Sequence

from ..core.blob import Blob
from ..graph import Node
from ..graph.params import is_borrowed
from .layer import NetLayer

_log = logging.getLogger("torchcaffe.debug_info")
_log.setLevel(logging.INFO)


def log_forward(layer: NetLayer) -> None:
    start = f"[Forward] Layer {layer.name},"
    for top, blob in zip(layer.node.tops, layer.tops, strict=True):
        _emit(f"{start} top blob {top.name} data: {_data(blob)}")
    for index, blob in enumerate(layer.blobs):
        _emit(f"{start} param blob {_param_name(layer.node, index)} data: {_data(blob)}")


def log_backward(layer: NetLayer) -> None:
    start = f"[Backward] Layer {layer.name},"
    for index, blob in enumerate(layer.bottoms):
        if layer.plan.bottoms[index]:
            _emit(f"{start} bottom blob {layer.node.bottoms[index].name} diff: {_diff(blob)}")
    for index, blob in enumerate(layer.blobs):
        if layer.plan.params[index]:
            _emit(f"{start} param blob {index} diff: {_diff(blob)}")


def log_norms(params: Sequence[Blob]) -> None:
    l1 = sum(blob.asum_data() for blob in params), sum(blob.asum_diff() for blob in params)
    l2 = sum(blob.sumsq_data() for blob in params), sum(blob.sumsq_diff() for blob in params)
    _emit(
        f"[Backward] All net params (data, diff): L1 norm = ({l1[0]:g}, {l1[1]:g}); "
        f"L2 norm = ({math.sqrt(l2[0]):g}, {math.sqrt(l2[1]):g})"
    )


def log_update(layer: NetLayer) -> None:
    node, start = layer.node, f"[Update] Layer {layer.name},"
    for index, blob in enumerate(layer.blobs):
        name = _param_name(node, index)
        if is_borrowed(node, index):
            owner = f"(owned by layer {node.params[index].owner.name}, param {name})"
            _emit(f"{start} param blob {name} {owner} diff: {_diff(blob)}")
        else:
            _emit(f"{start} param {name} data: {_data(blob)}; diff: {_diff(blob)}")


def _param_name(node: Node, index: int) -> str:
    entries = node.message.param
    return (entries[index].name if index < len(entries) else "") or str(index)


def _data(blob: Blob) -> str:
    return f"{blob.asum_data() / (blob.count() or math.nan):g}"


def _diff(blob: Blob) -> str:
    return f"{blob.asum_diff() / (blob.count() or math.nan):g}"


def _emit(line: str) -> None:
    # These lines were asked for, so they must show even where logging is not set up.
    if _log.hasHandlers():
        _log.info("    %s", line)
    else:
        print(f"    {line}", file=sys.stderr)
