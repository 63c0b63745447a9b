"""What torchcaffe.dnn does beyond OpenCV 4, what it refuses, and `install`."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import h5py
import numpy as np
import pytest
import torch

from torchcaffe import (
    CaffeWarning,
    DefinitionError,
    FormatError,
    ShapeError,
    UnsupportedError,
    UsageError,
    WeightsError,
    dnn,
    formats,
)
from torchcaffe.dnn import custom_layers, opencv
from torchcaffe.dnn.custom_params import layer_params

from ..support import opencv_scripts, ssd_loops
from ..support.fork_case import stored
from ..support.nets import conv, define, fc, inputs, layer, write
from ..support.ssd_nets import detection_net, in_ssd_order, random_detection, write_random_weights

cv2 = pytest.importorskip("cv2")

X = np.arange(6, dtype=np.float32).reshape(2, 3)
PYTHON = layer("Python", settings='python_param { module: "os" layer: "system" }')


def read(*parts, **options):
    return dnn.readNetFromCaffe("".join(parts).encode(), **options)


def run(net, x=X, *names):
    net.setInput(x)
    return net.forward(*names)


@pytest.fixture
def files(tmp_path):
    prototxt = write(tmp_path, inputs(x=(2, 3)), fc(), layer("ReLU", "y", "z"))
    return str(prototxt), str(write_random_weights(prototxt, tmp_path / "net.caffemodel"))


@pytest.fixture(autouse=True)
def restore_opencv():
    before = [(vars(module), dict(vars(module))) for module in (cv2, cv2.dnn)]
    yield
    for members, old in before:
        for name in set(members) - set(old):
            del members[name]
        members.update(old)
    opencv.displaced.clear()
    custom_layers._classes.clear()


def test_blobs_are_copies_and_may_be_assigned_between_runs(files, device):
    net = dnn.readNetFromCaffe(*files)
    net.setPreferableBackend(dnn.DNN_BACKEND_CUDA if device == "cuda" else dnn.DNN_BACKEND_OPENCV)
    net.setPreferableTarget(dnn.DNN_TARGET_CUDA if device == "cuda" else dnn.DNN_TARGET_OPENCL)
    weight, bias = net.getLayer("y").blobs
    net.getLayer("y").blobs[0][...] = 0
    np.testing.assert_allclose(run(net, X, "y"), X @ weight.T + bias, atol=1e-5)
    net.setParam(1, 1, np.array([5, 7]))
    np.testing.assert_allclose(run(net, X, "y"), X @ weight.T + [5, 7], atol=1e-5)
    net.getLayer(1).blobs = [np.ones((1, 1, 2, 3), np.int64)]
    assert run(net).tolist() == [[3, 3], [12, 12]]


@pytest.mark.parametrize("shapes", [[(3, 2)], [(2, 4)], [(2, 3), (2,), (2,)]])
def test_blobs_that_do_not_fit_are_refused(files, shapes):
    net = dnn.readNetFromCaffe(*files)
    net.getLayer(1).blobs = [np.ones(shape) for shape in shapes]
    with pytest.raises(WeightsError, match="layer 'y'"):
        run(net)


def test_results_share_no_memory_with_the_net():
    net = read(inputs(x=(2, 3)), layer("Flatten"))
    run(net)[...] = 0
    assert (net.forward() == X).all()


def test_a_convolution_answers_to_its_own_name_too():
    net = read(inputs(x=(1, 1, 1, 1)), conv(settings="num_output: 1 kernel_size: 1", name="conv"))
    net.getLayer(net.getLayerId("conv")).blobs = [np.full(1, 3)]
    assert net.getLayerNames() == ("y",)
    assert run(net, np.ones((1, 1, 1, 1)), "conv").item() == 3


def test_hdf5_weights_with_shared_parameters(tmp_path):
    shared = 'param { name: "w" } param { name: "b" }'
    parts = inputs(x=(2, 3)), fc("x", "a/1", settings=shared), fc("x", "b", settings=shared)
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file["data/a/1/0"], file["data/a/1/1"] = np.ones((2, 3), "f"), np.ones(2, "f")
        file.create_group("data/b")
    net = dnn.readNetFromCaffe(write(tmp_path, *parts), tmp_path / "w.h5")
    assert run(net).tolist() == [[4, 4], [13, 13]]


def test_missing_and_foreign_weights(files, tmp_path):
    with pytest.raises(WeightsError, match="no weights were given for 'y'"):
        run(dnn.readNetFromCaffe(files[0], ""))
    with pytest.raises(WeightsError, match="cover none"):
        dnn.readNetFromCaffe(write(tmp_path, inputs(x=(2, 3)), fc(top="other")), files[1])


def test_a_layer_that_the_weights_leave_out_runs_once_it_is_assigned(files, tmp_path):
    head = fc("y", "scores", name="head")
    net = dnn.readNetFromCaffe(write(tmp_path, inputs(x=(2, 3)), fc(), head), files[1])
    before = run(net, X, "y")
    with pytest.raises(WeightsError, match=r"no weights for 'head'.*getLayer.*fine-tune") as caught:
        net.forward()
    assert isinstance(caught.value, cv2.error)
    net.getLayer("head").blobs = [np.eye(2) * 2]
    np.testing.assert_allclose(net.forward(), before * 2)


def test_a_frozen_layer_needs_no_weights_unless_its_own_go_unused(tmp_path):
    frozen = "param { lr_mult: 0 } scale_param { filler { value: 3 } }"
    prototxt = write(tmp_path, inputs(x=(2, 3)), layer("Scale", settings=frozen))
    assert (run(dnn.readNetFromCaffe(prototxt)) == 3 * X).all()

    write(tmp_path, inputs(x=(2, 3)), layer("Scale", "x", "a"), layer("Scale", "a", "y", frozen))
    formats.write_weights(tmp_path / "w", stored(a=[np.ones(3)], typo=[np.ones(3)]))
    with pytest.raises(WeightsError, match=r"for 'y' \(its 'typo' went unused"):
        run(dnn.readNetFromCaffe(prototxt, tmp_path / "w"))


def test_one_blob_is_not_enough_for_a_scale_with_a_bias():
    net = read(inputs(x=(2, 3)), layer("Scale", settings="scale_param { bias_term: true }"))
    net.getLayer("y").blobs = [np.ones(3)]  # which OpenCV would add, and not multiply by
    with pytest.raises(WeightsError, match="2 blob"):
        run(net)


def test_a_dropped_net_is_freed_without_the_cycle_collector(files):
    def parts():
        net = dnn.readNetFromCaffe(*files)
        net.setParam(1, 1, np.ones(2))
        run(net)
        net.getFLOPS(X.shape)
        (module,) = net._runner._modules.values()
        arrays = [blob.data for blob in net._layers[1].stored.values()]
        return list(map(weakref.ref, (*arrays, module, *module.parameters(), *module.buffers())))

    gc.disable()
    try:
        assert [part() for part in parts() if part() is not None] == []
    finally:
        gc.enable()


def test_the_hosts_autocast_changes_nothing(files):
    net = dnn.readNetFromCaffe(*files)
    weight, bias = net.getLayer("y").blobs
    with torch.autocast("cpu", torch.bfloat16):
        got = run(net, X / 7, "y")
    np.testing.assert_allclose(got, X / 7 @ weight.T + bias, atol=1e-6)


def test_a_sum_broadcasts_after_a_run_that_did_not():
    net = read(inputs(x=(1, 2, 2, 2), g=(1, 2, 2, 2)), layer("Eltwise", "x g"))
    x, g = np.arange(8.0).reshape(1, 2, 2, 2), np.array([10.0, 20]).reshape(1, 2, 1, 1)
    for other in (x, g, x):
        net.setInput(other, "g")
        assert (run(net, x) == x + other).all()


def test_dump_has_every_layer_and_connection(tmp_path):
    net = read(inputs(x=(2, 3)), layer("ReLU", name='a\\"b'), layer("Eltwise", "x y", "z"))
    net.dumpToFile(tmp_path / "net.dot")
    lines = [line.strip() for line in (tmp_path / "net.dot").read_text().splitlines()]
    assert [line for line in lines if "->" in line] == ["0 -> 1", "0 -> 2", "1 -> 2"]
    assert r'1 [label="a\"b\nReLU" shape=box]' in lines


def test_errors_name_the_way_out_and_are_cv2_errors(files):
    net = dnn.readNetFromCaffe(*files)
    cases = [
        (net.forward, UsageError, "call setInput for 'x'"),
        (lambda: net.setInput(X, "data"), UsageError, "no input 'data'; it has 'x'"),
        (lambda: net.setInput(None), UsageError, "array of numbers"),
        (lambda: net.setInput(np.ones((1, 5)), mean=1), UsageError, "up to 4 channels"),
        (lambda: run(net, np.ones((2, 4))), WeightsError, r"is \(2, 4\); the file declares"),
        (lambda: (run(net), run(net, np.ones((2, 4)))), ShapeError, "layer 'y'"),
        (lambda: net.forward("absent"), UsageError, "no layer 'absent'"),
        (lambda: net.getLayer(-1), UsageError, "no layer -1"),
        (lambda: net.getParam("z"), UsageError, "only 0 blob"),
        (lambda: net.setPreferableTarget(99), UsageError, "DNN_TARGET"),
        (lambda: net.forward(3), UsageError, "a layer's name"),
        (lambda: net.forward("y", name="z"), UsageError, "takes only"),
        (lambda: net.forward(["y", 1]), UsageError, "list of names"),
        (lambda: net.getFLOPS([(2, 3), (2, 3)]), UsageError, "a shape for each of 'x'"),
        (lambda: net.getFLOPS(9, (2, 3)), UsageError, "no layer 9"),
        (lambda: net.getLayersShapes([]), UsageError, "a shape for each"),
        (lambda: net.setInputsNames(["a", "b"]), UsageError, "new names for 'x'"),
        (lambda: net.setInputShape("x", (1, 3)), UsageError, "already has a declared shape"),
        (lambda: net.registerOutput("z", 1, 0), UsageError, "already has a layer"),
        (lambda: net.addLayer("a", "ReLU", 5, {}), UnsupportedError, "addLayer.*prototxt"),
        (net.forwardAsync, UnsupportedError, "forwardAsync"),
        (lambda: net.getLayer(1).run([X], []), UnsupportedError, "Layer.run"),
        (lambda: run(read(inputs(x=(1,)), layer("MaxUnpool", "x x"))), DefinitionError, "pool_k_h"),
        (dnn.Net().forward, UsageError, "empty net"),
        (lambda: dnn.readNet(files[1]), UsageError, "needs its prototxt"),
        (lambda: dnn.readNetFromCaffe(*files[::-1]), FormatError, "prototxt comes first"),
        (lambda: dnn.readNetFromCaffe(files[0], b"\1\2"), FormatError, "^bufferModel: "),
        (lambda: dnn.readNetFromCaffe("absent.prototxt"), FileNotFoundError, "absent.prototxt"),
        (lambda: read(inputs(x=(1,)), layer("ReLU", settings="odd: 1")), UnsupportedError, "odd"),
        (lambda: run(read(inputs(x=(1,)), layer("Odd"))), UnsupportedError, "'Odd'"),
        (lambda: read(inputs(x=(1,)), PYTHON), UnsupportedError, "'os'.*allow_python=True"),
        (lambda: read(inputs(x=(1,)), fork_options=["odd"]), UsageError, "fork option"),
    ]
    for call, error, words in cases:
        with pytest.raises(error, match=words) as caught:
            call()
        assert isinstance(caught.value, cv2.error)
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_layers_past_the_one_asked_for_need_not_be_supported():
    assert (run(read(inputs(x=(2, 3)), layer("ReLU"), layer("Odd", "y", "z")), X, "y") == X).all()


def test_a_cuda_target_without_a_gpu_warns(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    net = read(inputs(x=(2, 3)), layer("ReLU"))
    with pytest.warns(CaffeWarning, match="no CUDA device"):
        net.setPreferableTarget(dnn.DNN_TARGET_CUDA_FP16)
    assert (run(net) == X).all()


def test_the_profile_covers_the_layers_that_ran():
    net = dnn.readNetFromCaffe(
        (inputs(x=(2, 3)) + layer("TanH") + layer("ReLU", "y", "z")).encode()
    )
    assert net.getPerfProfile()[0] == 0
    for name, ran in (("z", [True, True]), ("y", [True, False])):
        run(net, X, name)
        total, each = net.getPerfProfile()
        assert (type(total), total, (each > 0).tolist()) == (int, each.sum(), ran)


@pytest.mark.parametrize("seed", range(8))
def test_settings_that_opencv_lacks_work_as_in_the_fork(seed):
    given, settings = random_detection(seed)
    settings |= {"code_type": "CORNER_SIZE", "nms_param": {"nms_threshold": 0.8, "eta": 0.9}}
    want = ssd_loops.detections(**given, **settings)
    got = opencv_scripts.forward(dnn, detection_net(given, settings), given)
    np.testing.assert_allclose(in_ssd_order(got), want[:, :, want[0, 0, :, 1] >= 0], atol=1e-5)


def test_hed_crop_is_passed_on():
    parts = inputs(x=(1, 1, 2, 3)), conv(settings="num_output: 1 kernel_size: 1 pad: 2")
    net = read(*parts, layer("Crop", "y x", "z"), fork_options=["hed_crop"])
    net.getLayer("y").blobs = [np.ones(1)]
    assert (run(net, X[None, None]) == X).all()


def test_an_ambiguous_crop_cuts_at_0_as_in_opencv():
    parts = inputs(x=(1, 1, 2, 3)), conv(settings="num_output: 1 kernel_size: 1 pad: 1")
    nets = [read(*parts, layer("Crop", "y x", "z"), fork_options=o) for o in ([], ["bvlc_crop"])]
    for net in nets:
        net.getLayer("y").blobs = [np.ones(1)]
    with pytest.warns(CaffeWarning, match="hed_crop"):
        unchosen = run(nets[0], X[None, None] + 1)
    assert unchosen.tolist() == run(nets[1], X[None, None] + 1).tolist() == [[[[0] * 3, [0, 1, 2]]]]


def test_params_of_a_custom_layer():
    block = """my_param < a: -2.5e3, b: "x { y" 'z'; c: [1, 2] d: { e: "[" } > # f: 1
        python_param { param_str: "ab" }"""
    definition = define(
        inputs(x=(1,)), layer("Other", settings="o { a: 1 }"), layer("My", "y", "z", block)
    )
    assert layer_params(definition, 2) == {
        "a": "-2.5e3", "b": "x { yz", "c": "2", "e": "[", "param_str": "ab",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("shapes", "results", "error"),
    [([[2, 3]], [X.T], ShapeError), ([2, 3], [X], UsageError), ([[2, 3]], X, UsageError)],
)
def test_a_custom_layer_that_breaks_its_contract(shapes, results, error):
    methods = {"getMemoryShapes": lambda *_: shapes, "forward": lambda *_: results}
    dnn.registerLayer("My", lambda params, blobs: type("My", (), methods)())
    with pytest.raises(error, match=r"layer 'y' .*its (forward|getMemoryShapes)"):
        run(read(inputs(x=(2, 3)), layer("My")))


def test_other_names_are_opencvs():
    assert (dnn.blobFromImage, dnn.NMSBoxes) == (cv2.dnn.blobFromImage, cv2.dnn.NMSBoxes)
    assert not hasattr(dnn, "absent")
    for name in (name for name in dir(dnn) if name.startswith("DNN_") and hasattr(cv2.dnn, name)):
        assert getattr(dnn, name) == getattr(cv2.dnn, name)


@pytest.mark.slow
def test_nets_run_without_opencv(files):
    code = f"""
