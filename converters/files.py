"""From a model's files to one file, whose extension picks the format."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from torchcaffe.errors import UsageError
from torchcaffe.formats.files import FilePath, refuse_overwriting
from torchcaffe.graph import DefinitionLike
from torchcaffe.graph.reports import check_graph
from torchcaffe.module.selection import Selection

from . import state_files
from .check import Check
from .destinations import CAFFE_SUFFIXES, EXPORT_SUFFIXES, keep_trained
from .exports import OPSET, to_onnx, to_pt2
from .prepared import picture_transforms
from .to_torch import to_source
from .weights import NetOptions, convert_weights, read

SUFFIXES = (*state_files.SUFFIXES, *CAFFE_SUFFIXES, *EXPORT_SUFFIXES, ".py")


def convert(
    prototxt: DefinitionLike,
    weights: FilePath | None,
    output: FilePath,
    *,
    opset: int | None = None,
    free_batch: bool = True,
    free_size: bool = False,
    float16: bool = False,
    preprocess: Mapping[str, Any] | None = None,
    nms: bool = True,
    zero_state: bool = False,
    whole_sequences: bool = False,
    strict: bool = True,
    verify: bool = True,
    fork_options: Iterable[str] = (),
    **options: Unpack[NetOptions],
) -> Check | None:
    """What `torchcaffe convert` does. `weights` is a caffemodel, HDF5 or a file of PyTorch's.

    `preprocess` holds arguments for `torchcaffe.transform`, for each input that takes pictures.
    """
    suffix = Path(output).suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"{output}: the extension picks the format; use {', '.join(SUFFIXES)}")
    for is_asked, what, formats in (
        (free_size, "free sizes apply", EXPORT_SUFFIXES),
        (not free_batch, "a fixed batch applies", EXPORT_SUFFIXES),
        (preprocess is not None, "preprocessing applies", EXPORT_SUFFIXES),
        (not nms, "leaving NMS out applies", EXPORT_SUFFIXES),
        (zero_state, "a zero state applies", EXPORT_SUFFIXES),
        (opset is not None, "an opset applies", [".onnx"]),
        (float16, "float16 applies", [".onnx"]),
        (whole_sequences, "whole sequences apply", [".onnx"]),
    ):
        if is_asked and suffix not in formats:
            raise UsageError(f"{output}: {what} only to {' and '.join(formats)}")
    if suffix not in (*EXPORT_SUFFIXES, ".py"):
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
    model = source.module()
    both: dict[str, Any] = {"free_batch": free_batch, "free_size": free_size, "nms": nms}
    both |= {"zero_state": zero_state, "verify": verify}
    if preprocess is not None:
        both["preprocess"] = picture_transforms(model, preprocess)
    if suffix == ".pt2":
        return to_pt2(model, output, **both)
    opset = OPSET if opset is None else opset
    return to_onnx(
        model, output, opset=opset, float16=float16, whole_sequences=whole_sequences, **both
    )
