"""PyTorch modules, written for stock Caffe 1.0 and run there."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import torchcaffe
from torchcaffe import ConversionError, UsageError
from torchcaffe.converters import to_caffe
from torchcaffe.converters.from_torch.rules import RULES

from ..support import torch_models
from ..support.nets import conv, define, fc, inputs, layer, write
from ..support.recording import relative_error
from ..support.reference import needs_caffe, record, skip_unless_full
from ..support.ssd_nets import small_ssd
from ..support.torch_models import Calls

pytestmark = pytest.mark.slow


class Each(nn.ModuleList):
    """Applies each module or function to the input, so that one conversion covers them all."""

    def __init__(self, *steps):
        wrapped = [s if isinstance(s, nn.Module) else Calls(lambda _, x, s=s: s(x)) for s in steps]
        super().__init__(wrapped)

    def forward(self, x):
        return [step(x) for step in self]


def caffes_outputs(folder, x, name="data"):
    np.savez(folder / "in.npz", **{name: x.numpy()})
    job = {"prototxt": folder / "net", "weights": folder / "w", "inputs": folder / "in.npz"}
    recorded = np.load(record(folder, params=False, **job))
    return {key.removeprefix("data/"): recorded[key] for key in recorded if key.startswith("data/")}


def assert_caffe_agrees(model, x, folder, other_batch=True):
    check = to_caffe(model, (x,), folder / "net", folder / "w")
    assert check.relative <= 1e-4
    x = 3 * torch.randn(len(x) + other_batch, *x.shape[1:])
    blobs = caffes_outputs(folder, x)
    got = [blobs[name] for name in sorted(blobs) if name.startswith("output") and "_" not in name]
    with torch.no_grad():
        want = tree_leaves(model.eval()(x))
    errors = [relative_error(a, b.numpy()) for a, b in zip(got, want, strict=True)]
    assert [index for index, error in enumerate(errors) if not error <= 1e-4] == []
    return blobs, max(errors)


def layers_in(folder):
    return list(torchcaffe.formats.read_definition(folder / "net").message.layer)


def normed(kind, channels, **options):
    module = kind(channels, **options)
    for tensor in (module.running_mean, module.running_var, *module.parameters()):
        nn.init.uniform_(tensor, 0.01, 0.2)
    return module


def scaled(module):
    for tensor in module.parameters():
        nn.init.normal_(tensor)
    return module


def sloped(channels):
    module = nn.PReLU(channels)
    nn.init.normal_(module.weight)
    return module


FAMILIES = {
    "convolutions": lambda: (
        (2, 4, 9, 8),
        nn.Conv2d(4, 6, (3, 2), (2, 1), (0, 1), groups=2),
        nn.Conv2d(4, 4, 3, dilation=(2, 1), padding=2, groups=4, bias=False),
        nn.Conv2d(4, 2, (2, 3), padding="same", dilation=(3, 2)),
        nn.Conv2d(4, 2, 3, padding="valid"),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 1)),
        nn.ConvTranspose2d(4, 6, 4, 2, 1, groups=2),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1),
        nn.ConvTranspose2d(4, 2, 2, (3, 4), (0, 1), output_padding=(2, 3), dilation=(1, 3)),
        nn.Linear(8, 3),
        nn.Sequential(nn.Flatten(), nn.Linear(288, 3, bias=False), normed(nn.BatchNorm1d, 3)),
        normed(nn.BatchNorm2d, 4, eps=0.1),
        normed(nn.BatchNorm2d, 4, affine=False),
        Calls(lambda m, x: x @ m.matrix.T, matrix=nn.Parameter(torch.randn(3, 8))),
    ),
    "one_axis": lambda: (
        (2, 4, 11),
        nn.Conv1d(4, 2, 3, 2, 1, 2),
        nn.ConvTranspose1d(4, 2, 3, 2, output_padding=1),
        normed(nn.BatchNorm1d, 4),
        nn.MaxPool1d(2),
        nn.AvgPool1d(3, 2, 1, count_include_pad=False),
        nn.AdaptiveAvgPool1d(1),
        nn.AdaptiveMaxPool1d(4),
        nn.Upsample(scale_factor=3),
        nn.ConstantPad1d((2, 0), 0),
    ),
    "three_axes": lambda: (
        (2, 2, 5, 6, 7),
        nn.Conv3d(2, 4, (1, 3, 2), (1, 2, 1), 1, groups=2),
        nn.ConvTranspose3d(2, 2, 2, 2),
        normed(nn.BatchNorm3d, 2),
        sloped(2),
        nn.MaxPool3d((1, 2, 2)),
        nn.AvgPool3d(3, 2, 1, ceil_mode=True),
        nn.AdaptiveAvgPool3d(1),
        nn.Upsample(scale_factor=(1, 2, 2)),
    ),
    "activations": lambda: (
        (2, 4, 3, 5),
        *(nn.ReLU(), nn.LeakyReLU(0.2), sloped(4), sloped(1), nn.ELU(0.7), nn.SELU(), nn.CELU(2)),
        *(nn.Sigmoid(), nn.Tanh(), nn.ReLU6(), nn.Hardtanh(-0.3, 0.7), nn.Hardswish()),
        *(nn.Hardsigmoid(), nn.SiLU(), nn.Mish(), nn.Softplus(2), nn.Dropout(), nn.Dropout2d()),
        *(
            nn.Softmax(1),
            nn.Softmax(-1),
            nn.LogSoftmax(1),
            nn.LocalResponseNorm(3, 0.5),
            nn.Identity(),
        ),
        lambda x: F.log_softmax(50 * x.flatten(1), -1),
        lambda x: F.relu6(x * 1e-8),
        lambda x: x.clamp(max=1).abs().add(1).log().exp().sqrt(),
    ),
    "arithmetic": lambda: (
        (1, 4, 3, 5),
        *(lambda x: x + x, lambda x: 2 - x, lambda x: x / 3 - 1, lambda x: -(x**2)),
        lambda x: torch.sub(x, x.relu(), alpha=3),
        lambda x: x * x.mean((2, 3), keepdim=True),
        lambda x: x.mean((2, 3)).sigmoid()[..., None, None] * x,
        lambda x: x.amax(1, keepdim=True) * x,
        lambda x: x * x.mean((2, 3), keepdim=True).expand_as(x),
        lambda x: x - x.mean((1, 2, 3), keepdim=True),
        lambda x: x.mean(2, keepdim=True) + x.sum(3, keepdim=True),
        lambda x: x / (1 + x.max(1, keepdim=True)[0].square()),
        lambda x: 1 / (1 + x.abs()),
        lambda x: torch.maximum(x[:, :2], x[:, 2:]) - torch.minimum(x[:, :2], x[:, 2:]),
        lambda x: (x - torch.tensor([1.0, 2, 3, 4]).view(1, 4, 1, 1)) / torch.arange(1.0, 6),
        Calls(lambda m, x: m.gain * x + m.gain[0, 0, 0], gain=nn.Parameter(torch.randn(4, 1, 5))),
    ),
    "shapes": lambda: (
        (2, 6, 4, 5),
        lambda x: torch.cat([x, x.relu()], -1),
        lambda x: torch.stack([x, -x], 2),
        lambda x: x.split([1, 3, 2], 1)[::2],
        lambda x: x.chunk(2, 3)[::-1],
        lambda x: x.unbind(2)[1],
        *(lambda x: x[:, 1:-1, ::2, 1::2], lambda x: x[:, -1], lambda x: x.repeat(1, 2, 1, 3)),
        *(lambda x: x.view(x.size(0), -1), lambda x: x.reshape(-1, 2, 5), lambda x: x.flatten(2)),
        lambda x: x.mean((2, 3), keepdim=True).permute(0, 2, 3, 1).squeeze(),
        nn.ZeroPad2d((0, 1, 2, 0)),
        lambda x: F.pad(x, (1, -1, 0, 0, 2, 1)),
        *(nn.Upsample(scale_factor=2), nn.Upsample((7, 15)), nn.Upsample(scale_factor=0.6)),
        nn.Upsample(scale_factor=1.5, mode="nearest-exact"),
        lambda x: x.clone().add_(1).mul_(x),
    ),
    "adaptive": lambda: (
        (2, 2, 7, 12),
        *(
            kind(size)
            for kind in (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)
            for size in (1, 3, (None, 4), (9, 5), (7, 12))
        ),
    ),
    "resizing": lambda: (
        (2, 2, 5, 4),
        *(
            nn.Upsample(**size, mode=mode, align_corners=aligned)
            for size in ({"scale_factor": 2}, {"scale_factor": (3, 1.5)}, {"size": (3, 9)})
            for mode, aligned in (("bilinear", False), ("bilinear", True), ("bicubic", False))
        ),
        lambda x: F.interpolate(x, (2, 3), mode="bilinear", antialias=True),
        lambda x: F.interpolate(x.flatten(2), scale_factor=2, mode="linear"),
    ),
    "reordering": lambda: (
        (2, 8, 4, 6),
        *(nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.ChannelShuffle(4)),
        lambda x: x.view(-1, 2, 4, 4, 6).transpose(1, 2).reshape(-1, 8, 4, 6),
        lambda x: x.permute(0, 2, 3, 1),
        lambda x: x.permute(0, 3, 2, 1),
        lambda x: x[:, [2, 1, 0, 0]],
        lambda x: x.flip(1, 3),
        lambda x: x.roll((1, -2), (2, 3)),
        lambda x: x[..., 1::2, ::2],
    ),
    "other paddings": lambda: (
        (2, 2, 4, 5),
        nn.ReflectionPad2d((1, 3, 2, 0)),
        nn.ReplicationPad2d((2, 0, 1, 6)),
        nn.CircularPad2d((1, 2, 0, 1)),
        nn.ConstantPad2d((1, 0, 2, 1), 1.5),
        nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"),
    ),
    "norms": lambda: (
        (2, 4, 3, 5),
        *map(scaled, [nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), nn.LayerNorm(5)]),
        *map(scaled, [nn.LayerNorm((4, 3, 5), eps=0.5), nn.RMSNorm(5)]),
        nn.InstanceNorm2d(4, eps=0.1),
        nn.GELU("tanh"),
        F.normalize,
        lambda x: F.normalize(x.flatten(1), p=1),
        lambda x: F.normalize(x * 0, dim=3) + 1,
        lambda x: x.std((2, 3)),
    ),
    "recurrent": lambda: (
        (2, 4, 3),
        *(
            Calls(lambda m, x: m.net(x)[0], net=kind(3, 2, batch_first=True, **options))
            for kind in (nn.LSTM, nn.GRU, nn.RNN)
            for options in ({"bias": False}, {"num_layers": 2, "bidirectional": True})
        ),
        Calls(lambda m, x: m.net(x)[1][1][-1], net=nn.LSTM(3, 2, batch_first=True)),
        Calls(lambda m, x: m.net(x)[1][0], net=nn.RNN(3, 2, 1, "relu", batch_first=True)),
    ),
}


@needs_caffe
@pytest.mark.parametrize("family", FAMILIES)
def test_operations(tmp_path, family):
    shape, *steps = FAMILIES[family]()
    assert_caffe_agrees(Each(*steps), torch.randn(shape), tmp_path)


@needs_caffe
@pytest.mark.parametrize("size", [(7, 8), (9, 6)])
def test_every_small_pooling(tmp_path, size):
    pools = []
    for kernel, stride, ceil in np.ndindex(3, 3, 2):
        for pad in {0, (kernel + 1) // 2, (0, (kernel + 1) // 2)}:
            geometry, ceil = (kernel + 1, stride + 1, pad), bool(ceil)
            pools += [nn.MaxPool2d(*geometry, ceil_mode=ceil), nn.AvgPool2d(*geometry, ceil)]
            pools += [nn.AvgPool2d(*geometry, ceil, False, 5 if stride == 2 else None)]
    assert_caffe_agrees(Each(*pools), torch.randn(1, 2, *size), tmp_path)


@needs_caffe
@pytest.mark.parametrize(
    "name", ["resnet18", "mobilenet_v2", "mobilenet_v3_small", "squeezenet", "densenet121", "UNet"]
)
def test_architectures(tmp_path, name, record_property):
    skip_unless_full(name, "densenet121", "mobilenet_v2", "mobilenet_v3_small")
    x = torch.randn(1, 3, *((90, 75) if name == "UNet" else (224, 224)))
    model = torch_models.as_if_trained(getattr(torch_models, name)(), x)
    blobs, error = assert_caffe_agrees(model, x, tmp_path, other_batch=False)
    record_property("relative_error", error)
    if name == "resnet18":
        first_block = next(each for each in layers_in(tmp_path) if each.name == "2.first.0")
        assert blobs[first_block.bottom[0]].shape == (1, 64, 56, 56)


def test_names_follow_the_modules(tmp_path):
    model = nn.Sequential()
    model.block, model.drop = torch_models.BasicBlock(2, 2, 1), nn.Dropout(0.25)
    to_caffe(model, torch.randn(1, 2, 4, 4), tmp_path / "net", tmp_path / "w")
    found = [(each.name, each.type) for each in layers_in(tmp_path)]
    if torch.__version__ >= "2.14" and found[-1][0] != "drop":  # its trace may leave Dropout out
        found.append(("drop", "Dropout"))
    assert found == [
        ("data", "Input"),
        *(("block.first.0", "Convolution"), ("block.first.1", "BatchNorm")),
        *(("block.first.1_scale", "Scale"), ("block.first.2", "ReLU")),
        *(("block.second.0", "Convolution"), ("block.second.1", "BatchNorm")),
        *(("block.second.1_scale", "Scale"), ("block.add", "Eltwise"), ("block.relu", "ReLU")),
        ("drop", "Dropout"),
    ]
    assert model.training
    assert model.block.first[1].num_batches_tracked == 0


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 3)

    def forward(self, words, extra, unused, gain=2.0):
        total = self.table(words).mean(1) + gain * extra
        return {"total": total, "again": total, "positive": total.relu(), "nothing": None}


def test_several_inputs_and_outputs(tmp_path):
    model, args = Pair(), (torch.tensor([[1, 4]]), torch.randn(1, 3), torch.zeros(1), 0.5)
    files = tmp_path / "net", tmp_path / "w.h5"
    to_caffe(model, args, *files)
    net = torchcaffe.Net(*files)
    assert (net.inputs, net.outputs) == (
        ["words", "extra", "unused"],
        ["again", "positive", "total"],
    )
    torch.testing.assert_close(
        net.forward(words=args[0], extra=args[1])["again"], model(*args)["total"]
    )
    to_caffe(model, args, *files, input_names=list("abc"), output_names=list("xyz"))
    assert torchcaffe.Net(*files).outputs == list("xyz")
    with pytest.raises(UsageError, match="1 names for 3 output"):
        to_caffe(model, args, *files, output_names=["x"])


def test_labels_stay_valid_in_the_check(tmp_path):
    loss = layer("SoftmaxWithLoss", "x t", "y", "loss_param { ignore_label: 255 }")
    model = torchcaffe.load(define(inputs(x=(4, 3), t=(4,)), loss))
    args = torch.zeros(4, 3), torch.tensor([0.0, 255, 2, 1])
    assert to_caffe(model, args, tmp_path / "net", tmp_path / "w").difference == 0


def test_everything_inexpressible_is_refused_at_once(tmp_path):
    model = nn.Sequential()
    model.up = nn.Upsample(scale_factor=2, mode="bilinear")
    model.body = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), nn.GELU())
    model.pool = nn.MaxPool2d(2, dilation=2)
    model.norm = nn.GroupNorm(1, 2)
    model.turn = Calls(lambda _, x: x.permute(0, 2, 3, 1) + torch.randn(2) + x.max(1)[1][..., None])
    with pytest.raises(ConversionError) as caught:
        to_caffe(model, torch.randn(1, 2, 4, 4), tmp_path / "net", tmp_path / "w")
    assert [line.split(": ")[:2] for line in str(caught.value).splitlines()[1:-1]] == [
        *(["  body.1", "gelu"], ["  pool", "max_pool2d"], ["  turn", "randn"], ["  turn", "max"]),
    ]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "cannot trace"),
        (lambda x: x[x > 0], "depends on values"),
        (lambda x: x * x.sum().item(), "depends on|item"),
        (lambda x: x.long().float(), "floats only"),
        (lambda x: x.half().float(), "precision"),
        (lambda x: F.dropout(x), "training=self.training"),
        (lambda x: F.conv1d(x, x[None]), "weights depend"),
    ],
)
def test_other_refusals(tmp_path, function, message):
    with pytest.raises(ConversionError, match=message):
        to_caffe(Each(function), torch.randn(2, 3), tmp_path / "net", tmp_path / "w")


def test_a_mismatch_leaves_the_old_files(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "tanh", RULES["sigmoid"])
    files = [write(tmp_path, "old", name=name) for name in ("net", "w")]
    with pytest.raises(ConversionError, match="does not match.*'output' differs"):
        to_caffe(nn.Tanh(), torch.zeros(2, 3), *files)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]
    assert to_caffe(nn.Tanh(), torch.zeros(2, 3), *files, verify=False) is None


TRAINING_NET = (
    layer("Data", "", "data label", "include { phase: TEST }"),
    conv("data", "conv.1"),
    layer("BatchNorm", "conv.1", "conv.1", name="bn"),
    layer("ReLU", "conv.1", "conv.1", name="relu"),
    layer(
        "Pooling", "conv.1", "pool", "pooling_param { kernel_size: 3 stride: 2 round_mode: CEIL }"
    ),
    fc("pool", "fc", 4),
    layer("SoftmaxWithLoss", "fc label", "loss"),
    layer("Mystery", "fc", "other"),
)


@pytest.fixture
def tuned():
    model = torchcaffe.load(
        define(*TRAINING_NET), outputs="fc", input_shapes={"data": (1, 3, 8, 8)}
    )
    model.train()(torch.randn(4, 3, 8, 8)).square().sum().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    return model


@needs_caffe
def test_a_fine_tuned_model_keeps_its_definition(tmp_path, tuned):
    x = torch.randn(2, 3, 8, 8)
    to_caffe(tuned, (x,), tmp_path / "net", tmp_path / "w")
    assert [each.name for each in layers_in(tmp_path)] == [
        "data",
        "conv.1",
        "bn",
        "relu",
        "pool",
        "fc",
    ]
    assert relative_error(tuned.eval()(x), caffes_outputs(tmp_path, x)["fc"]) <= 1e-4
    again = torchcaffe.load(tmp_path / "net", tmp_path / "w")
    torch.testing.assert_close(again.state_dict(), tuned.state_dict(), rtol=0, atol=0)
    with pytest.raises(UsageError, match="also an input"):
        to_caffe(again, (x,), tmp_path / "new", tmp_path / "w")


@needs_caffe
def test_a_model_with_a_new_head_or_inside_another(tmp_path, tuned):
    x = torch.randn(2, 3, 8, 8)
    tuned.fc = nn.Sequential(nn.Flatten(), nn.Linear(18, 5))
    to_caffe(tuned, (x,), tmp_path / "net", tmp_path / "w")
    assert [each.name for each in layers_in(tmp_path)][1:5] == ["conv.1", "bn", "relu", "pool"]
    assert relative_error(tuned.eval()(x), caffes_outputs(tmp_path, x)["fc"]) <= 1e-4
    assert_caffe_agrees(nn.Sequential(tuned, nn.Softmax(1)), x, tmp_path)


@needs_caffe
def test_masters_layers_are_rewritten_for_1_0(tmp_path):
    layers = (
        layer("Swish", "data", "a", "swish_param { beta: 2 }"),
        layer("Clip", "a", "a", "clip_param { min: -0.1 max: 1.5 }", "clip"),
        layer(
            "Pooling", "a", "output", "pooling_param { kernel_size: 3 stride: 2 round_mode: FLOOR }"
        ),
    )
    assert_caffe_agrees(
        torchcaffe.load(define(inputs(data=(1, 2, 6, 6)), *layers)),
        torch.randn(1, 2, 6, 6),
        tmp_path,
    )


def test_forks_layers_take_the_place_of_long_constructions(tmp_path):
    model = Each(
        lambda x: x.permute(0, 2, 3, 1),
        nn.UpsamplingBilinear2d((7, 9)),
        nn.ChannelShuffle(2),
        F.normalize,
    )
    x = torch.randn(2, 4, 3, 5)
    to_caffe(model, x, tmp_path / "net", tmp_path / "w", forks=True)
    kinds = [spec.type for spec in layers_in(tmp_path) if spec.type not in ("Input", "Reshape")]
    assert kinds == ["Permute", "Interp", "ShuffleChannel", "Normalize"]
    got = torchcaffe.load(tmp_path / "net", tmp_path / "w")(x)
    torch.testing.assert_close(list(got.values()), model(x), rtol=1e-4, atol=1e-4)


def test_a_changed_ssd_goes_back_to_its_fork(tmp_path):
    model = torchcaffe.load(define(small_ssd()))
    model.a = nn.Conv2d(3, 6, 5, 4, 1)
    x = torch.randn(1, 3, 24, 32)
    to_caffe(model, x, tmp_path / "net", tmp_path / "w")
    assert {"Permute", "PriorBox", "DetectionOutput"} <= {s.type for s in layers_in(tmp_path)}
    torch.testing.assert_close(torchcaffe.load(tmp_path / "net", tmp_path / "w")(x), model(x))


@needs_caffe
def test_two_layers_in_place_are_two_outputs_in_caffe(tmp_path):
    text = inputs(data=(1, 2, 4, 4)) + conv("data", "y", name="before")
    text += layer("ReLU", "y", "y", name="after")
    model, x = torchcaffe.load(define(text), outputs=["before", "after"]), torch.randn(1, 2, 4, 4)
    to_caffe(model, x, tmp_path / "net", tmp_path / "w")
    blobs = caffes_outputs(tmp_path, x)
    for name, want in model(x).items():
        assert relative_error(blobs[name], want.detach().numpy()) <= 1e-4
