import torch

import torchcaffe
from torchcaffe.module.model import selection_of
from torchcaffe.runtime.passes.compiled import Compiled

from ..support.nets import define, layer
from ..support.recording import as_dict, relative_error

SCALE = "scale_param { bias_term: true }"


def norm(blob):
    return layer("BatchNorm", blob, blob, name=f"{blob}_norm") + layer(
        "Scale", blob, blob, SCALE, f"{blob}_scale"
    )


def relu(blob, settings=""):
    return layer("ReLU", blob, blob, settings, f"{blob}_relu")


def drawn(*parts, **options):
    """A model whose parameters and statistics are all random."""
    model = torchcaffe.load(define(*parts), **options)
    for name, tensor in model.state_dict().items():
        tensor.uniform_(0.5 if name.endswith("_sum") else -1, 1)
    return model


def kinds(fast):
    """What each of its steps runs."""
    return [repr(step).partition("(")[0] for step in fast.steps]


def assert_alike(fast, model, *sizes, tolerance=1e-4, device="cpu"):
    """At the declared shapes and at other sizes, against the float64 model under autograd."""
    exact = torchcaffe.load(selection_of(model).definition, outputs=model.output_names)
    exact.double().load_state_dict(model.state_dict())
    for size in (None, *sizes, None):
        shapes = [(size[0], s[1], *size[1:]) if size else s for s in model.input_shapes.values()]
        inputs = [torch.randn(shape) for shape in shapes]
        given = [x.to(device, copy=True) for x in inputs]
        got, want = (
            as_dict(model, fast(*given)),
            as_dict(model, exact(*(x.double() for x in inputs))),
        )
        assert list(got) == list(want)
        for name, y in got.items():
            assert y.is_contiguous() and y.dtype == torch.float32 and not y.requires_grad
            assert relative_error(y, want[name].numpy(force=True)) <= tolerance
        assert all(torch.equal(x, kept.cpu()) for x, kept in zip(inputs, given, strict=True))


def graph_counts(fast):
    """How many graphs each compiled step holds."""
    return [len(step.layer.graphs) for step in fast.steps if isinstance(step.layer, Compiled)]
