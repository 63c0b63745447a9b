"""A user's program, which pickles modules in every state that they can be in.

It runs under every release. Stored pickles name its classes, so add to it but rename nothing.
"""

import os
import pickle
import shutil
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune

import caffe
import torchcaffe
from torchcaffe import formats

HERE = Path(__file__).parent


def ramp(*shape, start=0):
    """Values that every version of torch agrees on."""
    return torch.arange(start, start + int(np.prod(shape))).double().sin().float().view(shape)


@torchcaffe.register_layer("StoredGain", blocks={"stored_gain_param": {"offset": 0.0}})
class Gain(torchcaffe.Layer):
    reads_inputs = True

    def __init__(self, spec):
        self.offset, self.setups = spec.stored_gain_param.offset, []
        self.filler = torchcaffe.Filler(value=2)

    def setup(self, x):
        self.setups.append(x)
        return [torchcaffe.Param("weight", (x[1] * len(self.setups),), self.filler)]

    def forward(self, ctx, x, weight):
        return x * weight + self.offset

    def backward(self, ctx, g):
        x, weight = ctx.inputs
        return g * weight, (g * x).sum(0)


@torchcaffe.register_layer("StoredShifted", blocks={"stored_shift_param": {"by": 0.0}})
class Shifted(torchcaffe.layer_types()["Convolution"]):
    def __init__(self, spec):
        super().__init__(spec)
        self.shifts = [spec.stored_shift_param.by]

    def forward(self, ctx, *inputs):
        y = super().forward(ctx, *inputs)
        return (y if isinstance(y, torch.Tensor) else y[0]) + sum(self.shifts)


class Counting(caffe.Layer):
    """Multiplies by its parameter, and adds how often it has run."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.calls, self.first, self.gain = 0, bottom[0], self.blobs[0].data

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.calls += 1
        top[0].data[...] = self.first.data * self.gain + self.calls


class Negating(caffe.Layer):
    """Works only in place."""

    def forward(self, bottom, top):
        bottom[0].data[...] *= -1


class Wrapper(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.call = net, net.forward
        net.a.register_forward_hook(self.doubled)  # so the net leads back here

    def doubled(self, module, bottoms, top):
        return top * 2

    def forward(self, x):
        return self.call(x)


def negated(module, bottoms, top):
    return -top


def layer(name, kind, bottoms, settings="", top=None):
    wires = "".join(f'bottom: "{bottom}" ' for bottom in bottoms.split())
    return f'layer {{ name: "{name}" type: "{kind}" {wires} top: "{top or name}" {settings} }}\n'


def fc(name, bottom, outputs, settings="", more=""):
    block = f"inner_product_param {{ num_output: {outputs} {settings} }} {more}"
    return layer(name, "InnerProduct", bottom, block)


def conv(name, bottom, settings, kind="Convolution", more=""):
    return layer(name, kind, bottom, f"convolution_param {{ num_output: 2 {settings} }} {more}")


def load(shapes, *layers, **options):
    """Each tensor is a `ramp` from 1, and each of a BatchNorm's has 2 added."""
    text = "".join(f'input: "{n}" input_shape {{ dim: {list(s)} }}\n' for n, s in shapes.items())
    model = torchcaffe.load(formats.parse_definition(text + "".join(layers), "net"), **options)
    for name, tensor in model.state_dict().items():
        tensor.copy_(ramp(*tensor.shape, start=1) + 2 * name.startswith("norm"))
    return model


def checkpoint():
    model = torchcaffe.load("net.prototxt", "net_iter_3.caffemodel")
    vars(model)["_files"][:] = [Path("net.prototxt")]
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return {"layer": model.fc, "model": model, "optimizer": optimizer, "epoch": 3}


def edited():
    layers = fc("a", "x", 3), layer("b", "ReLU", "a"), fc("c", "b", 3), fc("d", "c", 2)
    model = load({"x": (2, 3)}, *layers).double().train()
    model.b = nn.Tanh()
    prune.custom_from_mask(model.c, "weight", torch.eye(3))
    model.d.eval().requires_grad_(False)
    model.labels, model.d.note = ["cat", "dog"], "head"
    model.register_buffer("mean", torch.ones(3))
    return Wrapper(model)


def residual():
    return load(
        {"x": (1, 2, 6, 6)},
        conv("conv/1", "x", "kernel_size: 3 pad: 1 bias_term: false"),
        layer("norm1", "BatchNorm", "conv/1", top="conv/1"),
        layer("relu1", "ReLU", "conv/1", "relu_param { negative_slope: 0.25 }", "conv/1"),
        conv("conv.2", "conv/1", "kernel_size: 3 pad: 2 dilation: 2 group: 2"),
        layer("sum", "Eltwise", "conv.2 x"),
        layer("relu2", "ReLU", "sum", top="sum"),
        layer(
            "pool", "Pooling", "sum", "pooling_param { kernel_size: 3 stride: 2 ceil_mode: false }"
        ),
        layer("norm2", "BatchNorm", "pool"),
        layer("gain", "Scale", "norm2", "scale_param { bias_term: true }"),
        conv("up", "gain", "kernel_size: 2 stride: 2", "Deconvolution"),
        layer("drop", "Dropout", "up"),
        fc("fc", "drop", 3, "transpose: true"),
        outputs=["up", "fc", "drop"],
    )


