import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from torchcaffe import Net, UsageError, load
from torchcaffe.module.keys import RESERVED

from ..support.nets import conv, define, fc, inputs, layer
from ..support.recording import exported_module
from ..support.reference import full_only, skip_unless_full

CNN = define(
    inputs(data=(2, 3, 8, 8)),
    conv("data", "conv1", "num_output: 4 kernel_size: 3 pad: 1"),
    layer("BatchNorm", "conv1", "conv1", name="conv1/bn"),
    layer("Scale", "conv1", "conv1", "scale_param { bias_term: true }", "conv1/scale"),
    layer("ReLU", "conv1", "conv1", name="relu1"),
    layer("Dropout", "conv1", "conv1", name="drop"),
    layer("Pooling", "conv1", "pool", "pooling_param { kernel_size: 3 stride: 2 }"),
    layer("LRN", "pool", "norm"),
    layer("Pooling", "norm", "mean", "pooling_param { pool: AVE global_pooling: true }"),
    fc("mean", "fc", 3),
    layer("Softmax", "fc", "prob"),
)


@pytest.fixture
def model():
    """With statistics from a few batches."""
    model = load(CNN).train()
    model(torch.randn(4, 3, 8, 8))
    return model.eval()


def test_prints_its_layers_under_their_names():
    assert str(load(CNN, outputs="pool")).splitlines() == [
        "CaffeModule(",
        "  # These are Caffe's layers; torchcaffe.to_torch(model) gives the net in torch.nn's own "
        "types",
        "  inputs={'data': (2, 3, 8, 8)}, outputs=['pool']",
        "  (conv1): Convolution(channels=3, num_output=4, kernel=(3, 3), stride=(1, 1), "
        "pad=(1, 1))",
        "  (conv1/bn): BatchNorm(channels=4, eps=1e-05)",
        "  (conv1/scale): Scale(axis=1, num_axes=1, bias_term=True)",
        "  (relu1): ReLU()",
        "  (drop): Dropout(dropout_ratio=0.5)",
        "  (pool): Pooling(pool=MAX, kernel=(3, 3), stride=(2, 2), pad=(0, 0))",
        ")",
    ]


def test_state_dict_keys(model):
    assert list(model.state_dict()) == [
        *("conv1.weight", "conv1.bias"),
        *("conv1/bn.mean_sum", "conv1/bn.variance_sum", "conv1/bn.weight_sum"),
        *("conv1/scale.weight", "conv1/scale.bias", "fc.weight", "fc.bias"),
    ]
    assert len(list(model.parameters())) == 6


@pytest.mark.slow
def test_awkward_names_have_fixed_keys():
    names = ["a.b", "a_b", "f", "f", "f_2", "train", "_modules", "", "0", 'x\\") é']
    layers = [layer("ReLU", "x", "x", name="f"), *(layer("Bias", "x", "x", name=n) for n in names)]
    model = load(define(inputs(x=(1, 1)), *layers))
    assert [name for name, _ in model.named_children()] == [
        *(
            "f_4",
            "a_b_2",
            "a_b",
            "f",
            "f_3",
            "f_2",
            "train_",
            "layer_modules",
            "layer",
            "0",
            "x___é",
        ),
    ]
    x = torch.ones(1, 1)
    assert torch.export.export(model, (x,)).module()(x) == 1


def test_no_attribute_can_clash_with_a_layer():
    empty = load(define(inputs(x=(1,))))
    assert {name for name in dir(empty) if not name.startswith("_")} <= RESERVED


def test_inputs_by_position_or_name():
    subtract = layer("Eltwise", "b self", "y", "eltwise_param { coeff: 1 coeff: -1 }")
    model = load(define(inputs(b=(1,), self=(1,)), subtract))
    one, three = torch.ones(1), np.array([3])
    assert (
        model(three, one) == model.forward(three, self=one) == model.forward(self=one, b=three) == 2
    )
    with pytest.raises(UsageError, match="inputs are 'b', 'self'"):
        model(one, c=one)


