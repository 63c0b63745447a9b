"""The forks' layers against plain loops and OpenCV 4, through every way in."""

import pickle

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import converters
from torchcaffe.formats import write_weights
from torchcaffe.graph import resolve
from torchcaffe.graph.dialects import settle
from torchcaffe.layers.registry import layer_variants

from ...support.fork_cases import CASES, GRADIENTS
from ...support.nets import define, write
from ...support.opencv_judge import run_in_opencv4
from ...support.recording import as_dict, assert_close, in_channels_last
from ...support.reference import FULL, needs_opencv4
from ...test_cases import DeviceLog
from ..test_gradients import check

every_case = pytest.mark.parametrize("name", CASES)
cases_with_blobs = pytest.mark.parametrize("name", [n for n, case in CASES.items() if case.blobs])
traced_cases = pytest.mark.parametrize("name", CASES if FULL else ["nvidia_train", "roi_pooling"])


def tensors(case, **options):
    return {
        name: torch.tensor(values, requires_grad=index not in case.discrete, **options)
        for index, (name, values) in enumerate(case.inputs.items())
    }


def gradients(case, model, wrap=lambda model: model, **options):
    """The tops, the random diffs given to them, and the gradients of bottoms and parameters."""
    torch.manual_seed(0)
    given = tensors(case, dtype=torch.float32, **options)
    tops = as_dict(model, wrap(model)(**given))
    diffs = {name: torch.randn_like(top) for name, top in tops.items() if top.requires_grad}
    torch.autograd.backward([tops[name] for name in diffs], list(diffs.values()))
    leaves = given | dict(model.y.named_parameters())
    return tops, diffs, {name: leaf.grad for name, leaf in leaves.items() if leaf.requires_grad}


@every_case
def test_both_drivers_give_the_loops_result(name, device):
    case = CASES[name]
    net, model = (case.build(kind, device=device) for kind in (torchcaffe.Net, torchcaffe.load))
    twin = pickle.loads(pickle.dumps(model))  # as a forward may change a layer's blobs
    given = tensors(case, dtype=torch.float32, device=device)
    with torch.no_grad():
        results = [net.forward(case.inputs), as_dict(model, model(**given))]
    results.append(as_dict(twin, twin(**given)))
    for top, want in case.expected().items():
        for result in results:
            assert_close(result[top], want, top)


@needs_opencv4
def test_opencv_agrees(tmp_path):
    cases, jobs = {name: case for name, case in CASES.items() if case.opencv}, []
    for name, case in cases.items():
        weights = tmp_path / f"{name}.caffemodel" if case.blobs else None
        if weights:
            write_weights(weights, case.weights)
        jobs.append((write(tmp_path, case.text, name=name), weights, case.inputs, ["y"]))
    for name, (want,) in zip(cases, run_in_opencv4(tmp_path, jobs), strict=True):
        assert_close(cases[name].build(torchcaffe.Net).forward(cases[name].inputs)["y"], want, name)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.true_gradient])
@pytest.mark.slow
def test_backward_is_the_derivative(name, device):
    case = CASES[name]
    model = case.build(torchcaffe.load, dtype=torch.float64, device=device)
    given = tensors(case, device=device)
    if name == "segnet_bn_tops":  # the fork passes no gradient through its statistics
        model = case.build(torchcaffe.load, dtype=torch.float64, device=device, outputs="y")
    check(model, given, [key for key, values in given.items() if values.requires_grad], not FULL)


@pytest.mark.parametrize("name", GRADIENTS)
def test_backward_is_the_forks_own(name, device):
    case = CASES[name]
    _, diffs, got = gradients(case, case.build(torchcaffe.load, device=device), device=device)
    want = GRADIENTS[name](diffs["y"].numpy(force=True), *case.bottoms, *case.blobs)
    for (key, grad), expected in zip(got.items(), [x for x in want if x is not None], strict=True):
        assert_close(grad, expected, key)


@every_case
def test_the_layout_makes_no_difference(name):
    case = CASES[name]
    want, diffs, want_gradients = gradients(case, case.build(torchcaffe.load))
    model, given = case.build(torchcaffe.load), tensors(case, dtype=torch.float32)
    torch.manual_seed(0)
    got = as_dict(model, in_channels_last(model)(*(given[n] for n in model.input_names)))
    torch.autograd.backward([got[top] for top in diffs], list(diffs.values()))
    leaves = given | dict(model.y.named_parameters())
    torch.testing.assert_close(got, want)
    torch.testing.assert_close({key: leaves[key].grad for key in want_gradients}, want_gradients)


