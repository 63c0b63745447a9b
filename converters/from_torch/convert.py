"""`to_caffe`."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchcaffe.core.blob import to_tensor
from torchcaffe.core.options import listed
from torchcaffe.core.precision import exact
from torchcaffe.errors import CaffeError, CaffeWarning, ConversionError, UsageError, quoted, warn
from torchcaffe.formats import StoredWeights, write_definition, write_weights
from torchcaffe.formats.files import FilePath, refuse_overwriting, replacing
from torchcaffe.formats.schema import Message
from torchcaffe.module import CaffeModule, load
from torchcaffe.module.model import files_of, selection_of
from torchcaffe.module.stock import StockModule, origin_of

from ..check import Check
from ..destinations import keep_trained, require_place_for_text, require_place_for_weights
from ..running import layers_of, traceable_keys
from ..to_torch.way_back import as_loaded
from ..trees import tree_flatten_with_path, tree_map_only
from . import verifying
from .assembly import Assembly
from .caffe_layers import kept_whole, unchanged_net
from .forks import Forks, forks_for
from .origins import marked
from .sizes import axes_to_fix, second_shapes
from .translate import Translation
from .trials import Trials, device_of, tensors_in


def to_caffe(
    model: nn.Module,
    example_inputs: Tensor | Sequence[Any],
    prototxt: FilePath,
    weights: FilePath,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    forks: bool | Sequence[str] = False,
    verify: bool = True,
) -> Check | None:
    """Write a module, as it computes in eval mode, as a prototxt and weights for stock Caffe 1.0.

    Where the net would be wrong at other sizes than those of `example_inputs`, it rejects them.
    Whatever Caffe cannot express exactly is refused, all in one error. A model from `load` that
    needs a fork is written for it. With `forks`, Permute, Interp, ShuffleChannel and Normalize, or
    those of them that it names, take the place of longer constructions from stock layers.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"to_caffe takes an nn.Module, not {type(model).__name__}")
    if Path(prototxt).resolve() == Path(weights).resolve():
        raise UsageError(f"{prototxt}: the definition and the weights need two files")
    sources = [file for m in model.modules() if isinstance(m, CaffeModule) for file in files_of(m)]
    sources += [
        Path(f) for m in model.modules() if isinstance(m, StockModule) for f in origin_of(m).files
    ]
    for output in (prototxt, weights):
        refuse_overwriting(output, sources)
    require_place_for_text(prototxt)
    require_place_for_weights(weights)
    args = (example_inputs,) if isinstance(example_inputs, Tensor) else tuple(example_inputs)
    original = model
    if isinstance(model, StockModule):
        with _evaluating(model):
            model = as_loaded(model) or model
    allowed = forks_for(model, forks)

    with (
        _evaluating(original),
        _evaluating(model),
        replacing(prototxt) as new_prototxt,
        replacing(weights) as new_weights,
    ):

        def write(net: Message, stored: StoredWeights) -> None:
            blobs = ((layer.name, blob) for layer in stored.layers for blob in layer.blobs.values())
            keep_trained(weights, ((name, to_tensor(blob.data)) for name, blob in blobs))
            write_definition(new_prototxt, net)
            write_weights(new_weights, stored)

        shapes = [tuple(tensor.shape) for tensor in tensors_in(args)]
        unchanged = None if input_names or output_names else unchanged_net(model, shapes)
        if unchanged is not None and isinstance(model, CaffeModule):
            write(*unchanged)
            if not verify:
                return None
            # Its files may hold more than it returns.
            written = _reloaded(new_prototxt, new_weights, selection_of(model).outputs)
            trials = Trials(original, args, model.input_names, model.output_names, written)
            return _verify(trials, prototxt)

        assembly = _translated(model, args, allowed, input_names, output_names)
        write(*assembly.build())
        written = _reloaded(new_prototxt, new_weights)
        ends = list(assembly.inputs), list(assembly.outputs)
        trials = Trials(original, args, *ends, written, assembly.batch_axis)
        if fixed := axes_to_fix(trials, assembly.assumed_axes()):
            for name, axis in reversed(fixed):
                assembly.fix_size(name, axis)
            write(*assembly.build())
            trials.written = _reloaded(new_prototxt, new_weights)
        check = _verify(trials, prototxt) if verify else None
        if set(fixed) & set(trials.batch):
            warn(
                f"{prototxt}: this net would not match {type(model).__name__} at another batch "
                "size, so it takes only the example's; convert again for each size that you need"
            )
        return check