def test_inputs_of_the_wrong_kind(model):
    with pytest.raises(UsageError, match="'data' is torch.float64"):
        model(torch.zeros(1, 3, 8, 8).double())
    with pytest.raises(UsageError, match="'data' is torch.bfloat16"):
        model(torch.zeros(1, 3, 8, 8).bfloat16())
    with pytest.raises(UsageError, match="'data' is on meta"):
        model(torch.zeros(1, 3, 8, 8, device="meta"))
    assert model(torch.zeros(1, 3, 8, 8, dtype=torch.uint8)).dtype == torch.float32


def test_size_and_batch_are_free(model):
    x = torch.randn(5, 3, 13, 6)
    torch.testing.assert_close(model(x)[3:4], model(x[3:4]))


def test_outputs_drop_what_they_do_not_need():
    data = layer("Data", "", "x label", 'data_param { source: "nowhere" }')
    rest = (
        layer("Mystery", "a", "m", "mystery_param {}"),
        layer("SoftmaxWithLoss", "m label", "loss"),
    )
    definition = define(data, fc("x", "a"), layer("ReLU", "a", "a", name="relu"), *rest)
    model = load(definition, outputs=["a", "x"], input_shapes={"x": (1, 3)})
    assert (model.input_names, [n for n, _ in model.named_children()]) == (["x"], ["a", "relu"])
    results = model(torch.randn(9, 3))
    assert list(results) == ["a", "x"]
    assert results["a"].min() == 0


@pytest.mark.parametrize("name", ["w", "w.h5"])
def test_shared_values_survive_the_dropping_of_their_owner(tmp_path, name):
    shared = 'param { name: "w" } param { name: "b" }'
    definition = define(inputs(x=(1, 2)), fc("x", "a", 2, shared), fc("x", "b", 2, shared))
    net = Net(definition)
    net.save(tmp_path / name)
    model = load(definition, tmp_path / name, outputs="b")
    assert torch.equal(model.b.weight, net.params["a"][0].data)


def test_train_and_eval(model):
    x = torch.randn(4, 3, 8, 8)
    assert (load(CNN).training, load(CNN, phase="train").training) == (False, True)
    weight_sum = model.get_buffer("conv1/bn.weight_sum")
    assert torch.equal(model(x), model(x))
    assert weight_sum == 1
    model.train()
    assert not torch.equal(model(x), model(x))
    assert weight_sum.item() == pytest.approx(1 + 0.999 + 0.999**2)


def test_a_training_definition_trains_with_torch_optim(device):
    definition = define(
        layer("Data", "", "x label", "include { phase: TRAIN }"),
        fc("x", "frozen", 8, "param { lr_mult: 0 }"),
        fc("frozen", "score"),
        layer("SoftmaxWithLoss", "score label", "", "loss_weight: 2", name="loss"),
    )
    model = load(
        definition, phase="train", input_shapes={"x": (1, 2), "label": (1,)}, device=device
    )
    assert (model.frozen.weight.requires_grad, model.frozen.bias.requires_grad) == (False, True)
    assert model.loss_weights == {"loss": 2}
    x = torch.randn(64, 2, device=device)
    labels, optimizer = (x[:, 0] > 0).long(), torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        loss = model(x, labels)
        loss *= 2  # in place
        loss.backward()
        optimizer.step()
    assert model(x, labels) < 0.1


def test_hooks_see_and_replace_tops(model):
    seen = []
    model.relu1.register_forward_hook(lambda _, bottoms, top: seen.append(top))
    model.pool.register_full_backward_hook(lambda _, __, grads: seen.append(grads[0]))
    model(torch.randn(2, 3, 8, 8))[:, 0].sum().backward()
    assert [tensor.shape for tensor in seen] == [(2, 4, 8, 8), (2, 4, 4, 4)]
    model(torch.randn(2, 3, 8, 8))
    seen[-1].sum().backward()  # from the hook's tensor, past no output
    model.fc.register_forward_hook(lambda _, __, top: top * 0)
    torch.testing.assert_close(model(torch.randn(1, 3, 8, 8)), torch.full((1, 3), 1 / 3))