def optimized_edits():
    model = load(
        {"x": (2, 3), "label": (2,)},
        fc("a", "x", 2),
        fc("b", "a", 4),
        layer("c", "TanH", "b"),
        layer("flat", "Reshape", "c", "reshape_param { shape { dim: -1 } }"),
        layer("abs", "ReLU", "flat", top="flat"),
        layer("d", "StoredGain", "c", "stored_gain_param { offset: 5 }"),
        layer("e", "Python", "d", 'python_param { module: "scenes" layer: "Negating" }', "d"),
        'layer { name: "unused" type: "Silence" bottom: "label" bottom: "flat" }',
        allow_python=True,
    )
    model.a = nn.Sequential(model.a, nn.Tanh())
    model.b.register_forward_hook(negated)
    return torchcaffe.optimize(model)


def optimized_hook():
    fast = torchcaffe.optimize(load({"x": (2, 3)}, fc("a", "x", 2)))
    fast.labels = ["cat", "dog"]
    fast.register_forward_hook(negated)
    return fast


def recurrent():
    lstm = layer("y", "LSTM", "x cont", "recurrent_param { num_output: 2 }")
    model = load({"x": (1, 1, 3), "cont": (1, 1)}, lstm)
    model(ramp(1, 1, 3), torch.zeros(1, 1))
    return model


def permissive():
    sharing = 'param { name: "w" share_mode: PERMISSIVE }'
    pair = (
        fc("a", "x", 2, "bias_term: false", sharing),
        fc("b", "a", 3, "bias_term: false", sharing),
    )
    return load({"x": (2, 3)}, *pair)


def chosen():
    return load(
        {},
        layer("x", "Data", "", 'data_param { source: "gone" batch_size: 2 }'),
        layer(
            "ones",
            "DummyData",
            "",
            "dummy_data_param { shape { dim: 3 } data_filler { value: 1 } }",
        ),
        layer("a", "Bias", "x ones", "include { phase: TRAIN stage: 'on' }"),
        layer("a", "TanH", "x", "include { phase: TEST }"),
        layer("b", "NotKnown", "a", "not_known_param { size: 1 }"),
        outputs=["ones", "a"],
        input_shapes={"x": (2, 3)},
        phase="train",
        stages=["on"],
    ).double()


def forks(crop):
    """0.1 ran these without the three settings that are given here to later releases."""
    is_first = not hasattr(torchcaffe, "restore")
    return load(
        {"x": (1, 2, 4, 4)},
        conv("padded", "x", "kernel_size: 1 pad: 1"),
        layer("crop", "Crop", "padded x"),
        layer("same", "Upsample", "x", "" if is_first else "upsample_param { scale: 1 }"),
        layer("loss", "SmoothL1Loss", "same crop"),
        layer("norm", "BN", "x", "bn_param { frozen: true }"),
        fork_options=["bn_inverse_std"]
        + ([crop] if crop == "hed_crop" or not is_first else [])
        + ([] if is_first else ["fast_rcnn_loss"]),
    )


def users():
    model = load(
        {"x": (1, 2, 2, 2)},
        conv("a", "x", "kernel_size: 1", "StoredShifted", "stored_shift_param { by: 3 }"),
        layer("b", "StoredGain", "a", "stored_gain_param { offset: 5 }"),
    )
    model.a.layer.shifts.append(4)
    return model


def python():
    counting = layer("y", "Python", "x", 'python_param { module: "scenes" layer: "Counting" }')
    model = load({"x": (2, 3)}, counting, allow_python=True)
    model(ramp(2, 3))
    return model


def infogain():
    formats.write_blob("h.binaryproto", np.float32([[1, 2], [3, 4]]))
    loss = layer(
        "loss", "InfogainLoss", "x label", 'infogain_loss_param { source: "h.binaryproto" }'
    )
    return load({"x": (2, 2), "label": (2,)}, loss)


@contextmanager
def scratch_folder():
    before = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("net.prototxt", "net_iter_3.caffemodel"):
            shutil.copy(HERE / "0.1" / name, folder)
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


def everything():
    with scratch_folder(), warnings.catch_warnings():
        warnings.simplefilter("ignore", torchcaffe.CaffeWarning)
        parts = residual()
        return {
            "checkpoint": checkpoint(),
            "edited": edited(),
            "optimized": torchcaffe.optimize(residual()),
            "bfloat16": torchcaffe.optimize(residual(), dtype=torch.bfloat16),
            "compiled": torchcaffe.optimize(residual(), compile=True),
            "optimized_edits": optimized_edits(),
            "optimized_hook": optimized_hook(),
            "layers": nn.Sequential(parts.pool, parts.norm2, parts.gain),
            "recurrent": recurrent(),
            "permissive": permissive(),
            "chosen": chosen(),
            "bvlc_crop": forks("bvlc_crop"),
            "hed_crop": forks("hed_crop"),
            "users": users(),
            "python": python(),
            "infogain": infogain(),
        }


def write(folder):
    folder = Path(folder)
    torch.save(everything(), folder / "modules.pt")
    (folder / "modules.pkl").write_bytes(pickle.dumps(everything(), 4))
    fast = torchcaffe.optimize(residual())
    # That format would also hold each class's source, and the path of its file.
    with mock.patch("torch.serialization.get_source_lines_and_file", return_value=([], 0, None)):
        torch.save(fast, folder / "optimized_before_zip.pt", _use_new_zipfile_serialization=False)
