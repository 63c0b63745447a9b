"""A model to ONNX and to .pt2, from its stock form."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection

from torchcaffe.core.collector import paused_collection
from torchcaffe.core.extras import require
from torchcaffe.errors import CaffeError, ConversionError, UsageError, quoted, warn
from torchcaffe.formats.files import FilePath, replacing

from . import detections, sequences
from .check import TOLERANCE, Check, brief_reason, compare, describe, repeatable, worst
from .free_sizes import FreeSizes, choose_sizes
from .prepared import Prepared, Preprocess, blob_shapes, for_pictures, transforms_for
from .probing import ShapeTracer
from .running import discrete_outputs, layers_of, named_results, run
from .subject import Subject, stock_copy

OPSET, OLDEST_OPSET = 18, 11
_HALF_TOLERANCE = 1e-2
_CHATTY = ("torch.onnx", "torch.fx.experimental.symbolic_shapes", "onnxscript", "onnx_ir")

InputShapes = Mapping[str, Sequence[int]] | None
Runner = Callable[[dict[str, Tensor]], dict[str, Any]]


@paused_collection()
def to_onnx(
    model: nn.Module,
    output: FilePath,
    *,
    opset: int = OPSET,
    free_batch: bool = True,
    free_size: bool = False,
    float16: bool = False,
    preprocess: Preprocess = None,
    nms: bool = True,
    zero_state: bool = False,
    whole_sequences: bool = False,
    input_shapes: InputShapes = None,
    verify: bool = True,
) -> Check | None:
    """Write a model from `load` or `to_torch`, or a module that holds one, as ONNX.

    - `opset`: 11 or later.
    - `free_batch`: leave the batch free, and the length of a sequence. `free_size`: the size too.
    - `float16`: store the weights so. The file still computes in float32.
    - `preprocess`: what `torchcaffe.transform` gives. The file then takes pictures.
    - `nms`: without it, a DetectionOutput gives its decoded boxes and its scores.
    - `zero_state`: each call starts an LSTM or RNN anew, even if `cont` does not start at 0.
    - `whole_sequences`: the same, and `cont` is not read at all, which leaves a bare LSTM.
    - `input_shapes`: by name, for a module whose inputs are not those of its net.
    """
    newest = require("onnx", "onnx").defs.onnx_opset_version()
    if not isinstance(opset, int) or not OLDEST_OPSET <= opset <= newest:
        raise UsageError(f"{output}: the opset must be from {OLDEST_OPSET} to {newest}: {opset!r}")
    if verify:
        require("onnxruntime", "onnx")
    from .onnx.writing import Draft

    options = _Options(free_batch, free_size, preprocess, nms, zero_state, whole_sequences)
    subject = Subject.of(model, output, input_shapes)
    stock, sizes = _plan(subject, options, is_onnx=True)
    with _explaining(subject, "ONNX"), repeatable():
        draft = Draft(stock, subject, sizes, opset, drops_inputs=whole_sequences)
    del stock
    with replacing(output) as temporary:
        check = None
        if float16 and verify:  # so that rounding can hide no fault
            with _explaining(subject, "ONNX"):
                check = _verify(subject, output, sizes, draft.runner())
        with _explaining(subject, "ONNX"):
            draft.save(temporary, float16)
            runner = draft.runner(temporary) if verify else None
        del draft
        return runner and _verify(subject, output, sizes, runner, is_rounded=check is not None)


def to_pt2(
    model: nn.Module,
    output: FilePath,
    *,
    free_batch: bool = True,
    free_size: bool = False,
    preprocess: Preprocess = None,
    nms: bool = True,
    zero_state: bool = False,
    input_shapes: InputShapes = None,
    verify: bool = True,
) -> Check | None:
    """Write a model for `torch.export.load`. The arguments are as in `to_onnx`."""
    subject = Subject.of(model, output, input_shapes)
    options = _Options(free_batch, free_size, preprocess, nms, zero_state)
    stock, sizes = _plan(subject, options, is_onnx=False)
    inputs = subject.draw(sizes.traced)
    free: Any = ShapesCollection()
    for name, x in inputs.items():
        free[x] = {axis: Dim.DYNAMIC for axis in range(x.dim()) if (name, axis) in sizes.names}
    with _explaining(subject, "a graph with these sizes free"), repeatable():
        given = tuple(inputs.values())
        program = torch.export.export(stock, given, dynamic_shapes=free if sizes.names else None)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    program.example_inputs = None
    with replacing(output) as temporary:
        # Through memory, as torch's writer aborts the process on a full disk.
        with _explaining(subject, ".pt2"):
            torch.export.save(program, archive := BytesIO())
        temporary.write_bytes(archive.getbuffer())
        del archive
        if not verify:
            return None
        with _explaining(subject, ".pt2"), temporary.open("rb") as file:
            loaded = torch.export.load(file).module()
        return _verify(
            subject, output, sizes, lambda xs: named_results(subject.model, loaded(*xs.values()))
        )


@dataclass(frozen=True)
class _Options:
    free_batch: bool
    free_size: bool
    preprocess: Preprocess
    nms: bool
    zero_state: bool
    whole_sequences: bool = False


def _plan(subject: Subject, options: _Options, is_onnx: bool) -> tuple[nn.Module, FreeSizes]:
    """The module to write, and its sizes. The subject is changed to match."""
    source = subject.source
    transforms = transforms_for(options.preprocess, subject.shapes, source)
    shapes = blob_shapes(subject.shapes, transforms)
    trace = ShapeTracer(subject.model, shapes)
    if trace.lengths is None:
        raise UsageError(
            f"{source}: the module does not run on {describe(shapes)}; give its inputs as "
            f"input_shapes={{name: shape}}. It says: {trace.fault}"
        )
    detections.open_detections(subject.model, source, options.nms, is_onnx)
    stock = stock_copy(subject.model)
    # A net of one step is made to go on from call to call.
    can_refuse = is_onnx and 1 not in trace.lengths
    zero_state, whole = options.zero_state, options.whole_sequences
    if guarded := sequences.settle_states(stock, source, zero_state, whole, can_refuse):
        warn(
            f"{source}: the file keeps no state of {quoted(guarded)} from one call to the next, so "
            f"it fails unless cont starts at 0. {sequences.WAYS_OUT}"
        )
    if whole:
        sequences.ignore_cont(subject.model)

    loops = is_onnx and not any(unit.layer.unrolls_axis_0 for unit in layers_of(stock))
    is_sized = bool(transforms) and all(x.settings.geometry.final_size for x in transforms.values())
    free_size = options.free_size and not is_sized
    sizes = choose_sizes(shapes, trace, source, options.free_batch, free_size, loops)
    if not transforms:
        return stock, sizes
    subject.model = Prepared(subject.model, list(shapes), transforms)
    subject.whites = {name: prepare.settings.input_range for name, prepare in transforms.items()}
    stock = Prepared(stock, list(shapes), transforms)
    return stock, for_pictures(sizes, transforms, options.free_size)


def _verify(
    subject: Subject, output: FilePath, sizes: FreeSizes, runner: Runner, is_rounded: bool = False
) -> Check:
    model, checks = subject.model, []
    discrete = discrete_outputs(model.net if isinstance(model, Prepared) else model)
    for number, shapes in enumerate(sizes.checked):
        inputs = subject.draw(shapes)
        with repeatable():
            sequences.mark_starts(model, list(inputs.values()), restarts=number > 0)
        with repeatable(), _explaining(subject, f"a graph that runs on {describe(shapes)}"):
            results = runner({name: x.clone() for name, x in inputs.items()})
        detectors = detections.replay(model, results)
        with repeatable():
            want = run(model, list(inputs.values()))
        got = results | dict(zip(want, results.values(), strict=False))  # which may be renamed
        want = {name: x for each in detectors for name, x in each.decoded.items()} | want
        if is_rounded:  # which tips more ties than the check allows for
            want = {name: x for name, x in want.items() if name not in discrete}
        tolerance = _HALF_TOLERANCE if is_rounded else TOLERANCE
        found = [got[name] for name in want]
        checks.append(compare(output, describe(shapes), want, found, discrete, tolerance))
    return worst(checks)


@contextmanager
def _explaining(subject: Subject, target: str) -> Iterator[None]:
    """Turns the failures of exporters and runtimes into ours, and hides their chatter."""
    loggers = [logging.getLogger(name) for name in _CHATTY]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (CaffeError, OSError):
        raise
    except Exception as error:
        raise ConversionError(
            f"{subject.source}: this net could not be written as {target}: {brief_reason(error)}"
        ) from error
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
