"""From a model's files to one file, whose extension picks the format."""

from collections.abc import Iterable
from pathlib import Path

from typing_extensions import Unpack

from torchcaffe.errors import UsageError
from torchcaffe.formats.files import FilePath, refuse_overwriting
from torchcaffe.graph import DefinitionLike
from torchcaffe.graph.reports import check_graph
from torchcaffe.module.selection import Selection

from . import state_files
from .check import Check
from .destinations import CAFFE_SUFFIXES, keep_trained
from .exports import to_onnx, to_pt2
from .to_torch import to_source
from .weights import NetOptions, convert_weights, read

_EXPORTS = {".onnx": to_onnx, ".pt2": to_pt2}
SUFFIXES = (*state_files.SUFFIXES, *CAFFE_SUFFIXES, *_EXPORTS, ".py")


def convert(
    prototxt: DefinitionLike,
    weights: FilePath | None,
    output: FilePath,
    *,
    free_size: bool = False,
    nms: bool = True,
    zero_state: bool = False,
    strict: bool = True,
    verify: bool = True,
    fork_options: Iterable[str] = (),
    **options: Unpack[NetOptions],
) -> Check | None:
    """What `torchcaffe convert` does. `weights` is a caffemodel, HDF5 or a file of PyTorch's."""
    suffix = Path(output).suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"{output}: the extension picks the format; use {', '.join(SUFFIXES)}")
    if free_size and suffix not in _EXPORTS:
        raise UsageError(f"{output}: free sizes apply only to {' and '.join(_EXPORTS)}")
    if not nms and suffix not in _EXPORTS:
        raise UsageError(f"{output}: only {' and '.join(_EXPORTS)} can leave NMS out")
    if zero_state and suffix not in _EXPORTS:
        raise UsageError(f"{output}: a zero state applies only to {' and '.join(_EXPORTS)}")
    if suffix not in (*_EXPORTS, ".py"):
        return convert_weights(prototxt, options, weights, output, strict, verify, fork_options)
    selection = Selection.of(prototxt, **options)
    refuse_overwriting(output, [selection.source, weights])
    graph, _ = selection.resolve()
    if any(blob.name not in graph.input_shapes for blob in graph.inputs):
        check_graph(graph, quiet=True)  # asks for them, as an export needs them
    source = read(selection, weights, strict, fork_options)
    check_graph(
        source.graph, quiet=True
    )  # some faults, such as an ambiguous Crop, matter only in a run
    keep_trained(output, (), source.filled)
    if suffix == ".py":
        refuse_overwriting(Path(output).with_suffix(".pt"), [selection.source, weights])
        keep_trained(Path(output).with_suffix(".pt"), (), source.filled)
        return to_source(source.module(), output, verify=verify)
    return _EXPORTS[suffix](
        source.module(), output, free_size=free_size, nms=nms, zero_state=zero_state, verify=verify
    )