import sys
sys.modules["cv2"] = None
from torchcaffe import dnn
net = dnn.readNet(*{files!r})
net.setPreferableTarget(dnn.DNN_TARGET_CPU)
net.setInput([[1, 2, 3]])
assert net.forward().shape == (1, 2) and net.getPerfProfile()[0]
dnn.blobFromImage
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "no attribute 'blobFromImage': this needs cv2" in done.stderr


@pytest.mark.skipif(hasattr(cv2.dnn, "readNetFromCaffe"), reason="needs OpenCV 5")
def test_install(files, tmp_path):
    helper = pytest.importorskip("onnx").helper
    ends = [[helper.make_tensor_value_info(name, 1, [2, 3])] for name in "xy"]
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "net", *ends)
    other = tmp_path / "net.onnx"
    other.write_bytes(helper.make_model(graph).SerializeToString())
    theirs = dnn.opencv.native("ClassificationModel")
    dnn.install()
    dnn.install()

    assert isinstance(cv2.dnn.readNetFromCaffe(*files), dnn.Net)
    assert isinstance(cv2.dnn.readNet(*files), dnn.Net)
    assert cv2.dnn.DNN_BACKEND_HALIDE == 1
    for reader in (cv2.dnn.readNet, dnn.readNet):
        assert (run(reader(str(other))) == -X).all()
        assert (run(reader("onnx", np.fromfile(other, np.uint8))) == -X).all()
    ours = dnn.ClassificationModel
    for kind in (cv2.dnn_ClassificationModel, cv2.dnn.ClassificationModel, ours):
        assert type(kind(*files)) is type(kind(cv2.dnn.readNet(*files))) is ours
        assert isinstance(kind(*files), cv2.dnn.Model)
        assert isinstance(kind(str(other)).setInputSize(3, 2), cv2.dnn.Model)
        assert isinstance(kind(cv2.dnn.readNet(str(other))), theirs)

    cropping = inputs(x=(1, 1, 3, 3), like=(1, 1, 1, 1)) + layer("Crop", "x like")
    given = {"x": np.arange(9.0).reshape(1, 1, 3, 3), "like": np.zeros((1, 1, 1, 1))}
    cv2.dnn_registerLayer("Crop", opencv_scripts.CentreCrop)
    assert opencv_scripts.forward(cv2.dnn, cropping, given).item() == 4
    cv2.dnn_unregisterLayer("Crop")
    assert opencv_scripts.forward(cv2.dnn, cropping, given).item() == 0