@every_case
def test_net_backward_is_the_modules(name, device):
    case = CASES[name]
    model = case.build(torchcaffe.load, device=device)
    _, diffs, want = gradients(case, model, device=device)
    net = case.build(torchcaffe.Net, device=device)
    net.forward(case.inputs)
    got = net.backward(diffs)
    params = zip(model.y.site.params, net.params.get("y", ()), strict=True)
    got |= {param.name: blob.diff for param, blob in params}
    assert want or set(case.discrete) >= set(range(len(case.bottoms)))
    for key, grad in want.items():
        assert_close(got[key], grad.numpy(force=True), key)


@every_case
def test_no_layer_leaves_its_device(name):
    case = CASES[name]
    net, model = (case.build(kind, device="meta") for kind in (torchcaffe.Net, torchcaffe.load))
    given = {
        key: torch.empty(values.shape, device="meta", requires_grad=True)
        for key, values in case.inputs.items()
    }
    with DeviceLog() as log:
        net.forward()
        net.backward()
        if (y := as_dict(model, model(**given))["y"]).requires_grad:
            y.sum().backward()
    assert log.devices == {"meta"}


@cases_with_blobs
def test_saved_weights_load_with_the_same_prototxt(name, tmp_path):
    case = CASES[name]
    for file in ("w.caffemodel", "w.h5"):
        case.build(torchcaffe.Net).save(tmp_path / file)
        options = {"phase": case.phase, "fork_options": case.fork_options, "strict": True}
        net = torchcaffe.Net(define(case.text), tmp_path / file, **options)
        assert net.layers[-1].type == case.kind
        assert_close(net.forward(case.inputs)["y"], case.expected()["y"])


@traced_cases
@pytest.mark.slow
def test_compiles_as_one_graph(name):
    torch.compiler.reset()
    case = CASES[name]
    tops, _, got = gradients(
        case,
        case.build(torchcaffe.load),
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    )
    assert_close(tops["y"], case.expected()["y"])
    for key, grad in gradients(case, case.build(torchcaffe.load))[2].items():
        assert_close(got[key], grad.numpy(), key)


@pytest.mark.filterwarnings("ignore:.*no other batch size")
@pytest.mark.parametrize(
    "name", [n for n in CASES if CASES[n].phase == "test"] if FULL else ["unpool"]
)
@pytest.mark.slow
def test_onnx_runtime_gives_the_loops_result(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    case, file = CASES[name], tmp_path / "net.onnx"
    model = case.build(torchcaffe.load)
    converters.to_onnx(model, file, verify=False)  # its random inputs are no regions or masks
    given = {key: np.float32(values) for key, values in case.inputs.items()}
    results = runtime.InferenceSession(str(file)).run(None, given)
    for top, result in zip(model.output_names, results, strict=True):
        assert_close(result, case.expected()[top], top)


@cases_with_blobs
def test_parameters_follow_from_stored_ones_without_input_shapes(name):
    case = CASES[name]
    wired = case.text[case.text.rindex("layer { name") :]
    bare = "".join(f'input: "{key}"\n' for key in case.inputs) + wired
    definition, _ = settle(define(bare), case.weights, case.fork_options)
    shapes = {0: dict(enumerate(blob.shape for blob in case.blobs))}
    guessed = resolve(definition, stored_shapes=shapes).nodes[-1].param_specs
    assert [spec.shape for spec in guessed] == [
        blob.shape for blob in case.build(torchcaffe.Net).params["y"]
    ]


def test_every_fork_layer_has_a_case():
    used = {
        type(resolve(settle(define(case.text), case.weights, case.fork_options)[0]).nodes[-1].layer)
        for case in CASES.values()
    }
    kinds = [*torchcaffe.layer_types().values(), *layer_variants()]
    ours = [kind for kind in kinds if kind.comes_from == "fork" and ".ssd." not in kind.__module__]
    ours = [kind for kind in ours if kind.top_count != (0, 0)]  # writers have no top to check
    assert [k for k in ours if k not in used and not k.shapes_depend_on_values] == []


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("bn", "weight bias running_mean running_var"),
        ("bn_inverse_std", "weight bias running_mean running_inverse_std"),
        ("segnet_bn_inference", "weight bias"),
        ("nvidia_old_order", "weight bias mean_sum variance_sum weight_sum"),
        ("intel_without_bias", "weight mean_sum variance_sum weight_sum"),
        ("center_loss", "centers"),
        ("convolution_depthwise", "weight bias"),
    ],
)
def test_state_dict_keys(name, keys):
    assert list(CASES[name].build(torchcaffe.load).state_dict()) == [f"y.{k}" for k in keys.split()]