def _reloaded(prototxt: Path, weights: Path, outputs: Sequence[str] | None = None) -> CaffeModule:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CaffeWarning)
        return load(prototxt, weights, outputs=outputs, strict=True)


def _translated(
    model: nn.Module,
    args: tuple[Any, ...],
    forks: Forks,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> Assembly:
    with (
        kept_whole(model) as caffe_layers,
        marked(model) as origins,
        traceable_keys(model),
        warnings.catch_warnings(),
        torch.no_grad(),
        exact(device_of(args)),
    ):
        warnings.simplefilter("ignore")
        try:
            # With no decompositions, this only rewrites in-place operations as functional ones.
            copies = tree_map_only(Tensor, torch.clone, args)
            program = torch.export.export(model, copies).run_decompositions({})
        except CaffeError:
            raise
        except Exception as error:
            reason = " ".join(str(error).split())[:500]
            raise ConversionError(
                f"torch.export cannot trace {type(model).__name__} on these inputs: {reason}"
            ) from error
        translation = Translation(model, program, caffe_layers, origins, forks)
        if translation.is_time_first():
            translation = Translation(model, program, caffe_layers, origins, forks, batch_axis=1)

    blobs = list(translation.inputs.values())
    inputs = ["data"] if len(blobs) == 1 else list(translation.inputs)
    spec = program.call_spec.out_spec
    returned = [
        n.meta["val"] if hasattr(n, "meta") else n for n in program.graph.output_node().args[0]
    ]
    outputs = _output_names(spec.unflatten(returned[len(returned) - spec.num_leaves :]))
    if isinstance(model, CaffeModule):
        inputs, outputs = model.input_names, model.output_names
        outputs = [f"{name}_out" if name in inputs else name for name in outputs]
    inputs, outputs = (
        _chosen(input_names, inputs, "input"),
        _chosen(output_names, outputs, "output"),
    )
    if not outputs or len({*inputs, *outputs}) < len(inputs) + len(outputs):
        raise UsageError(
            f"the inputs ({quoted(inputs)}) and at least one output ({quoted(outputs)}) need "
            "different names; give input_names and output_names"
        )
    return Assembly(
        type(model).__name__,
        translation.draft,
        dict(zip(inputs, blobs, strict=True)),
        dict(zip(outputs, translation.outputs, strict=True)),
    )


def _output_names(returned: Any) -> list[str]:
    """A dict's keys; otherwise names that Caffe, which sorts its outputs, keeps in order."""
    paths = [path for path, leaf in tree_flatten_with_path(returned)[0] if isinstance(leaf, Tensor)]
    if isinstance(returned, Mapping):
        return [
            "_".join(str(getattr(k, "key", getattr(k, "idx", k))) for k in path) for path in paths
        ]
    digits = len(str(len(paths) - 1))
    return ["output"] if len(paths) == 1 else [f"output{i:0{digits}}" for i in range(len(paths))]


def _chosen(given: Sequence[str] | None, default: list[str], noun: str) -> list[str]:
    names = default if given is None else listed(given)
    if len(names) != len(default):
        raise UsageError(f"{noun}_names has {len(names)} names for {len(default)} {noun}(s)")
    return names


def _verify(trials: Trials, shown: FilePath) -> Check:
    return verifying.verify(trials, second_shapes(trials), shown)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, with fresh recurrent state. Afterwards the model is as it was."""
    modes = [(module, module.training) for module in model.modules()]
    states = [(layer, layer.carried) for layer in layers_of(model)]
    statistics = [(b, b.clone()) for layer, _ in states for b in layer.buffers()]
    try:
        model.eval()
        for layer, _ in states:
            layer.carried = ()
        yield
    finally:
        for module, training in modes:
            module.training = training
        for layer, state in states:
            layer.carried = state
        for buffer, values in statistics:
            buffer.copy_(values)