def test_the_profile_gives_a_fused_steps_time_to_its_first_layer():
    net = read(
        inputs(x=(1, 2, 5, 5)),
        conv("x", "conv"),
        layer("Scale", "conv", "scale"),
        layer("ReLU", "scale", "relu"),
        layer("Dropout", "relu", "drop"),
        layer("TanH", "drop", "tanh"),
    )
    net.getLayer("conv").blobs = [np.ones((2, 2, 3, 3)), np.ones(2)]
    net.getLayer("scale").blobs = [np.ones(2)]
    for _ in range(2):
        run(net, np.ones((1, 2, 5, 5)))
        assert (net.getPerfProfile()[1] > 0).tolist() == [True, False, False, False, True]


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_net_that_has_run_is_a_net_of_its_own(files, twin_of):
    net = dnn.readNetFromCaffe(*files)
    net.getLayer("y").blobs = [np.ones((2, 3)), np.zeros(2)]
    assert run(net).tolist() == [[3, 3], [12, 12]]
    twin = twin_of(net)
    assert twin.forward().tolist() == [[3, 3], [12, 12]]
    twin.setParam("y", 1, np.ones(2))
    assert twin.forward().tolist() == [[4, 4], [13, 13]]
    assert net.forward().tolist() == [[3, 3], [12, 12]]