def test_a_layer_can_be_replaced(model):
    model.fc = nn.Sequential(nn.Flatten(), nn.Linear(4, 7))
    model.relu1 = nn.ReLU(inplace=True)
    trunk, x = load(CNN, outputs="mean"), torch.randn(2, 3, 8, 8)
    trunk.load_state_dict(model.state_dict(), strict=False)
    got, want = model(x), model.fc(trunk(x)).softmax(1)
    (got[:, 0].sum() + want[:, 0].sum()).backward()
    torch.testing.assert_close((got, model.conv1.weight.grad), (want, trunk.conv1.weight.grad))


def test_a_gradient_reaches_only_what_its_output_needs():
    model = load(CNN, outputs=["pool", "prob"], phase="train")
    model(torch.randn(2, 3, 8, 8))["pool"].sum().backward()
    assert model.conv1.weight.grad is not None
    assert model.fc.weight.grad is None


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    fresh = load(CNN)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


@pytest.mark.parametrize(
    "twin", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_copies(model, twin):
    x, other = torch.randn(2, 3, 8, 8), twin(model)
    want = model(x)
    nn.init.zeros_(model.fc.weight)
    assert torch.equal(other(x), want)


@pytest.mark.parametrize("move", [nn.Module.double, lambda m: m.to("meta"), copy.deepcopy])
def test_shared_tensors_stay_shared(move):
    statistics = "".join(f'param {{ name: "{name}" }}' for name in "mvw")
    layers = [fc("x", top, 2, 'param { name: "fc" }') for top in "ab"]
    layers += [layer("BatchNorm", top, top, statistics, f"norm_{top}") for top in "ab"]
    model = move(load(define(inputs(x=(2, 2)), *layers)))
    assert model.a.weight is model.b.weight
    assert model.norm_a.mean_sum is model.norm_b.mean_sum


def test_to(model, device):
    x = torch.randn(2, 3, 8, 8)
    want = model(x)
    moved = model.to(device, torch.float64, memory_format=torch.channels_last)
    torch.testing.assert_close(moved(x.to(device, torch.float64)).float().cpu(), want)


@pytest.mark.slow
def test_compiles_with_inductor(model, device):
    skip_unless_full(device, "cpu")
    model, x = model.to(device), torch.randn(2, 3, 8, 8, device=device)
    results = []
    for runner in (model, torch.compile(model, fullgraph=True)):
        result = runner(x)
        results.append((result, torch.autograd.grad(result[:, 0].sum(), model.conv1.weight)))
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.slow
def test_traces(model):
    x = torch.randn(3, 3, 9, 12)
    torch.testing.assert_close(torch.jit.trace(model, torch.randn(2, 3, 8, 8))(x), model(x))


@pytest.mark.slow
@full_only
def test_many_models_compile_in_one_process():
    for size in range(1, 11):  # past the limit on recompiling one function
        model = load(define(inputs(x=(1, 2)), fc(outputs=size), layer("TanH", "y", f"t{size}")))
        assert torch.compile(model, fullgraph=True, backend="eager")(torch.ones(1, 2)).shape == (
            1,
            size,
        )


@pytest.mark.slow
def test_compiles_for_changing_sizes(model):
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for sizes in [(2, 3, 8, 8), (3, 3, 9, 12), (5, 3, 10, 11)]:
        x = torch.randn(sizes)
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_exports_with_free_sizes(model, strict):
    free = {
        0: torch.export.Dim("batch", max=99),
        2: torch.export.Dim.DYNAMIC,
        3: torch.export.Dim.DYNAMIC,
    }
    example = (torch.randn(2, 3, 9, 9),)
    program = torch.export.export(model, example, dynamic_shapes=(free,), strict=strict)
    x = torch.randn(5, 3, 12, 10)
    torch.testing.assert_close(exported_module(program)(x), model(x))
